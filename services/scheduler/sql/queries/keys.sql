-- name: APIKeyGet :one
SELECT tenant_id, operator FROM api_keys WHERE sha256 = @sha256;

-- name: APIKeyAddOperator :exec
INSERT INTO api_keys (sha256, tenant_id, operator) VALUES (@sha256, 'default', true) ON CONFLICT DO NOTHING;

-- name: IdempotencyKeyGet :one
SELECT * FROM idempotency_keys WHERE tenant_id = @tenant_id AND key = @key;

-- name: IdempotencyKeyPrune :exec
DELETE FROM idempotency_keys WHERE create_time < @before;

-- name: IdempotencyKeyFree :exec
DELETE FROM idempotency_keys WHERE tenant_id = @tenant_id AND key = @key;

-- name: IdempotencyKeyFreeCreate :exec
DELETE FROM idempotency_keys WHERE sandbox_id = @sandbox_id;
