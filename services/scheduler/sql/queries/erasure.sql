-- name: TenantMarkDeleted :execrows
UPDATE tenants SET delete_time = coalesce(delete_time, now()) WHERE id = @id AND erase_time IS NULL;

-- name: TenantRevokeKeys :exec
UPDATE api_keys SET revoke_time = now() WHERE tenant_id = @id AND revoke_time IS NULL;

-- name: TenantListToErase :many
-- Each is erased once more an hour later, for what calls that were in progress have added.
SELECT id FROM tenants
WHERE delete_time IS NOT NULL AND (erase_time IS NULL OR delete_time + interval '1 hour' BETWEEN erase_time AND now());

-- name: TenantDeleteBuilds :exec
DELETE FROM builds WHERE tenant_id = @id;

-- name: TenantListSandboxes :many
SELECT id FROM sandboxes WHERE tenant_id = @id AND state <> 'deleted';

-- name: TenantEraseSandboxes :exec
-- The bare rows stay for their usual time, so that a worker which comes back is told to destroy their VMs.
WITH own AS (
    UPDATE sandboxes s SET name = DEFAULT, labels = '{}', allow_rules = '{}', deny_rules = '{}', secrets = '{}',
        mounts = NULL, failure_reason = '', failure_console = '', problem = NULL
    WHERE s.tenant_id = @id AND s.state = 'deleted'
    RETURNING s.id
), logs AS (
    DELETE FROM egress_log WHERE sandbox_id IN (SELECT id FROM own)
)
DELETE FROM events WHERE sandbox_id IN (SELECT id FROM own);

-- name: TenantEraseData :exec
-- One statement, so that the references between these tables are checked once all are empty.
WITH
    no_snapshots AS (DELETE FROM snapshots x WHERE x.tenant_id = @id),
    no_versions AS (DELETE FROM template_versions x WHERE x.tenant_id = @id),
    no_pools AS (DELETE FROM template_pools x WHERE x.tenant_id = @id),
    no_templates AS (DELETE FROM templates x WHERE x.tenant_id = @id),
    no_blobs AS (DELETE FROM blobs x WHERE x.tenant_id = @id),
    no_captures AS (DELETE FROM images x WHERE x.tenant_id = @id),
    no_volumes AS (DELETE FROM volumes x WHERE x.tenant_id = @id),
    no_secrets AS (DELETE FROM secrets x WHERE x.tenant_id = @id),
    no_profiles AS (DELETE FROM egress_profiles x WHERE x.tenant_id = @id),
    no_approvals AS (DELETE FROM approvals x WHERE x.tenant_id = @id),
    no_webhooks AS (DELETE FROM webhooks x WHERE x.tenant_id = @id RETURNING x.id),
    no_deliveries AS (DELETE FROM deliveries x WHERE x.webhook_id IN (SELECT w.id FROM no_webhooks w)),
    no_answers AS (DELETE FROM idempotency_keys x WHERE x.tenant_id = @id),
    no_api_keys AS (DELETE FROM api_keys x WHERE x.tenant_id = @id AND NOT x.operator),
    no_snapshot_key AS (DELETE FROM snapshot_keys x WHERE x.tenant_id = @id)
UPDATE tenants t SET erase_time = now(), egress_cap = NULL WHERE t.id = @id;
