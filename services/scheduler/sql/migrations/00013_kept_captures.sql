-- +goose Up
-- A VM fetches chunks when it first reads them, and its next capture stores only those that are new.
-- So the captures that it builds on stay in the store for as long as it runs.
-- No quota counts them, since their tenant cannot delete them.
ALTER TABLE sandboxes
    -- The capture that its VM was restored from.
    ADD COLUMN loaded_id bigint,
    -- Its VM's latest capture. A fork's child that has none yet may have its parent's here.
    -- Zero stands for captures that the record has lost, and keeps all of the trash.
    ADD COLUMN kept_ids bigint[] NOT NULL DEFAULT '{}';
