-- name: SandboxInsert :one
WITH remembered AS (
    INSERT INTO idempotency_keys (tenant_id, key, fingerprint, sandbox_id)
    SELECT @tenant_id, @idempotency_key::text, @fingerprint::bytea, @id
    WHERE @idempotency_key::text <> ''
)
INSERT INTO sandboxes (id, tenant_id, template, cpus, memory_mib, disk_mib, env, labels, worker, vmm, emulated, wake_on_use, expire_time,
    allow_rules, deny_rules, secrets)
VALUES (@id, @tenant_id, @template, @cpus, @memory_mib, @disk_mib, @env, @labels, @worker, @vmm, @emulated, @wake_on_use, @expire_time,
    @allow_rules, @deny_rules, @secrets)
RETURNING *;

-- name: SandboxGet :one
SELECT * FROM sandboxes WHERE id = @id AND tenant_id = @tenant_id;

-- name: SandboxLock :one
SELECT * FROM sandboxes WHERE id = @id AND tenant_id = @tenant_id FOR UPDATE;

-- name: SandboxLocate :one
SELECT s.state, s.failure_reason, s.worker, s.generation, w.address
FROM sandboxes s JOIN workers w ON w.name = s.worker
WHERE s.id = @id AND s.tenant_id = @tenant_id;

-- name: SandboxList :many
-- It has the table's columns, with the two large ones left empty.
SELECT id, seq, tenant_id, state, template, template_digest, cpus, memory_mib, disk_mib, ''::bytea AS env, labels,
    worker, generation, vmm, emulated, pool_hit, wake_on_use, create_time, expire_time, delete_time,
    failure_reason, ''::text AS failure_console, allow_rules, deny_rules, secrets, policy_version
FROM sandboxes
WHERE tenant_id = @tenant_id AND state <> 'deleted' AND seq > @after
    AND labels @> ALL (sqlc.arg(labels)::text[]::jsonb[])
    AND (cardinality(sqlc.arg(states)::text[]) = 0 OR state::text = ANY (sqlc.arg(states)::text[]))
ORDER BY seq
LIMIT @page_size;

-- name: SandboxListForWorker :many
SELECT id, tenant_id, state, worker, generation, policy_version, extract(epoch FROM now() - create_time)::bigint AS age_seconds
FROM sandboxes
WHERE (worker = @worker AND state IN ('creating', 'running', 'deleting')) OR id = ANY (sqlc.arg(reported)::text[]);

-- name: SandboxUpdate :one
UPDATE sandboxes SET labels = @labels, expire_time = @expire_time, wake_on_use = @wake_on_use,
    allow_rules = @allow_rules, deny_rules = @deny_rules, secrets = @secrets, policy_version = @policy_version
WHERE id = @id
RETURNING *;

-- name: SandboxMarkRunning :one
-- The commit is not waited for. If a crash loses it, the row is still there as
-- creating, and the next report brings it here again.
UPDATE sandboxes SET state = 'running', pool_hit = @pool_hit, template_digest = @template_digest
WHERE id = @id AND generation = @generation AND state = 'creating'
    AND set_config('synchronous_commit', 'off', true) = 'off'
RETURNING *;

-- name: SandboxAbandon :exec
-- A create that failed leaves nothing to list, and frees its key for a retry.
WITH abandoned AS (
    UPDATE sandboxes s SET state = 'deleted', delete_time = now(), env = '', failure_reason = @reason
    WHERE s.id = @id AND s.generation = @generation AND s.state = 'creating'
    RETURNING s.id
)
DELETE FROM idempotency_keys k WHERE k.sandbox_id IN (SELECT a.id FROM abandoned a);

-- name: SandboxMarkFailed :exec
UPDATE sandboxes SET state = 'failed', failure_reason = @reason, failure_console = @console
WHERE id = @id AND generation = @generation AND state IN ('creating', 'running');

-- name: SandboxMarkDeleting :execrows
-- A failed sandbox holds nothing on its worker, which may be gone for good.
UPDATE sandboxes SET
    state = CASE state WHEN 'failed' THEN 'deleted' ELSE 'deleting' END::sandbox_state,
    delete_time = now(), env = '', failure_reason = '', failure_console = ''
WHERE id = @id AND tenant_id = @tenant_id AND state <> 'deleted';

-- name: SandboxMarkExpired :many
UPDATE sandboxes SET
    state = CASE state WHEN 'failed' THEN 'deleted' ELSE 'deleting' END::sandbox_state,
    delete_time = now(), env = '', failure_reason = '', failure_console = ''
WHERE id IN (
    SELECT e.id FROM sandboxes e
    WHERE e.expire_time <= sqlc.arg(now)::timestamptz AND e.state IN ('running', 'failed')
    LIMIT 1000 FOR UPDATE SKIP LOCKED
)
RETURNING id, worker, generation;

-- name: SandboxMarkDeleted :exec
UPDATE sandboxes SET state = 'deleted' WHERE id = @id AND generation = @generation AND state = 'deleting';

-- name: SandboxPrune :exec
DELETE FROM sandboxes WHERE state = 'deleted' AND delete_time < sqlc.arg(before)::timestamptz;
