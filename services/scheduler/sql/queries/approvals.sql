-- name: ApprovalAsker :one
-- A gateway can ask only for a sandbox that runs on its own worker, and that is meant to ask.
SELECT s.tenant_id, (
    SELECT count(*) FROM approvals a
    WHERE a.tenant_id = s.tenant_id AND a.state = 'pending' AND a.expire_time > now() AND a.id <> @approval_id) AS pending
FROM sandboxes s WHERE s.id = @sandbox_id AND s.worker = @worker AND s.generation = @generation AND placed(s.state) AND s.ask;

-- name: ApprovalInsert :exec
INSERT INTO approvals (id, tenant_id, sandbox_id, worker, protocol, host, port, method, path, rule, expire_time)
VALUES (@id, @tenant_id, @sandbox_id, @worker, @protocol, @host, @port, @method, @path, @rule,
    now() + make_interval(secs => sqlc.arg(wait_seconds)::float8))
ON CONFLICT DO NOTHING;

-- name: ApprovalGetState :one
SELECT state FROM approvals WHERE id = @id AND worker = @worker;

-- name: ApprovalListDecided :many
SELECT id, state FROM approvals WHERE id = ANY (sqlc.arg(ids)::text[]) AND state <> 'pending';

-- name: ApprovalWithdraw :exec
UPDATE approvals SET state = 'withdrawn' WHERE id = @id AND worker = @worker AND state = 'pending';

-- name: ApprovalListPending :many
SELECT * FROM approvals
WHERE tenant_id = @tenant_id AND state = 'pending' AND expire_time > now() AND seq > @after
    AND (sqlc.arg(sandbox_id)::text = '' OR sandbox_id = sqlc.arg(sandbox_id)::text)
ORDER BY seq LIMIT @page_size;

-- name: ApprovalLock :one
SELECT sqlc.embed(approvals), (expire_time <= now())::boolean AS expired FROM approvals WHERE id = @id AND tenant_id = @tenant_id FOR UPDATE;

-- name: ApprovalDecide :exec
UPDATE approvals SET state = @state WHERE id = @id;

-- name: ApprovalPrune :execrows
DELETE FROM approvals WHERE id IN (SELECT a.id FROM approvals a WHERE a.expire_time < sqlc.arg(before)::timestamptz LIMIT 10000);
