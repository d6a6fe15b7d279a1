-- +goose Up
-- The record itself keeps sandboxes and their secrets in step, whichever release writes to it.
-- The order of locks is: secrets, sandboxes by id, secret_counts.
--
-- Restoring a backup from before this migration leaves its table and functions behind, so it replaces them.
LOCK TABLE secrets IN SHARE ROW EXCLUSIVE MODE;

-- The names of a sandbox's secrets, as a JSON array.
CREATE OR REPLACE FUNCTION secret_names(secrets jsonb) RETURNS jsonb LANGUAGE sql IMMUTABLE
    AS $$ SELECT jsonb_path_query_array(secrets, '$.*') $$;

-- Without fastupdate there is no list of recent entries for each search to read through.
CREATE INDEX sandboxes_by_secret ON sandboxes USING gin (secret_names(secrets)) WITH (fastupdate = off)
    WHERE state <> 'deleted' AND secrets <> '{}';

-- A secret that was deleted during a create could stay attached.
UPDATE sandboxes s SET
    policy_version = next_version(s.policy_version),
    secrets = (
        SELECT coalesce(jsonb_object_agg(e.key, e.value), '{}')
        FROM jsonb_each_text(s.secrets) e JOIN secrets x ON x.tenant_id = s.tenant_id AND x.name = e.value)
WHERE s.state <> 'deleted' AND EXISTS (
    SELECT FROM jsonb_each_text(s.secrets) e
    WHERE NOT EXISTS (SELECT FROM secrets x WHERE x.tenant_id = s.tenant_id AND x.name = e.value));

-- Locks each secret that a sandbox gains. So a change of that secret either comes
-- first, or waits and then finds the sandbox.
-- +goose StatementBegin
CREATE OR REPLACE FUNCTION add_secrets() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    wanted text;
BEGIN
    FOR wanted IN SELECT DISTINCT value FROM jsonb_each_text(NEW.secrets) ORDER BY value LOOP
        -- A change of one that it has already waits for this row, so waiting for that would deadlock.
        CONTINUE WHEN TG_OP = 'UPDATE' AND secret_names(OLD.secrets) ? wanted;
        PERFORM FROM secrets WHERE tenant_id = NEW.tenant_id AND name = wanted FOR KEY SHARE;
        IF NOT FOUND THEN
            RAISE 'there is no secret %', wanted
                USING ERRCODE = 'foreign_key_violation', CONSTRAINT = 'sandbox_secrets', DETAIL = wanted;
        END IF;
    END LOOP;
    RETURN NEW;
END
$$;
-- +goose StatementEnd

-- Triggers fire in the order of their names, so these lock secrets before admit_sandbox locks the tenant.
CREATE TRIGGER add_first_secrets BEFORE INSERT ON sandboxes FOR EACH ROW
    WHEN (NEW.secrets <> '{}') EXECUTE FUNCTION add_secrets();
CREATE TRIGGER add_secrets BEFORE UPDATE OF secrets ON sandboxes FOR EACH ROW
    WHEN (NEW.secrets <> OLD.secrets) EXECUTE FUNCTION add_secrets();

-- Gives a new policy to the sandboxes that have a secret. A deleted secret is
-- detached, so that a later one of its name reaches no one unasked.
-- +goose StatementBegin
CREATE OR REPLACE FUNCTION spread_secret() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    -- An update's own lock is too weak to wait for add_secrets.
    PERFORM FROM secrets WHERE tenant_id = OLD.tenant_id AND name = OLD.name FOR UPDATE;
    UPDATE sandboxes s SET
        policy_version = next_version(s.policy_version),
        secrets = (
            SELECT coalesce(jsonb_object_agg(e.key, e.value), '{}') FROM jsonb_each_text(s.secrets) e
            WHERE TG_OP = 'UPDATE' OR e.value <> OLD.name)
    WHERE s.id = ANY (ARRAY(
        SELECT h.id FROM sandboxes h
        WHERE h.state <> 'deleted' AND h.secrets <> '{}' AND secret_names(h.secrets) ? OLD.name
            -- Unlike "=", this cannot lead the planner to read all of the tenant's sandboxes.
            AND h.tenant_id IS NOT DISTINCT FROM OLD.tenant_id
        ORDER BY h.id FOR NO KEY UPDATE));
    RETURN CASE TG_OP WHEN 'UPDATE' THEN NEW ELSE OLD END;
END
$$;
-- +goose StatementEnd

-- A policy has neither the value nor the header's text, which the broker reads for each request.
CREATE TRIGGER spread_changed_secret BEFORE UPDATE ON secrets FOR EACH ROW
    WHEN ((NEW.hosts, NEW.replace_in, NEW.header = '') IS DISTINCT FROM (OLD.hosts, OLD.replace_in, OLD.header = ''))
    EXECUTE FUNCTION spread_secret();
CREATE TRIGGER spread_deleted_secret BEFORE DELETE ON secrets FOR EACH ROW EXECUTE FUNCTION spread_secret();

-- How many secrets each tenant has. Kept by the triggers below.
DROP TABLE IF EXISTS secret_counts;
CREATE TABLE secret_counts (
    tenant_id text PRIMARY KEY,
    secrets   bigint NOT NULL
);
INSERT INTO secret_counts SELECT tenant_id, count(*) FROM secrets GROUP BY tenant_id;

-- +goose StatementBegin
CREATE OR REPLACE FUNCTION count_secrets() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO secret_counts AS c
    SELECT tenant_id, count(*) * CASE TG_OP WHEN 'INSERT' THEN 1 ELSE -1 END
    FROM changed GROUP BY tenant_id ORDER BY tenant_id
    ON CONFLICT (tenant_id) DO UPDATE SET secrets = c.secrets + excluded.secrets;
    RETURN NULL;
END
$$;
-- +goose StatementEnd

CREATE TRIGGER count_new_secrets AFTER INSERT ON secrets REFERENCING NEW TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION count_secrets();
CREATE TRIGGER count_deleted_secrets AFTER DELETE ON secrets REFERENCING OLD TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION count_secrets();
