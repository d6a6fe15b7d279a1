-- +goose Up
-- Each is PORT or FIRST-LAST.
ALTER TABLE sandboxes ADD COLUMN public_ports text[] NOT NULL DEFAULT '{}';

-- Set for a token that can only connect to that port, or with zero to any.
ALTER TABLE api_keys ADD COLUMN port integer;
CREATE INDEX lasting_tokens ON api_keys (sandbox_id) WHERE sandbox_id <> '' AND expire_time IS NULL;

ALTER TABLE secrets ADD COLUMN transient boolean NOT NULL DEFAULT false;
