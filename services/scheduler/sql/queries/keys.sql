-- name: APIKeyGet :one
-- A token lasts no longer than the key that made it.
SELECT k.id, k.tenant_id, k.operator, k.sandbox_id, k.maker_id, k.port, k.expire_time, t.max_requests_per_second
FROM api_keys k JOIN tenants t ON t.id = k.tenant_id LEFT JOIN api_keys maker ON maker.id = k.maker_id
WHERE k.sha256 = @sha256 AND k.revoke_time IS NULL AND maker.revoke_time IS NULL AND t.delete_time IS NULL;

-- name: APIKeyInsert :one
INSERT INTO api_keys (id, sha256, tenant_id, operator, name, sandbox_id, maker_id, port, sealed, expire_time)
VALUES (@id, @sha256, @tenant_id, @operator, @name, @sandbox_id, @maker_id, @port, @sealed,
    least(sqlc.narg(expire_time)::timestamptz, (SELECT maker.expire_time FROM api_keys maker WHERE maker.id = @maker_id)))
RETURNING *;

-- name: APIKeyFind :one
SELECT * FROM api_keys WHERE sha256 = @sha256;

-- name: APIKeyList :many
SELECT * FROM api_keys WHERE sandbox_id = '' AND seq > @after AND (sqlc.arg(tenant_id)::text = '' OR tenant_id = sqlc.arg(tenant_id)::text)
ORDER BY seq LIMIT @page_size;

-- name: APIKeyCount :one
SELECT count(*) FROM api_keys
WHERE tenant_id = @tenant_id AND sandbox_id = '' AND revoke_time IS NULL AND (expire_time IS NULL OR expire_time > now());

-- name: TokenCount :one
-- It repeats the condition of tokens_by_sandbox, so that a prepared plan can use that.
SELECT count(*) FROM api_keys
WHERE sandbox_id = @sandbox_id AND sandbox_id <> ''
    AND revoke_time IS NULL AND (expire_time IS NULL OR expire_time > now());

-- name: APIKeyRevoke :one
UPDATE api_keys SET revoke_time = coalesce(revoke_time, now()) WHERE id = @id OR sha256 = @sha256 RETURNING *;

-- name: APIKeyHasLastingOperator :one
SELECT EXISTS (SELECT FROM api_keys WHERE sandbox_id = '' AND operator AND revoke_time IS NULL AND expire_time IS NULL);

-- name: TokenPrune :execrows
DELETE FROM api_keys WHERE id IN (SELECT k.id FROM api_keys k WHERE k.sandbox_id <> '' AND k.expire_time < sqlc.arg(before)::timestamptz LIMIT 10000);

-- name: TokenPruneLasting :execrows
DELETE FROM api_keys WHERE id IN (
    SELECT k.id FROM api_keys k LEFT JOIN sandboxes s ON s.id = k.sandbox_id
    WHERE k.sandbox_id <> '' AND k.expire_time IS NULL AND (s.id IS NULL OR s.state = 'deleted' AND s.delete_time < sqlc.arg(before)::timestamptz)
        AND NOT EXISTS (SELECT FROM volumes v WHERE 'volume:' || v.id = k.sandbox_id)
    LIMIT 10000);

-- name: KeyEpochGet :one
SELECT epoch FROM key_epoch;

-- name: KeyEpochLock :exec
SELECT FROM key_epoch FOR UPDATE;

-- name: KeyEpochAdvance :exec
WITH step AS (UPDATE key_epoch SET previous = epoch, epoch = next_version(epoch) RETURNING epoch, previous)
INSERT INTO key_changes (epoch, previous, key_id, tenant_id, sandbox_id)
SELECT step.epoch, step.previous, @key_id, @tenant_id, @sandbox_id FROM step;

-- name: KeyChangeList :many
SELECT * FROM key_changes WHERE epoch > @after AND epoch <= @until ORDER BY epoch LIMIT @page_size;

-- name: KeyChangePrune :execrows
DELETE FROM key_changes WHERE epoch IN (SELECT c.epoch FROM key_changes c WHERE c.epoch < @before LIMIT 10000);

-- name: APIKeyAddOperator :exec
INSERT INTO api_keys (sha256, tenant_id, operator) VALUES (@sha256, 'default', true) ON CONFLICT DO NOTHING;

-- name: IdempotencyKeyGet :one
SELECT * FROM idempotency_keys WHERE tenant_id = @tenant_id AND key = @key;

-- name: IdempotencyKeyPrune :execrows
DELETE FROM idempotency_keys WHERE ctid = ANY (ARRAY(SELECT k.ctid FROM idempotency_keys k WHERE k.create_time < @before LIMIT 10000));

-- name: IdempotencyKeyFree :exec
DELETE FROM idempotency_keys WHERE tenant_id = @tenant_id AND key = @key;

-- name: IdempotencyKeyFreeCreate :exec
DELETE FROM idempotency_keys WHERE sandbox_id = @sandbox_id;

-- name: TokenSeal :exec
UPDATE api_keys SET sealed = @sealed WHERE sha256 = @sha256;

-- name: SignerList :many
-- Tenants take turns, so the limit cuts off only the oldest tokens of those that have the most.
SELECT k.sandbox_id, k.sealed
FROM sandboxes s JOIN api_keys k ON k.sandbox_id = s.id
WHERE s.state <> 'deleted' AND k.sandbox_id <> '' AND k.sealed IS NOT NULL AND k.revoke_time IS NULL
ORDER BY row_number() OVER (PARTITION BY k.tenant_id ORDER BY k.seq DESC)
LIMIT @most;

-- name: SignerListOfSandbox :many
SELECT sandbox_id, sealed FROM api_keys
WHERE sandbox_id = @sandbox_id AND sandbox_id <> '' AND sealed IS NOT NULL AND revoke_time IS NULL;
