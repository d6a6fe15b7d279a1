-- name: CaptureInsert :one
INSERT INTO images (tenant_id, template, cpus, memory_mib, disk_mib, template_digest, mounts, volumes_only)
VALUES (@tenant_id, @template, @cpus, @memory_mib, @disk_mib, @template_digest, @mounts, @volumes_only)
RETURNING id;

-- name: CaptureGet :one
SELECT * FROM images WHERE id = @id;

-- name: CaptureStore :exec
UPDATE images SET key_id = @key_id, digest = @digest, platform = @platform, size_bytes = @size_bytes, added_bytes = @added_bytes,
    mounts = @mounts
WHERE id = @id;

-- name: CaptureFail :exec
-- A fork removes its own snapshot, since its children may start whether or not that is stored.
WITH dropped AS (DELETE FROM snapshots n WHERE n.image_id = @id AND n.kind <> 'fork')
UPDATE images i SET problem = @problem WHERE i.id = @id;

-- name: CaptureListLive :many
SELECT key_id, digest FROM live_images WHERE digest <> ''
UNION SELECT i.key_id, i.digest FROM images i WHERE i.digest <> '' AND i.id IN (
    SELECT unnest(array_append(vm.kept_ids, vm.loaded_id)) FROM sandboxes vm WHERE (placed(vm.state) OR vm.disk_generation > 0)
);

-- name: CaptureListDigests :many
SELECT digest FROM images WHERE id = ANY (sqlc.arg(ids)::bigint[]) AND digest <> '';

-- name: CaptureIsForFork :one
SELECT EXISTS (SELECT FROM snapshots WHERE image_id = @id AND kind = 'fork');

-- name: CaptureListUnwanted :many
SELECT d.digest::text FROM unnest(sqlc.arg(digests)::text[]) AS d (digest)
WHERE NOT EXISTS (SELECT FROM live_images l WHERE l.digest = d.digest)
EXCEPT SELECT v.digest FROM live_versions() v;

-- name: CapturePrune :exec
-- One that failed is kept for those who will ask why.
DELETE FROM images i
WHERE NOT EXISTS (SELECT FROM live_images l WHERE l.id = i.id)
    AND NOT EXISTS (
        SELECT FROM (
            SELECT unnest(array_append(vm.kept_ids, vm.loaded_id)) AS id FROM sandboxes vm WHERE (placed(vm.state) OR vm.disk_generation > 0)
        ) kept WHERE kept.id = i.id
    )
    AND (i.digest <> '' OR i.create_time < now() - interval '1 day');

-- name: SnapshotInsert :exec
INSERT INTO snapshots (id, tenant_id, name, kind, sandbox_id, image_id, env, ancestors)
VALUES (@id, @tenant_id, @name, @kind, @sandbox_id, @image_id, @env, @ancestors);

-- name: SnapshotCount :one
SELECT count(*) FROM snapshots WHERE tenant_id = @tenant_id AND kind = 'asked';

-- name: SnapshotGet :one
SELECT sqlc.embed(n), sqlc.embed(i) FROM snapshots n JOIN images i ON i.id = n.image_id
WHERE n.tenant_id = @tenant_id AND (n.id = @id OR n.name = @id);

-- name: SnapshotList :many
SELECT n.id, n.seq, n.name, n.kind, n.sandbox_id, n.create_time, n.ancestors, sqlc.embed(i)
FROM snapshots n JOIN images i ON i.id = n.image_id
WHERE n.tenant_id = @tenant_id AND n.kind <> 'fork' AND n.seq > @after AND (sqlc.arg(sandbox_id)::text = '' OR n.sandbox_id = sqlc.arg(sandbox_id)::text)
ORDER BY n.seq
LIMIT @page_size;

-- name: SnapshotDelete :exec
DELETE FROM snapshots WHERE id = @id;

-- name: SnapshotTrimCheckpoints :exec
DELETE FROM snapshots WHERE id IN (
    SELECT n.id FROM snapshots n WHERE n.sandbox_id = @sandbox_id AND n.kind = 'checkpoint' ORDER BY n.seq DESC OFFSET @kept
);

-- name: SnapshotPruneForks :exec
-- Those that a scheduler's death has left.
DELETE FROM snapshots WHERE kind = 'fork' AND create_time < sqlc.arg(before)::timestamptz;

-- name: StoreID :one
SELECT id FROM store;

-- name: TrashLock :one
SELECT pg_try_advisory_lock(7700002);

-- name: TrashRipeBefore :one
-- A capture that began before an object was trashed may be counting on it, and so may a build.
SELECT least(
    clock_timestamp() - make_interval(secs => sqlc.arg(grace_seconds)::float8),
    (SELECT min(i.create_time) FROM sandboxes s JOIN images i ON i.id = s.capture_id),
    (SELECT min(b.create_time) FROM builds b WHERE b.end_time IS NULL),
    (SELECT 'epoch'::timestamptz FROM sandboxes vm
        WHERE (placed(vm.state) OR vm.disk_generation > 0) AND 0 = ANY (array_append(vm.kept_ids, vm.loaded_id)) LIMIT 1)
)::timestamptz;

-- name: TrashListBefore :many
SELECT key FROM trash WHERE key = ANY (sqlc.arg(keys)::text[]) AND trash_time < @before;

-- name: TrashForgetBefore :exec
DELETE FROM trash WHERE trash_time < @before;

-- name: TrashNote :exec
INSERT INTO trash (key) SELECT unnest(sqlc.arg(keys)::text[]) ON CONFLICT DO NOTHING;

-- name: TrashForget :exec
DELETE FROM trash WHERE key = ANY (sqlc.arg(keys)::text[]);
