-- name: TemplatesLock :exec
-- Orders all changes to one tenant's templates, builds and blobs.
SELECT pg_advisory_xact_lock(7700006, hashtext(@tenant_id));

-- name: TemplateInsert :exec
INSERT INTO templates (digest, tenant_id, encoded, disks, cpus, memory_mib, disk_mib)
VALUES (@digest, @tenant_id, @encoded, @disks, @cpus, @memory_mib, @disk_mib)
ON CONFLICT (digest) DO UPDATE SET use_time = now();

-- name: TemplateGet :one
SELECT t.encoded, (SELECT id FROM store)::text AS store_id, o.egress_cap
FROM templates t JOIN tenants o ON o.id = t.tenant_id WHERE t.digest = @digest;

-- name: TemplateListUnwanted :many
SELECT d.digest::text FROM unnest(sqlc.arg(digests)::text[]) AS d (digest) WHERE NOT EXISTS (SELECT FROM templates t WHERE t.digest = d.digest);

-- name: TemplatePrune :exec
-- A sandbox fetches its template's disks as it reads them.
DELETE FROM templates t
WHERE t.use_time < now() - make_interval(secs => sqlc.arg(grace_seconds)::float8)
    AND NOT EXISTS (SELECT FROM template_versions v WHERE v.digest = t.digest)
    AND NOT EXISTS (SELECT FROM sandboxes s WHERE (placed(s.state) OR s.disk_generation > 0) AND s.template_digest = t.digest)
    AND NOT EXISTS (SELECT FROM builds b WHERE b.end_time IS NULL AND b.tenant_id = t.tenant_id AND b.create_time < t.use_time);

-- name: VersionFind :one
-- By a tag or a digest, and by a name unless that is empty.
SELECT v.name, v.digest, v.image_id, t.cpus, t.memory_mib, t.disk_mib
FROM template_versions v JOIN templates t ON t.digest = v.digest
WHERE v.tenant_id = @tenant_id AND (sqlc.arg(name)::text = '' OR v.name = sqlc.arg(name)::text)
    AND v.digest = coalesce(nullif(sqlc.arg(digest)::text, ''),
        (SELECT g.digest FROM template_tags g WHERE g.tenant_id = @tenant_id AND g.name = sqlc.arg(name)::text AND g.tag = @tag))
ORDER BY v.seq LIMIT 1;

-- name: VersionList :many
SELECT v.name, v.digest, v.seq, v.image_id, v.create_time, t.cpus, t.memory_mib, t.disk_mib,
    ARRAY(SELECT g.tag FROM template_tags g WHERE (g.tenant_id, g.name, g.digest) = (v.tenant_id, v.name, v.digest) ORDER BY g.tag)::text[] AS tags,
    (coalesce((SELECT sum(b.size_bytes) FROM blobs b WHERE b.tenant_id = v.tenant_id AND b.sha256 = ANY (t.disks)), 0)
        + coalesce((SELECT i.size_bytes FROM images i WHERE i.id = v.image_id), 0))::bigint AS size_bytes
FROM template_versions v JOIN templates t ON t.digest = v.digest
WHERE v.tenant_id = @tenant_id AND v.seq > @after
    AND (sqlc.arg(name)::text = '' OR v.name = sqlc.arg(name)::text) AND (sqlc.arg(digest)::text = '' OR v.digest = sqlc.arg(digest)::text)
ORDER BY v.seq LIMIT @page_size;

-- name: VersionCount :one
SELECT ((SELECT count(*) FROM template_versions v WHERE v.tenant_id = @tenant_id) + (SELECT count(*) FROM template_tags g WHERE g.tenant_id = @tenant_id))::bigint;

-- name: VersionInsert :execrows
INSERT INTO template_versions (tenant_id, name, digest, image_id) VALUES (@tenant_id, @name, @digest, @image_id) ON CONFLICT DO NOTHING;

-- name: VersionCheckQuota :exec
SELECT check_quota('stored bytes', stored_bytes(id), max_stored_bytes) FROM tenants WHERE id = @tenant_id AND max_stored_bytes IS NOT NULL;

-- name: VersionDelete :execrows
-- A create that has just found one of them has the grace period to be recorded in.
WITH gone AS (
    DELETE FROM template_versions v
    WHERE v.tenant_id = @tenant_id AND (sqlc.arg(name)::text = '' OR v.name = sqlc.arg(name)::text) AND (sqlc.arg(digest)::text = '' OR v.digest = sqlc.arg(digest)::text)
    RETURNING v.digest
)
UPDATE templates t SET use_time = now() WHERE t.digest IN (SELECT digest FROM gone);

-- name: VersionCapture :one
SELECT i.* FROM images i
WHERE i.tenant_id = @tenant_id AND i.digest = @digest
    AND (EXISTS (SELECT FROM template_versions v WHERE v.image_id = i.id) OR EXISTS (SELECT FROM builds b WHERE b.image_id = i.id))
LIMIT 1;

-- name: TagSet :exec
INSERT INTO template_tags (tenant_id, name, tag, digest, ask_time) VALUES (@tenant_id, @name, @tag, @digest, coalesce(sqlc.narg(ask_time)::timestamptz, now()))
ON CONFLICT (tenant_id, name, tag) DO UPDATE SET digest = excluded.digest, ask_time = excluded.ask_time WHERE template_tags.ask_time <= excluded.ask_time;

-- name: TagDelete :execrows
DELETE FROM template_tags WHERE tenant_id = @tenant_id AND name = @name AND tag = @tag;

-- name: TemplatePoolSet :exec
INSERT INTO template_pools (tenant_id, name, tag, digest, cpus, memory_mib, disk_mib, size, max_size)
VALUES (@tenant_id, @name, @tag, @digest, @cpus, @memory_mib, @disk_mib, @size, @max_size)
ON CONFLICT (tenant_id, name, tag, digest, cpus, memory_mib, disk_mib) DO UPDATE SET size = excluded.size, max_size = excluded.max_size;

-- name: TemplatePoolList :many
SELECT sqlc.embed(p), v.digest AS version, v.image_id, t.encoded, (SELECT id FROM store)::text AS store_id, o.egress_cap
FROM template_pools p
JOIN tenants o ON o.id = p.tenant_id
LEFT JOIN template_tags g ON (g.tenant_id, g.name, g.tag) = (p.tenant_id, p.name, p.tag)
JOIN template_versions v ON (v.tenant_id, v.name, v.digest) = (p.tenant_id, p.name, coalesce(g.digest, p.digest))
JOIN templates t ON t.digest = v.digest
ORDER BY p.tenant_id, p.name, p.tag, p.digest, p.cpus, p.memory_mib, p.disk_mib;

-- name: TemplatePoolPrune :exec
DELETE FROM template_pools p WHERE p.max_size = 0 OR NOT (
    EXISTS (SELECT FROM template_tags g WHERE (g.tenant_id, g.name, g.tag) = (p.tenant_id, p.name, p.tag))
    OR EXISTS (SELECT FROM template_versions v WHERE (v.tenant_id, v.name, v.digest) = (p.tenant_id, p.name, p.digest)));
