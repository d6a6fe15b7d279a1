-- +goose Up
ALTER TABLE workers
    -- Tells two machines under one name apart.
    ADD COLUMN machine text NOT NULL DEFAULT '',
    ADD COLUMN draining boolean NOT NULL DEFAULT false,
    ADD COLUMN report_time timestamptz NOT NULL DEFAULT now(),
    -- By then every lease that it was given has ended.
    ADD COLUMN due_time timestamptz NOT NULL DEFAULT now(),
    ADD COLUMN lost boolean NOT NULL DEFAULT false,
    -- The row stays, so that the name's credentials stay void.
    ADD COLUMN removed boolean NOT NULL DEFAULT false;

ALTER TABLE pools ADD COLUMN max_size integer NOT NULL DEFAULT 0;
UPDATE pools SET max_size = size;

ALTER TABLE sandboxes
    -- Set while a move or a recovery has left it suspended.
    ADD COLUMN wants_resume boolean NOT NULL DEFAULT false,
    -- The last policy_version that a worker was seen to have.
    ADD COLUMN enforced_version bigint NOT NULL DEFAULT 0,
    -- The last that this record gave it. A VM of any other may be newer than the record.
    ADD COLUMN past_generations bigint[] NOT NULL DEFAULT '{}',
    ADD COLUMN events bigint NOT NULL DEFAULT 0;
-- By the clock, so that not even an old backup of the record uses one twice.
CREATE FUNCTION next_version(version bigint) RETURNS bigint LANGUAGE sql
    AS $$ SELECT greatest(version + 1, (extract(epoch FROM clock_timestamp()) * 1000000)::bigint) $$;

-- VMs from before are under no lease until they get their policy again.
UPDATE sandboxes SET policy_version = next_version(policy_version), image_id = CASE WHEN load_id IS NOT NULL THEN image_id END
WHERE checkpoint_millis > 0 AND placed(state);

CREATE INDEX sandboxes_to_enforce ON sandboxes (tenant_id) WHERE policy_version > enforced_version AND placed(state);
CREATE INDEX sandboxes_to_resume ON sandboxes (seq) WHERE wants_resume;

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
        WHERE name = NEW.worker AND NOT (draining OR lost OR removed)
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

-- A ring of each sandbox's last arrivals in a state of rest.
CREATE TABLE events (
    sandbox_id text NOT NULL,
    slot       integer NOT NULL,
    number     bigint NOT NULL,
    time       timestamptz NOT NULL,
    was        sandbox_state NOT NULL,
    state      sandbox_state NOT NULL,
    -- False where a change was given up or cut short.
    finished   boolean NOT NULL,
    idle       boolean NOT NULL,
    moving     boolean NOT NULL,
    worker     text NOT NULL,
    -- An airlock.v1.Problem.
    problem    bytea,
    failure    text NOT NULL,
    recovered_from timestamptz,
    PRIMARY KEY (sandbox_id, slot)
);

-- +goose StatementBegin
CREATE FUNCTION note_event() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.events := OLD.events + 1;
    IF NEW.events > 256 THEN
        DELETE FROM events WHERE sandbox_id = NEW.id AND slot = NEW.events % 256;
    END IF;
    INSERT INTO events VALUES (NEW.id, NEW.events % 256, NEW.events, clock_timestamp(), OLD.state, NEW.state,
        NEW.step = OLD.step, OLD.if_idle_millis > 0, OLD.wants_resume, NEW.worker,
        CASE WHEN NEW.step <> OLD.step AND NEW.problem_step = OLD.step THEN NEW.problem END, left(NEW.failure_reason, 1000),
        CASE WHEN NEW.recovered_from IS DISTINCT FROM OLD.recovered_from OR NEW.epoch > OLD.epoch THEN NEW.recovered_from END);
    RETURN NEW;
END
$$;
-- +goose StatementEnd

CREATE TRIGGER note_event BEFORE UPDATE OF state ON sandboxes FOR EACH ROW
    WHEN (NEW.state <> OLD.state AND NEW.state IN ('running', 'paused', 'suspended', 'failed', 'lost', 'deleted'))
    EXECUTE FUNCTION note_event();
