-- name: BlobPut :exec
-- A size is only believed with the bytes, and "base" counts for no one.
INSERT INTO blobs (tenant_id, sha256, size_bytes, stored, object) VALUES (@tenant_id, @sha256, @size_bytes, @stored, @object)
ON CONFLICT (tenant_id, sha256) DO UPDATE SET use_time = now(), stored = blobs.stored OR excluded.stored,
    object = CASE WHEN excluded.stored OR NOT blobs.stored THEN excluded.object ELSE blobs.object END,
    size_bytes = CASE WHEN blobs.stored THEN blobs.size_bytes ELSE excluded.size_bytes END;

-- name: BlobAbandon :exec
DELETE FROM blobs WHERE tenant_id = @tenant_id AND sha256 = @sha256 AND NOT stored;

-- name: BlobUse :one
UPDATE blobs SET use_time = now() WHERE tenant_id = @tenant_id AND sha256 = @sha256 AND stored RETURNING size_bytes, object;

-- name: BlobTrim :one
-- Drops what was used longest ago from a tenant's build cache until the rest fits, and
-- says what is left. Each blob counts as at least a MiB, which bounds their number.
WITH cached AS (
    SELECT b.sha256, b.use_time, greatest(b.size_bytes, 1048576) AS bytes FROM blobs b
    WHERE b.tenant_id = @tenant_id AND b.sha256 NOT IN (SELECT d.sha256 FROM version_disks d WHERE d.tenant_id = @tenant_id)
), dropped AS (
    DELETE FROM blobs b USING (SELECT sha256, use_time, sum(bytes) OVER (ORDER BY use_time DESC, sha256) AS total FROM cached) c
    WHERE b.tenant_id = @tenant_id AND b.sha256 = c.sha256 AND c.total > sqlc.arg(room)::bigint
        AND c.use_time < (SELECT least(now(), min(u.create_time)) FROM builds u WHERE u.tenant_id = @tenant_id AND u.end_time IS NULL) - interval '5 minutes'
    RETURNING b.sha256
)
SELECT coalesce(sum(bytes), 0)::bigint FROM cached WHERE sha256 NOT IN (SELECT sha256 FROM dropped);

-- name: BlobPrune :exec
DELETE FROM blobs b
WHERE b.use_time < now() - make_interval(secs => sqlc.arg(life_seconds)::float8)
    AND NOT EXISTS (SELECT FROM templates t WHERE t.tenant_id = b.tenant_id AND b.sha256 = ANY (t.disks))
    AND NOT EXISTS (SELECT FROM builds u WHERE u.end_time IS NULL AND u.tenant_id = b.tenant_id AND u.create_time < b.use_time + interval '5 minutes');

-- name: BlobListLive :many
SELECT sha256 FROM blobs WHERE object = '' UNION SELECT unnest(disks)::text FROM templates;

-- name: BlobListSealed :many
SELECT object FROM blobs WHERE object <> '';

-- name: CacheGet :one
SELECT sha256 FROM build_cache WHERE tenant_id = @tenant_id AND key = @key;

-- name: CacheSet :exec
INSERT INTO build_cache (tenant_id, key, sha256)
SELECT b.tenant_id, @key, b.sha256 FROM blobs b WHERE b.tenant_id = @tenant_id AND b.sha256 = @sha256 AND b.stored
ON CONFLICT (tenant_id, key) DO UPDATE SET sha256 = excluded.sha256;

-- name: CacheSetAlias :exec
-- A blob keeps up to 16, which bounds their number.
WITH dropped AS (
    DELETE FROM build_cache c WHERE c.tenant_id = @tenant_id AND c.key IN (
        SELECT o.key FROM build_cache o WHERE o.tenant_id = @tenant_id AND o.sha256 = @sha256 AND o.key <> @key AND starts_with(o.key, 'alias ') OFFSET 15)
)
INSERT INTO build_cache (tenant_id, key, sha256) VALUES (@tenant_id, @key, @sha256)
ON CONFLICT (tenant_id, key) DO UPDATE SET sha256 = excluded.sha256;
