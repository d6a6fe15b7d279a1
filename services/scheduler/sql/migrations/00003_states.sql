-- +goose NO TRANSACTION
-- +goose Up
-- Apart from the next migration, since a new value cannot be used in the transaction that adds it.
ALTER TYPE sandbox_state ADD VALUE IF NOT EXISTS 'pausing';
ALTER TYPE sandbox_state ADD VALUE IF NOT EXISTS 'paused';
ALTER TYPE sandbox_state ADD VALUE IF NOT EXISTS 'suspending';
ALTER TYPE sandbox_state ADD VALUE IF NOT EXISTS 'suspended';
ALTER TYPE sandbox_state ADD VALUE IF NOT EXISTS 'resuming';
ALTER TYPE sandbox_state ADD VALUE IF NOT EXISTS 'rolling_back';
