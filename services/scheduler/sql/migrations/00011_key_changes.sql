-- +goose Up
ALTER TABLE key_epoch ADD COLUMN previous bigint NOT NULL DEFAULT 0;

-- What each recent step of key_epoch was for. Where one row's previous is not the epoch
-- of the row before, a step is missing: an earlier release made it, or a backup was restored.
--
-- Restoring a backup from before this migration leaves the table behind.
DROP TABLE IF EXISTS key_changes;
CREATE TABLE key_changes (
    epoch      bigint PRIMARY KEY,
    previous   bigint NOT NULL,
    -- One of these is set.
    key_id     text NOT NULL,
    tenant_id  text NOT NULL,
    sandbox_id text NOT NULL
);
