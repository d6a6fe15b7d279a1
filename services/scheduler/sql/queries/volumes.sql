-- name: VolumeInsert :one
INSERT INTO volumes (id, tenant_id, name, size_mib) VALUES (@id, @tenant_id, @name, @size_mib) RETURNING *;

-- name: VolumeLockTenant :exec
SELECT pg_advisory_xact_lock(7700016, hashtext(sqlc.arg(tenant_id)::text));

-- name: VolumeCount :one
SELECT count(*) FROM volumes WHERE tenant_id = @tenant_id;

-- name: VolumeGet :one
SELECT * FROM volumes WHERE tenant_id = @tenant_id AND (id = @id OR name = @id);

-- name: VolumeLock :one
SELECT * FROM volumes WHERE tenant_id = @tenant_id AND id = @id FOR UPDATE;

-- name: VolumeList :many
SELECT * FROM volumes WHERE tenant_id = @tenant_id AND seq > @after ORDER BY seq LIMIT @page_size;

-- name: VolumeListWrittenBy :many
SELECT v.* FROM volumes v JOIN attachments a ON a.volume_id = v.id WHERE a.sandbox_id = @sandbox_id AND a.writes ORDER BY v.seq;

-- name: VolumeListHolders :many
SELECT a.volume_id, coalesce(min(a.sandbox_id) FILTER (WHERE a.writes), '')::text AS writer_id,
    count(*) FILTER (WHERE NOT a.writes)::integer AS reader_count,
    coalesce((array_agg(a.sandbox_id ORDER BY s.seq) FILTER (WHERE NOT a.writes))[1:20], '{}')::text[] AS reader_ids
FROM attachments a JOIN sandboxes s ON s.id = a.sandbox_id
WHERE a.volume_id = ANY (sqlc.arg(ids)::text[]) AND NOT s.helper
GROUP BY a.volume_id;

-- name: VolumeGetWriter :one
SELECT s.* FROM attachments a JOIN sandboxes s ON s.id = a.sandbox_id WHERE a.volume_id = @volume_id AND a.writes;

-- name: VolumeCountHelpers :one
SELECT count(*) FROM attachments a JOIN sandboxes s ON s.id = a.sandbox_id WHERE a.volume_id = @volume_id AND s.helper;

-- name: VolumeGrow :exec
UPDATE volumes SET size_mib = @size_mib WHERE id = @id;

-- name: VolumeCommit :execrows
-- Only the sandbox that is the writer at this instant can.
UPDATE volumes v SET digest = @digest, stored_bytes = @stored_bytes, added_bytes = @added_bytes, commit_time = now()
WHERE v.id = @id AND EXISTS (SELECT FROM attachments a WHERE a.volume_id = v.id AND a.sandbox_id = @sandbox_id AND a.writes);

-- name: VolumeDelete :exec
DELETE FROM volumes WHERE id = @id;

-- name: VolumeListLive :many
SELECT k.id AS key_id, v.digest::text AS digest FROM live_versions() v JOIN snapshot_keys k ON k.tenant_id = v.tenant_id;

-- name: AttachmentInsert :exec
INSERT INTO attachments (volume_id, sandbox_id, writes) VALUES (@volume_id, @sandbox_id, @writes);
