-- +goose Up
-- Names this record's part of the object store, so that it collects no other's objects.
CREATE TABLE store (id text PRIMARY KEY);
INSERT INTO store VALUES (left(md5(gen_random_uuid()::text), 16));

CREATE TABLE snapshot_keys (
    id        text PRIMARY KEY,
    tenant_id text NOT NULL UNIQUE REFERENCES tenants,
    sealed    bytea NOT NULL
);

-- One capture of a sandbox. It lasts as long as a snapshot or a sandbox refers to it.
CREATE TABLE images (
    id          bigint PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    tenant_id   text NOT NULL REFERENCES tenants,
    template    text NOT NULL,
    cpus        integer NOT NULL,
    memory_mib  integer NOT NULL,
    disk_mib    integer NOT NULL,
    create_time timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- These are empty until it is in the object store.
    key_id      text NOT NULL DEFAULT '',
    digest      text NOT NULL DEFAULT '',
    -- An airlock.snapshot.v1.Platform.
    platform    bytea,
    size_bytes  bigint NOT NULL DEFAULT 0,
    added_bytes bigint NOT NULL DEFAULT 0,
    -- An airlock.v1.Problem, if it never got there.
    problem     bytea
);
CREATE INDEX images_by_digest ON images (digest);

-- A fork's is not listed, and lasts until its children have started.
CREATE TYPE snapshot_kind AS ENUM ('asked', 'checkpoint', 'fork');

CREATE TABLE snapshots (
    id          text PRIMARY KEY,
    seq         bigint NOT NULL GENERATED ALWAYS AS IDENTITY,
    tenant_id   text NOT NULL REFERENCES tenants,
    name        text,
    kind        snapshot_kind NOT NULL,
    sandbox_id  text NOT NULL,
    image_id    bigint NOT NULL REFERENCES images,
    env         bytea NOT NULL,
    create_time timestamptz NOT NULL DEFAULT now(),
    CONSTRAINT snapshot_names UNIQUE (tenant_id, name)
);
CREATE INDEX snapshots_by_tenant ON snapshots (tenant_id, seq);
CREATE INDEX snapshots_by_sandbox ON snapshots (sandbox_id);
CREATE INDEX snapshots_by_image ON snapshots (image_id);

-- When each object in the store's trash was put there.
CREATE TABLE trash (
    key        text PRIMARY KEY,
    trash_time timestamptz NOT NULL DEFAULT clock_timestamp()
);

ALTER TABLE sandboxes
    -- Grows whenever a change of state begins or is given up.
    ADD COLUMN step bigint NOT NULL DEFAULT 0,
    -- Where a change that is given up leads back to.
    ADD COLUMN prior_state sandbox_state NOT NULL DEFAULT 'deleted',
    -- The last steps that failed, and the last airlock.v1.Problem, with its step if it had one.
    ADD COLUMN failed_steps bigint[] NOT NULL DEFAULT '{}',
    ADD COLUMN problem bytea,
    ADD COLUMN problem_step bigint NOT NULL DEFAULT 0,
    ADD COLUMN problem_time timestamptz,
    -- Above zero if an idle rule began the change, which use then calls off.
    ADD COLUMN if_idle_millis bigint NOT NULL DEFAULT 0,
    ADD COLUMN epoch integer NOT NULL DEFAULT 1,
    -- What it would resume from, what it is being started from, and what is being captured.
    ADD COLUMN image_id bigint REFERENCES images,
    ADD COLUMN load_id bigint REFERENCES images,
    ADD COLUMN capture_id bigint REFERENCES images,
    ADD COLUMN from_disk boolean NOT NULL DEFAULT false,
    ADD COLUMN recovered_from timestamptz,
    -- When the last checkpoint was begun, and the step if it was paused then.
    ADD COLUMN checkpoint_time timestamptz NOT NULL DEFAULT now(),
    ADD COLUMN checkpoint_step bigint NOT NULL DEFAULT -1,
    ADD COLUMN checkpoint_millis bigint NOT NULL DEFAULT 0,
    ADD COLUMN checkpoints_kept integer NOT NULL DEFAULT 3,
    ADD COLUMN idle_pause_millis bigint NOT NULL DEFAULT 300000,
    ADD COLUMN idle_suspend_millis bigint NOT NULL DEFAULT 1800000,
    ADD COLUMN expire_suspends boolean NOT NULL DEFAULT false,
    ADD COLUMN from_snapshot text NOT NULL DEFAULT '',
    ADD COLUMN parent_id text NOT NULL DEFAULT '';
CREATE INDEX sandboxes_by_image ON sandboxes (image_id) WHERE image_id IS NOT NULL;
CREATE INDEX sandboxes_by_load ON sandboxes (load_id) WHERE load_id IS NOT NULL;
CREATE INDEX sandboxes_by_capture ON sandboxes (capture_id) WHERE capture_id IS NOT NULL;

-- Whether a sandbox takes room on its worker.
CREATE FUNCTION placed(state sandbox_state) RETURNS boolean LANGUAGE sql IMMUTABLE
    AS $$ SELECT state NOT IN ('suspended', 'failed', 'deleted') $$;

CREATE VIEW live_images AS
SELECT i.* FROM images i
WHERE EXISTS (SELECT FROM snapshots n WHERE n.image_id = i.id)
    OR EXISTS (SELECT FROM sandboxes s WHERE s.image_id = i.id)
    OR EXISTS (SELECT FROM sandboxes s WHERE s.load_id = i.id)
    OR EXISTS (SELECT FROM sandboxes s WHERE s.capture_id = i.id);

DROP INDEX sandboxes_by_worker, sandboxes_by_expiry;
CREATE INDEX sandboxes_by_worker ON sandboxes (worker) WHERE placed(state);
CREATE INDEX sandboxes_by_expiry ON sandboxes (expire_time) WHERE expire_time IS NOT NULL AND state <> 'deleted';

-- +goose StatementBegin
CREATE OR REPLACE FUNCTION count_capacity() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    held  boolean := TG_OP <> 'INSERT' AND placed(OLD.state);
    holds boolean := TG_OP <> 'DELETE' AND placed(NEW.state);
BEGIN
    IF held AND holds AND OLD.worker = NEW.worker THEN
        RETURN NULL;
    END IF;
    IF held THEN
        UPDATE workers SET
            used_cpus = used_cpus - OLD.cpus,
            used_memory_mib = used_memory_mib - OLD.memory_mib,
            used_sandboxes = used_sandboxes - 1
        WHERE name = OLD.worker;
    END IF;
    IF holds THEN
        UPDATE workers SET
            used_cpus = used_cpus + NEW.cpus,
            used_memory_mib = used_memory_mib + NEW.memory_mib,
            used_sandboxes = used_sandboxes + 1
        WHERE name = NEW.worker
            AND used_cpus + NEW.cpus <= cpus
            AND used_memory_mib + NEW.memory_mib <= memory_mib
            AND used_sandboxes < sandboxes;
        IF NOT FOUND THEN
            RAISE 'worker % is full', NEW.worker USING ERRCODE = 'check_violation', CONSTRAINT = 'worker_capacity';
        END IF;
    END IF;
    RETURN NULL;
END
$$;
-- +goose StatementEnd
