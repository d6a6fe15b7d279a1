-- +goose Up
ALTER TABLE sandboxes
    ADD COLUMN allow_rules text[] NOT NULL DEFAULT '{}',
    ADD COLUMN deny_rules text[] NOT NULL DEFAULT '{}',
    -- From each variable to the name of its secret.
    ADD COLUMN secrets jsonb NOT NULL DEFAULT '{}',
    -- Grows when its rules or any of its secrets change.
    ADD COLUMN policy_version bigint NOT NULL DEFAULT 0;

-- Sealed columns are the broker's alone to open: see its package vault.
CREATE TABLE secrets (
    tenant_id   text NOT NULL REFERENCES tenants,
    name        text NOT NULL,
    hosts       text[] NOT NULL,
    header      text NOT NULL,
    replace_in  text[] NOT NULL,
    sealed      bytea NOT NULL,
    update_time timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, name)
);

-- The interception CA's roots. The newest signs.
CREATE TABLE authorities (
    id          bigint PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    certificate bytea NOT NULL,
    -- The same name and key, signed by the root before.
    link        bytea,
    sealed      bytea NOT NULL,
    retire_time timestamptz
);

CREATE TABLE egress_log (
    sandbox_id text NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    -- Nanoseconds since 1970, made unique.
    sequence   bigint NOT NULL,
    -- An airlock.v1.EgressLogEntry.
    entry      bytea NOT NULL,
    PRIMARY KEY (sandbox_id, sequence)
);
CREATE INDEX egress_log_by_age ON egress_log (sequence);
