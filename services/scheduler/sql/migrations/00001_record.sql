-- +goose Up
CREATE TABLE tenants (
    id          text PRIMARY KEY,
    create_time timestamptz NOT NULL DEFAULT now()
);
INSERT INTO tenants (id) VALUES ('default');

CREATE TABLE api_keys (
    sha256      bytea PRIMARY KEY,
    tenant_id   text NOT NULL REFERENCES tenants,
    operator    boolean NOT NULL,
    create_time timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE workers (
    name            text PRIMARY KEY,
    address         text NOT NULL,
    cpus            integer NOT NULL,
    memory_mib      integer NOT NULL,
    sandboxes       integer NOT NULL,
    -- Kept by the trigger below.
    used_cpus       integer NOT NULL DEFAULT 0,
    used_memory_mib integer NOT NULL DEFAULT 0,
    used_sandboxes  integer NOT NULL DEFAULT 0
);

CREATE TYPE sandbox_state AS ENUM ('creating', 'running', 'deleting', 'failed', 'deleted');

-- A deleted sandbox keeps its row for a while. That tells a VM that should be
-- destroyed from one that the record has lost.
CREATE TABLE sandboxes (
    id              text PRIMARY KEY,
    seq             bigint NOT NULL GENERATED ALWAYS AS IDENTITY,
    tenant_id       text NOT NULL REFERENCES tenants,
    state           sandbox_state NOT NULL DEFAULT 'creating',
    template        text NOT NULL,
    template_digest text NOT NULL DEFAULT '',
    cpus            integer NOT NULL,
    memory_mib      integer NOT NULL,
    disk_mib        integer NOT NULL,
    -- JSON, but values may hold \u0000, which jsonb refuses.
    env             bytea NOT NULL,
    labels          jsonb NOT NULL,
    worker          text NOT NULL REFERENCES workers,
    generation      bigint NOT NULL DEFAULT 1,
    vmm             text NOT NULL,
    emulated        boolean NOT NULL,
    pool_hit        boolean NOT NULL DEFAULT false,
    wake_on_use     boolean NOT NULL,
    create_time     timestamptz NOT NULL DEFAULT now(),
    expire_time     timestamptz,
    delete_time     timestamptz,
    failure_reason  text NOT NULL DEFAULT '',
    failure_console text NOT NULL DEFAULT ''
);
CREATE INDEX sandboxes_by_tenant ON sandboxes (tenant_id, seq) WHERE state <> 'deleted';
CREATE INDEX sandboxes_by_worker ON sandboxes (worker) WHERE state IN ('creating', 'running', 'deleting');
CREATE INDEX sandboxes_by_expiry ON sandboxes (expire_time) WHERE expire_time IS NOT NULL AND state IN ('running', 'failed');
CREATE INDEX sandboxes_by_deletion ON sandboxes (delete_time) WHERE state = 'deleted';

-- Every change of a sandbox keeps its worker's counts, and is refused if it
-- would overfill the worker. No query can forget to.
-- +goose StatementBegin
CREATE FUNCTION count_capacity() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    held  boolean := TG_OP <> 'INSERT' AND OLD.state IN ('creating', 'running', 'deleting');
    holds boolean := TG_OP <> 'DELETE' AND NEW.state IN ('creating', 'running', 'deleting');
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
CREATE TRIGGER count_capacity AFTER INSERT OR DELETE OR UPDATE OF state, worker ON sandboxes
    FOR EACH ROW EXECUTE FUNCTION count_capacity();

-- Pools serve all tenants; tenant_id is the operator's who set one last.
CREATE TABLE pools (
    template   text NOT NULL,
    cpus       integer NOT NULL,
    memory_mib integer NOT NULL,
    disk_mib   integer NOT NULL,
    size       integer NOT NULL,
    tenant_id  text NOT NULL REFERENCES tenants,
    PRIMARY KEY (template, cpus, memory_mib, disk_mib)
);
INSERT INTO pools VALUES ('base', 1, 512, 8192, 4, 'default');

CREATE TABLE idempotency_keys (
    tenant_id   text NOT NULL REFERENCES tenants,
    key         text NOT NULL,
    fingerprint bytea NOT NULL,
    -- A create is answered from its sandbox's row, all else from the response.
    sandbox_id  text,
    response    bytea,
    create_time timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, key)
);
CREATE INDEX idempotency_keys_by_age ON idempotency_keys (create_time);
CREATE INDEX idempotency_keys_by_sandbox ON idempotency_keys (sandbox_id) WHERE sandbox_id IS NOT NULL;
