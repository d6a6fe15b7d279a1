-- +goose Up
-- A family stays one tree when some of its members are deleted. Rows of earlier releases know only their parents.
ALTER TABLE sandboxes ADD COLUMN ancestors text[] NOT NULL DEFAULT '{}';
ALTER TABLE snapshots ADD COLUMN ancestors text[] NOT NULL DEFAULT '{}';
