-- +goose Up
-- Null means no limit.
ALTER TABLE tenants
    ADD COLUMN max_sandboxes integer,
    ADD COLUMN max_cpus integer,
    ADD COLUMN max_memory_mib integer,
    ADD COLUMN max_stored_bytes bigint,
    ADD COLUMN max_requests_per_second integer,
    -- An airlock.v1.EgressPolicy, as JSON.
    ADD COLUMN egress_cap jsonb;

-- A copy of its tenant's, which policy_version covers.
ALTER TABLE sandboxes ADD COLUMN egress_cap jsonb;

CREATE INDEX images_by_tenant ON images (tenant_id);

CREATE FUNCTION stored_bytes(tenant text) RETURNS bigint LANGUAGE sql
    AS $$ SELECT coalesce(sum(size_bytes), 0)::bigint FROM live_images WHERE tenant_id = tenant $$;

-- +goose StatementBegin
CREATE FUNCTION check_quota(what text, wanted bigint, quota bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF wanted > quota THEN
        RAISE 'that would make % %, and the quota is %', wanted, what, quota USING ERRCODE = 'check_violation', CONSTRAINT = 'tenant_quota';
    END IF;
END
$$;
-- +goose StatementEnd

-- Every way to make a sandbox, or to give one a VM again, comes through here. Only
-- tenants with a quota pay for the counting.
-- +goose StatementBegin
CREATE FUNCTION admit_sandbox() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    t    tenants;
    used record;
BEGIN
    SELECT * INTO t FROM tenants WHERE id = NEW.tenant_id;
    IF TG_OP = 'INSERT' THEN
        -- The lock waits for a change of the cap, which could not have seen this row.
        PERFORM pg_advisory_xact_lock_shared(7700005, hashtext(t.id));
        SELECT egress_cap INTO NEW.egress_cap FROM tenants WHERE id = NEW.tenant_id;
        IF t.max_stored_bytes IS NOT NULL THEN
            PERFORM check_quota('stored bytes', stored_bytes(t.id), t.max_stored_bytes);
        END IF;
    END IF;
    IF coalesce(t.max_sandboxes, t.max_cpus, t.max_memory_mib) IS NOT NULL THEN
        PERFORM pg_advisory_xact_lock(7700003, hashtext(t.id));
        SELECT count(*) AS sandboxes, coalesce(sum(cpus) FILTER (WHERE placed(state)), 0) AS cpus,
            coalesce(sum(memory_mib) FILTER (WHERE placed(state)), 0) AS memory_mib
        INTO used FROM sandboxes WHERE tenant_id = t.id AND state <> 'deleted';
        IF TG_OP = 'INSERT' THEN
            PERFORM check_quota('sandboxes', used.sandboxes + 1, t.max_sandboxes);
        END IF;
        PERFORM check_quota('vCPUs', used.cpus + NEW.cpus, t.max_cpus),
            check_quota('MiB of memory', used.memory_mib + NEW.memory_mib, t.max_memory_mib);
    END IF;
    RETURN NEW;
END
$$;
-- +goose StatementEnd

CREATE TRIGGER admit_new_sandbox BEFORE INSERT ON sandboxes FOR EACH ROW EXECUTE FUNCTION admit_sandbox();
-- A move or a recovery is not the tenant's doing.
CREATE TRIGGER admit_sandbox BEFORE UPDATE OF state ON sandboxes FOR EACH ROW
    WHEN (placed(NEW.state) AND NOT placed(OLD.state) AND NOT OLD.wants_resume) EXECUTE FUNCTION admit_sandbox();

-- +goose StatementBegin
CREATE FUNCTION admit_snapshot() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM check_quota('stored bytes', stored_bytes(id), max_stored_bytes) FROM tenants WHERE id = NEW.tenant_id AND max_stored_bytes IS NOT NULL;
    RETURN NEW;
END
$$;
-- +goose StatementEnd

CREATE TRIGGER admit_snapshot BEFORE INSERT ON snapshots FOR EACH ROW WHEN (NEW.kind <> 'checkpoint') EXECUTE FUNCTION admit_snapshot();

ALTER TABLE api_keys
    ADD COLUMN id text NOT NULL UNIQUE DEFAULT 'key-' || left(md5(gen_random_uuid()::text), 20),
    ADD COLUMN seq bigint NOT NULL GENERATED ALWAYS AS IDENTITY,
    ADD COLUMN name text NOT NULL DEFAULT 'the first key',
    -- A token's sandbox, and the key that made it.
    ADD COLUMN sandbox_id text NOT NULL DEFAULT '',
    ADD COLUMN maker_id text NOT NULL DEFAULT '',
    ADD COLUMN expire_time timestamptz,
    ADD COLUMN revoke_time timestamptz;
CREATE INDEX keys_in_order ON api_keys (seq) WHERE sandbox_id = '';
CREATE INDEX tokens_by_sandbox ON api_keys (sandbox_id) WHERE sandbox_id <> '';
CREATE INDEX tokens_by_expiry ON api_keys (expire_time) WHERE sandbox_id <> '';

-- Changes with every revocation and request rate, so that gateways ask again.
CREATE TABLE key_epoch (epoch bigint NOT NULL);
INSERT INTO key_epoch VALUES (1);

CREATE TABLE audit_log (
    -- Microseconds since 1970, made unique on each gateway.
    sequence  bigint NOT NULL,
    gateway   bigint NOT NULL,
    time      timestamptz NOT NULL,
    tenant_id text NOT NULL,
    key_id    text NOT NULL,
    method    text NOT NULL,
    target    text NOT NULL,
    outcome   text NOT NULL,
    trace_id  text NOT NULL,
    PRIMARY KEY (sequence, gateway)
);
CREATE INDEX audit_log_by_tenant ON audit_log (tenant_id, sequence);
