-- +goose Up
-- Two more kinds: a 'source' is a value with no hosts, and a 'reference' sends the value of the source in value_from.
ALTER TABLE secrets
    ADD COLUMN value_from text NOT NULL DEFAULT '',
    -- These are kept for sources alone.
    ADD COLUMN labels jsonb NOT NULL DEFAULT '{}',
    ADD COLUMN version integer NOT NULL DEFAULT 0,
    ADD COLUMN create_time timestamptz;
