-- +goose Up
ALTER TABLE sandboxes
    ADD COLUMN name text NOT NULL DEFAULT '',
    -- The placement whose VM has ended, and whose worker keeps its disk. Zero stands for none.
    ADD COLUMN disk_worker text NOT NULL DEFAULT '',
    ADD COLUMN disk_generation bigint NOT NULL DEFAULT 0,
    -- Set once that disk has gone to the store, as the capture in image_id.
    ADD COLUMN disk_stored boolean NOT NULL DEFAULT false,
    ADD COLUMN auto_restart boolean NOT NULL DEFAULT false,
    -- The restarts in a row that no caller asked for, when the last ended, and when the next is due.
    ADD COLUMN restarts integer NOT NULL DEFAULT 0,
    ADD COLUMN restarted_time timestamptz,
    ADD COLUMN restart_due_time timestamptz,
    -- The size at which a sandbox that wants to resume is to be booted instead. Zero stands for none.
    ADD COLUMN wanted_cpus integer NOT NULL DEFAULT 0,
    ADD COLUMN wanted_memory_mib integer NOT NULL DEFAULT 0,
    ADD COLUMN wanted_disk_mib integer NOT NULL DEFAULT 0;

-- A name is free again as soon as its sandbox is being deleted.
CREATE UNIQUE INDEX sandbox_names ON sandboxes (tenant_id, name) WHERE name <> '' AND delete_time IS NULL;
CREATE INDEX sandboxes_by_past_name ON sandboxes (tenant_id, name, delete_time) WHERE name <> '';
CREATE INDEX sandboxes_by_kept_disk ON sandboxes (disk_worker) WHERE disk_generation > 0;
CREATE INDEX sandboxes_to_restart ON sandboxes (restart_due_time) WHERE restart_due_time IS NOT NULL;
