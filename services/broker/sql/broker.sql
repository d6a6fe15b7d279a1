-- name: Lock :exec
-- Orders all that seals or reseals, so that a rotation misses nothing.
SELECT pg_advisory_xact_lock(7700001);

-- name: LockShared :exec
-- Keeps a rotation away, and lets changes of secrets run side by side.
SELECT pg_advisory_xact_lock_shared(7700001);

-- name: SecretSet :one
-- Triggers pass this, and a deletion, on to the sandboxes that have the secret.
INSERT INTO secrets (tenant_id, name, hosts, header, replace_in, sealed, transient, kind, query, unchecked_ranges, token_url, value_from)
VALUES (@tenant_id, @name, @hosts, @header, @replace_in, @sealed, @transient, @kind, @query, @unchecked_ranges, @token_url, @value_from)
ON CONFLICT (tenant_id, name) DO UPDATE SET
    hosts = excluded.hosts, header = excluded.header, replace_in = excluded.replace_in, sealed = excluded.sealed, transient = excluded.transient,
    kind = excluded.kind, query = excluded.query, unchecked_ranges = excluded.unchecked_ranges, token_url = excluded.token_url,
    value_from = excluded.value_from, token_due_time = 'epoch', update_time = now()
RETURNING *;

-- name: SecretCount :one
SELECT secrets FROM secret_counts WHERE tenant_id = @tenant_id;

-- name: SecretList :many
SELECT * FROM secrets WHERE tenant_id = @tenant_id AND name > @after AND starts_with(name, sqlc.arg(prefix)::text)
ORDER BY name LIMIT @page_size;

-- name: SecretListAll :many
SELECT tenant_id, name, kind, sealed, token FROM secrets;

-- name: SecretReseal :exec
UPDATE secrets SET sealed = @sealed, token = @token WHERE tenant_id = @tenant_id AND name = @name;

-- name: SecretDelete :execrows
DELETE FROM secrets WHERE tenant_id = @tenant_id AND name = @name;

-- name: SecretsOfPlacement :many
-- The limit makes it one lookup for each of the sandbox's secrets, where a join reads all of the tenant's.
SELECT b.allow_rules, b.deny_rules, b.egress_cap, b.ask, sqlc.embed(secrets)
FROM sandboxes b,
    LATERAL (SELECT DISTINCT jsonb_array_elements_text(secret_names(b.secrets)) AS name) wanted,
    LATERAL (SELECT * FROM secrets WHERE secrets.tenant_id = b.tenant_id AND secrets.name = wanted.name LIMIT 1) secrets
WHERE b.id = @id AND b.worker = @worker AND b.generation = @generation AND placed(b.state) AND b.state <> 'deleting'
    AND NOT EXISTS (SELECT FROM workers w WHERE w.name = b.worker AND w.removed)
ORDER BY secrets.name;

-- name: ProfileListNamed :many
SELECT name, allow_rules, deny_rules FROM egress_profiles WHERE tenant_id = @tenant_id AND name = ANY (sqlc.arg(names)::text[]);

-- name: ApprovalUse :execrows
UPDATE approvals SET used = true
WHERE id = @id AND sandbox_id = @sandbox_id AND state = 'approved' AND NOT used
    AND protocol = 'https' AND host = @host AND port = @port AND method = @method AND path = @path;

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
WHERE b.id = @id AND (b.worker = @worker AND b.generation = @generation AND placed(b.state)
        -- One that is being deleted may still have volumes to commit.
        AND (b.state <> 'deleting' OR b.capture_id IS NOT NULL)
    OR b.disk_generation > 0 AND b.disk_worker = @worker AND b.disk_generation = @generation);

-- name: SnapshotKeyOfTemplates :one
-- An empty worker stands for a scheduler.
SELECT k.id, k.sealed FROM tenants t LEFT JOIN snapshot_keys k ON k.tenant_id = t.id
WHERE t.id = @tenant_id AND t.delete_time IS NULL AND (sqlc.arg(worker)::text = ''
    OR EXISTS (SELECT FROM sandboxes s WHERE s.tenant_id = t.id AND s.worker = sqlc.arg(worker)::text AND placed(s.state))
    OR EXISTS (SELECT FROM template_pools p WHERE p.tenant_id = t.id)
    OR EXISTS (SELECT FROM builds b WHERE b.tenant_id = t.id AND b.end_time IS NULL));

-- name: WorkerIsRemoved :one
SELECT EXISTS (SELECT FROM workers WHERE name = @name AND removed);

-- name: SnapshotKeyAdd :exec
INSERT INTO snapshot_keys (id, tenant_id, sealed) VALUES (@id, @tenant_id, @sealed) ON CONFLICT DO NOTHING;

-- name: SnapshotKeyList :many
SELECT * FROM snapshot_keys;

-- name: SnapshotKeyReseal :exec
UPDATE snapshot_keys SET sealed = @sealed WHERE id = @id;
