-- +goose Up
-- Restoring a backup from before this migration leaves what it made. So none of that may
-- depend on an older table, and all of it is made anew.
DROP TABLE IF EXISTS egress_profiles, approvals;

-- Sandboxes name one among their rules as "@NAME".
CREATE TABLE egress_profiles (
    tenant_id   text NOT NULL,
    name        text NOT NULL,
    allow_rules text[] NOT NULL,
    deny_rules  text[] NOT NULL,
    update_time timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, name)
);

-- Its callers share the tenant's lock 7700005, which a change of a profile takes alone.
-- So that change either comes first, or waits and then finds the sandbox.
-- +goose StatementBegin
CREATE OR REPLACE FUNCTION check_profiles() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    missing text;
BEGIN
    SELECT substr(rule, 2) INTO missing FROM unnest(NEW.allow_rules || NEW.deny_rules) rule
    WHERE starts_with(rule, '@')
        AND NOT EXISTS (SELECT FROM egress_profiles WHERE tenant_id = NEW.tenant_id AND name = substr(rule, 2));
    IF FOUND THEN
        RAISE 'there is no profile %', missing
            USING ERRCODE = 'foreign_key_violation', CONSTRAINT = 'sandbox_profiles', DETAIL = missing;
    END IF;
    RETURN NEW;
END
$$;
-- +goose StatementEnd

-- Triggers fire in the order of their names, so admit_new_sandbox has taken that lock.
CREATE TRIGGER check_first_profiles BEFORE INSERT ON sandboxes FOR EACH ROW
    WHEN (NEW.allow_rules <> '{}' OR NEW.deny_rules <> '{}') EXECUTE FUNCTION check_profiles();
CREATE TRIGGER check_profiles BEFORE UPDATE OF allow_rules, deny_rules ON sandboxes FOR EACH ROW
    WHEN (NEW.allow_rules <> OLD.allow_rules OR NEW.deny_rules <> OLD.deny_rules) EXECUTE FUNCTION check_profiles();

ALTER TABLE sandboxes ADD COLUMN ask boolean NOT NULL DEFAULT false;

CREATE TABLE approvals (
    id          text PRIMARY KEY,
    seq         bigint NOT NULL GENERATED ALWAYS AS IDENTITY,
    tenant_id   text NOT NULL,
    sandbox_id  text NOT NULL,
    -- The worker whose egress gateway has asked.
    worker      text NOT NULL,
    -- 'pending', 'approved', 'rejected' or 'withdrawn'. Past expire_time, 'pending' counts as 'withdrawn'.
    state       text NOT NULL DEFAULT 'pending',
    protocol    text NOT NULL,
    host        text NOT NULL,
    port        integer NOT NULL,
    method      text NOT NULL,
    path        text NOT NULL,
    rule        text NOT NULL,
    create_time timestamptz NOT NULL DEFAULT now(),
    expire_time timestamptz NOT NULL,
    -- Set once the broker has put a secret into the request, which it does once.
    used        boolean NOT NULL DEFAULT false
);
CREATE INDEX approvals_pending ON approvals (tenant_id, seq) WHERE state = 'pending';
CREATE INDEX approvals_by_age ON approvals (expire_time);
