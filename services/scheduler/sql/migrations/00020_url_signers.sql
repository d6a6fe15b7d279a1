-- +goose Up
-- The secret of a token that signs URLs, sealed by the authority, which only schedulers have. It is null for all others.
ALTER TABLE api_keys ADD COLUMN sealed bytea;
