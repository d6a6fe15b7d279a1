-- name: Lock :exec
-- Orders all that seals or reseals, so that a rotation misses nothing.
SELECT pg_advisory_xact_lock(7700001);

-- name: SecretSet :one
INSERT INTO secrets (tenant_id, name, hosts, header, replace_in, sealed, transient)
VALUES (@tenant_id, @name, @hosts, @header, @replace_in, @sealed, @transient)
ON CONFLICT (tenant_id, name) DO UPDATE SET
    hosts = excluded.hosts, header = excluded.header, replace_in = excluded.replace_in, sealed = excluded.sealed, transient = excluded.transient, update_time = now()
RETURNING *;

-- name: SecretCount :one
SELECT count(*) FROM secrets WHERE tenant_id = @tenant_id;

-- name: SecretList :many
SELECT * FROM secrets WHERE tenant_id = @tenant_id AND name > @after ORDER BY name LIMIT @page_size;

-- name: SecretListAll :many
SELECT tenant_id, name, sealed FROM secrets;

-- name: SecretReseal :exec
UPDATE secrets SET sealed = @sealed WHERE tenant_id = @tenant_id AND name = @name;

-- name: SecretDelete :execrows
DELETE FROM secrets WHERE tenant_id = @tenant_id AND name = @name;

-- name: SandboxesNoteSecret :exec
-- A deleted secret is detached, so that a later one of its name reaches no one unasked.
UPDATE sandboxes s SET
    policy_version = next_version(s.policy_version),
    secrets = (SELECT coalesce(jsonb_object_agg(e.key, e.value), '{}') FROM jsonb_each_text(s.secrets) e WHERE NOT (sqlc.arg(detach)::boolean AND e.value = sqlc.arg(name)::text))
WHERE s.tenant_id = @tenant_id AND s.state <> 'deleted'
    AND EXISTS (SELECT FROM jsonb_each_text(s.secrets) e WHERE e.value = sqlc.arg(name)::text);

-- name: SecretsOfPlacement :many
SELECT b.allow_rules, b.deny_rules, b.egress_cap, sqlc.embed(s)
FROM sandboxes b JOIN secrets s ON s.tenant_id = b.tenant_id AND s.name IN (SELECT e.value FROM jsonb_each_text(b.secrets) e)
WHERE b.id = @id AND b.worker = @worker AND b.generation = @generation AND placed(b.state) AND b.state <> 'deleting'
ORDER BY s.name;

-- name: AuthorityList :many
SELECT * FROM authorities WHERE retire_time IS NULL OR retire_time > now() ORDER BY id DESC;

-- name: AuthorityRetireAll :exec
UPDATE authorities SET retire_time = least(retire_time, now() + make_interval(secs => sqlc.arg(overlap_seconds)::float8));

-- name: AuthorityPrune :exec
DELETE FROM authorities WHERE retire_time <= now();

-- name: AuthorityAdd :exec
INSERT INTO authorities (certificate, link, sealed) VALUES (@certificate, @link, @sealed);

-- name: AuthorityReseal :exec
UPDATE authorities SET sealed = @sealed WHERE id = @id;

-- name: SnapshotKeyOfPlacement :one
SELECT b.tenant_id, k.id, k.sealed, (SELECT s.id FROM store s)::text AS store_id
FROM sandboxes b LEFT JOIN snapshot_keys k ON k.tenant_id = b.tenant_id
WHERE b.id = @id AND b.worker = @worker AND b.generation = @generation AND placed(b.state) AND b.state <> 'deleting';

-- name: SnapshotKeyAdd :exec
INSERT INTO snapshot_keys (id, tenant_id, sealed) VALUES (@id, @tenant_id, @sealed) ON CONFLICT DO NOTHING;

-- name: SnapshotKeyList :many
SELECT * FROM snapshot_keys;

-- name: SnapshotKeyReseal :exec
UPDATE snapshot_keys SET sealed = @sealed WHERE id = @id;
