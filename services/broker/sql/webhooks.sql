-- name: WebhookLockTenant :exec
-- Keeps two calls from both seeing room for one more.
SELECT pg_advisory_xact_lock(7700019, hashtext(@tenant_id));

-- name: WebhookInsert :one
INSERT INTO webhooks (id, tenant_id, url, events, sealed) VALUES (@id, @tenant_id, @url, @events, @sealed) RETURNING *;

-- name: WebhookCount :one
SELECT count(*) FROM webhooks WHERE tenant_id = @tenant_id;

-- name: WebhookGet :one
SELECT * FROM webhooks WHERE id = @id AND tenant_id = @tenant_id;

-- name: WebhookList :many
SELECT sqlc.embed(w), (SELECT count(*) FROM deliveries d WHERE d.webhook_id = w.id) AS pending
FROM webhooks w WHERE w.tenant_id = @tenant_id AND w.seq > @after ORDER BY w.seq LIMIT @page_size;

-- name: WebhookDelete :execrows
-- Pruning takes its deliveries.
DELETE FROM webhooks WHERE id = @id AND tenant_id = @tenant_id;

-- name: WebhookListAll :many
SELECT id, sealed FROM webhooks ORDER BY id;

-- name: WebhookReseal :exec
UPDATE webhooks SET sealed = @sealed WHERE id = @id;

-- name: WebhookLeaseDue :many
-- The one that has waited longest goes first.
UPDATE webhooks w SET busy_time = now() + make_interval(secs => sqlc.arg(lease_seconds)::float8)
FROM tenants t
WHERE t.id = w.tenant_id AND w.id = ANY (ARRAY(
    SELECT h.id FROM webhooks h
    WHERE h.busy_time < now() AND EXISTS (SELECT FROM deliveries d WHERE d.webhook_id = h.id AND d.due_time <= now())
    ORDER BY h.busy_time LIMIT @most FOR NO KEY UPDATE SKIP LOCKED))
RETURNING w.id, w.url, w.sealed, w.busy_time, t.egress_cap;

-- name: WebhookRelease :exec
UPDATE webhooks SET busy_time = now() + make_interval(secs => sqlc.arg(pause_seconds)::float8), problem = @problem
WHERE id = @id AND busy_time = @busy_time;

-- name: DeliveryListDue :many
SELECT d.* FROM deliveries d
WHERE d.webhook_id = @webhook_id AND d.due_time <= now() AND EXISTS (SELECT FROM webhooks h WHERE h.id = @webhook_id)
ORDER BY d.due_time LIMIT @most;

-- name: DeliveryDelete :exec
DELETE FROM deliveries WHERE seq = ANY (sqlc.arg(seqs)::bigint[]);

-- name: DeliveryPostpone :exec
-- The wait doubles from a second up to an hour, and is spread by a fifth.
UPDATE deliveries SET attempts = attempts + 1,
    due_time = now() + make_interval(secs => least(2 ^ least(attempts, 12), 3600) * (1 + random() / 5))
WHERE seq = ANY (sqlc.arg(seqs)::bigint[]);

-- name: DeliveryPrune :exec
-- Drops those that are too old, the oldest of a queue that is too large, and those of webhooks that are gone.
WITH dropped AS (
    DELETE FROM deliveries d WHERE d.seq IN (
        SELECT ranked.seq FROM (
            SELECT x.seq, x.webhook_id, x.create_time, sum(octet_length(x.payload) + 256) OVER (PARTITION BY x.webhook_id ORDER BY x.seq DESC) AS bytes
            FROM deliveries x) ranked
        WHERE ranked.bytes > sqlc.arg(kept_bytes)::bigint OR ranked.create_time < sqlc.arg(before)::timestamptz
            OR NOT EXISTS (SELECT FROM webhooks h WHERE h.id = ranked.webhook_id))
    RETURNING d.webhook_id
)
UPDATE webhooks w SET dropped = w.dropped + counted.n
FROM (SELECT webhook_id, count(*) AS n FROM dropped GROUP BY webhook_id) counted WHERE w.id = counted.webhook_id;
