-- name: SourceAdd :one
INSERT INTO secrets (tenant_id, name, kind, hosts, header, replace_in, sealed, labels, version, create_time)
VALUES (@tenant_id, @name, 'source', '{}', '', '{}', @sealed, coalesce(sqlc.narg(labels)::jsonb, '{}'), 1, now())
ON CONFLICT (tenant_id, name) DO NOTHING
RETURNING *;

-- name: SourceUpdate :one
UPDATE secrets SET
    sealed = @sealed, labels = coalesce(sqlc.narg(labels)::jsonb, labels), version = version + 1, update_time = now()
WHERE tenant_id = @tenant_id AND name = @name AND kind = 'source'
RETURNING *;

-- name: SourceGet :one
SELECT * FROM secrets WHERE tenant_id = @tenant_id AND name = @name AND kind = 'source';
