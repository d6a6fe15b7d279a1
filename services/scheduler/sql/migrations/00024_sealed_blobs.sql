-- +goose Up
-- The key in the object store of a blob that is encrypted whole. It is empty for all others.
ALTER TABLE blobs ADD COLUMN object text NOT NULL DEFAULT '';
