-- name: TenantInsert :exec
INSERT INTO tenants (id) VALUES (@id);

-- name: TenantGet :one
SELECT * FROM tenants WHERE id = @id AND delete_time IS NULL;

-- name: TenantLock :one
SELECT * FROM tenants WHERE id = @id AND delete_time IS NULL FOR NO KEY UPDATE;

-- name: TenantHoldSandboxes :exec
-- Keeps new sandboxes waiting in admit_sandbox.
SELECT pg_advisory_xact_lock(7700005, hashtext(@id));

-- name: TenantShareRules :exec
-- Keeps changes of the tenant's profiles away, while a sandbox's rules are changed.
SELECT pg_advisory_xact_lock_shared(7700005, hashtext(@id));

-- name: TenantList :many
SELECT * FROM tenants WHERE id > @after AND delete_time IS NULL ORDER BY id LIMIT @page_size;

-- name: TenantSave :one
UPDATE tenants SET max_sandboxes = @max_sandboxes, max_cpus = @max_cpus, max_memory_mib = @max_memory_mib,
    max_stored_bytes = @max_stored_bytes, max_requests_per_second = @max_requests_per_second, egress_cap = @egress_cap
WHERE id = @id
RETURNING *;

-- name: TenantSpreadCap :exec
-- It locks sandboxes by id, as a change of a secret does.
UPDATE sandboxes s SET egress_cap = t.egress_cap, policy_version = next_version(s.policy_version)
FROM tenants t
WHERE t.id = @id AND s.id = ANY (ARRAY(
    SELECT o.id FROM sandboxes o
    WHERE o.tenant_id = t.id AND o.state <> 'deleted' AND o.egress_cap IS DISTINCT FROM t.egress_cap
    ORDER BY o.id FOR NO KEY UPDATE));

-- name: TenantUsage :one
SELECT count(*)::integer AS sandboxes, coalesce(sum(cpus) FILTER (WHERE placed(state)), 0)::integer AS cpus,
    coalesce(sum(memory_mib) FILTER (WHERE placed(state)), 0)::integer AS memory_mib, stored_bytes(@id)::bigint AS stored_bytes
FROM sandboxes WHERE tenant_id = @id AND state <> 'deleted';

-- name: AuditAppend :exec
INSERT INTO audit_log
SELECT unnest(sqlc.arg(sequences)::bigint[]), unnest(sqlc.arg(gateways)::bigint[]), unnest(sqlc.arg(times)::timestamptz[]),
    unnest(sqlc.arg(tenants)::text[]), unnest(sqlc.arg(keys)::text[]), unnest(sqlc.arg(methods)::text[]),
    unnest(sqlc.arg(targets)::text[]), unnest(sqlc.arg(outcomes)::text[]), unnest(sqlc.arg(traces)::text[])
ON CONFLICT DO NOTHING;

-- name: AuditList :many
SELECT * FROM audit_log
WHERE (sequence, gateway) < (sqlc.arg(before)::bigint, sqlc.arg(before_gateway)::bigint)
    AND (sqlc.arg(tenant_id)::text = '' OR tenant_id = sqlc.arg(tenant_id)::text)
    -- What operators do concerns other tenants than their own.
    AND (sqlc.arg(for_operator)::boolean OR NOT EXISTS (SELECT FROM api_keys k WHERE k.id = audit_log.key_id AND k.operator))
    AND (sqlc.arg(key_id)::text = '' OR key_id = sqlc.arg(key_id)::text)
    AND (sqlc.arg(target)::text = '' OR target = sqlc.arg(target)::text)
ORDER BY sequence DESC, gateway DESC
LIMIT @page_size;

-- name: AuditPrune :execrows
DELETE FROM audit_log WHERE ctid = ANY (ARRAY(SELECT l.ctid FROM audit_log l WHERE l.sequence < @before LIMIT 10000));
