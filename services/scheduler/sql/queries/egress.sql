-- name: SecretListNamed :many
-- The sealed value is left out. The limit makes it one lookup for each name. With "name = ANY",
-- a plan that was prepared while there were few secrets goes on reading all of the tenant's.
SELECT s.name, s.hosts, (s.header <> '' OR s.query <> '')::boolean AS sets_header, s.replace_in, (s.kind = 'aws')::boolean AS aws
FROM (SELECT DISTINCT unnest(sqlc.arg(names)::text[]) AS name) wanted,
    LATERAL (SELECT x.* FROM secrets x WHERE x.tenant_id = @tenant_id AND x.name = wanted.name LIMIT 1) s
ORDER BY s.name;

-- name: SecretLockNamed :many
SELECT wanted.name::text FROM (SELECT DISTINCT unnest(sqlc.arg(names)::text[]) AS name ORDER BY 1) wanted,
    LATERAL (SELECT FROM secrets x WHERE x.tenant_id = @tenant_id AND x.name = wanted.name FOR KEY SHARE) locked;

-- name: SecretLockUnused :many
-- One that is locked is being attached or set. The array makes this one search of sandboxes_by_secret for each secret.
SELECT x.tenant_id, x.name FROM secrets x
WHERE x.transient AND x.update_time < sqlc.arg(before)::timestamptz AND x.tenant_id <> ALL (ARRAY(
    SELECT s.tenant_id FROM sandboxes s
    WHERE s.state <> 'deleted' AND s.secrets <> '{}' AND secret_names(s.secrets) ? x.name))
LIMIT 10000 FOR UPDATE OF x SKIP LOCKED;

-- name: SecretDeleteUnused :execrows
DELETE FROM secrets x
USING (SELECT unnest(sqlc.arg(tenants)::text[]) AS tenant_id, unnest(sqlc.arg(names)::text[]) AS name) locked
WHERE x.tenant_id = locked.tenant_id AND x.name = locked.name AND x.tenant_id <> ALL (ARRAY(
    SELECT s.tenant_id FROM sandboxes s
    WHERE s.state <> 'deleted' AND s.secrets <> '{}' AND secret_names(s.secrets) ? x.name));

-- name: SandboxListChangedPolicies :many
-- All of a tenant's, or only those that have a secret.
SELECT s.id, s.state FROM sandboxes s
WHERE s.tenant_id = @tenant_id AND placed(s.state) AND s.policy_version > s.enforced_version
    AND (sqlc.arg(secret)::text = '' OR secret_names(s.secrets) ? sqlc.arg(secret)::text);

-- name: SandboxNoteEnforced :exec
UPDATE sandboxes SET enforced_version = @version WHERE id = @id AND enforced_version < @version;

-- name: SandboxOutdoPolicy :exec
-- The change that the record has lost may have been of the deadline, so that goes.
UPDATE sandboxes SET policy_version = next_version(@seen::bigint), expire_time = NULL, held_expire_time = NULL
WHERE id = @id AND policy_version < @seen::bigint;

-- name: AuthorityCertificates :many
SELECT certificate FROM authorities WHERE retire_time IS NULL OR retire_time > now() ORDER BY id;

-- name: EgressLogAppend :exec
-- A gateway can write only of its own worker's sandboxes, and of the time that they spent
-- there. Entries may still be in flight when a sandbox moves; the minute allows for clocks.
INSERT INTO egress_log (sandbox_id, sequence, entry)
SELECT e.sandbox_id, e.sequence, e.entry
FROM (SELECT unnest(sqlc.arg(sandbox_ids)::text[]) AS sandbox_id, unnest(sqlc.arg(sequences)::bigint[]) AS sequence, unnest(sqlc.arg(entries)::bytea[]) AS entry) e
JOIN sandboxes s ON s.id = e.sandbox_id
WHERE s.worker = @worker OR EXISTS (
    SELECT FROM events v
    WHERE v.sandbox_id = s.id AND v.worker = @worker AND e.sequence < (extract(epoch FROM v.time) + 60) * 1000000000)
ON CONFLICT DO NOTHING;

-- name: EgressLogList :many
SELECT sequence, entry FROM egress_log WHERE sandbox_id = @sandbox_id AND sequence > @after ORDER BY sequence LIMIT @page_size;

-- name: EgressLogTrim :exec
DELETE FROM egress_log l WHERE l.sandbox_id = @sandbox_id AND l.sequence <= (
    SELECT k.sequence FROM egress_log k WHERE k.sandbox_id = @sandbox_id ORDER BY k.sequence DESC OFFSET @kept LIMIT 1
);

-- name: EgressLogPrune :execrows
DELETE FROM egress_log WHERE ctid = ANY (ARRAY(SELECT l.ctid FROM egress_log l WHERE l.sequence < @before LIMIT 10000));
