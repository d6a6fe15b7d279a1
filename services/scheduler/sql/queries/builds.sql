-- name: BuildInsert :exec
INSERT INTO builds (id, tenant_id, name, tags, request, credentials, image_id, env)
VALUES (@id, @tenant_id, @name, @tags, @request, @credentials, @image_id, @env);

-- name: BuildCount :one
SELECT count(*) FILTER (WHERE end_time IS NULL) AS unfinished, count(*) FILTER (WHERE create_time > now() - interval '1 day') AS today
FROM builds WHERE tenant_id = @tenant_id;

-- name: BuildGet :one
SELECT id, seq, state, name, tags, digest, failure, create_time, end_time FROM builds WHERE id = @id AND tenant_id = @tenant_id;

-- name: BuildList :many
SELECT id, seq, state, name, tags, digest, failure, create_time, end_time FROM builds
WHERE tenant_id = @tenant_id
    AND CASE WHEN sqlc.arg(newest_first)::boolean THEN sqlc.arg(after)::bigint = 0 OR seq < @after ELSE seq > @after END
ORDER BY CASE WHEN sqlc.arg(newest_first)::boolean THEN -seq ELSE seq END LIMIT @page_size;

-- name: BuildQueueLock :exec
-- Keeps two builders, at any schedulers, from both seeing room for one more of a tenant's builds.
SELECT pg_advisory_xact_lock(7700007);

-- name: BuildTake :one
-- The tenant with the fewest running goes first, so that no one's burst holds up the others.
UPDATE builds SET state = 'running', token = @token, attempts = attempts + 1, due_time = now() + make_interval(secs => sqlc.arg(lease_seconds)::float8)
WHERE id = (
    SELECT b.id FROM builds b WHERE b.end_time IS NULL AND b.state = 'queued'
        AND (SELECT count(*) FROM builds r WHERE r.end_time IS NULL AND r.state = 'running' AND r.tenant_id = b.tenant_id) < sqlc.arg(per_tenant)::bigint
    ORDER BY (SELECT count(*) FROM builds r WHERE r.end_time IS NULL AND r.state = 'running' AND r.tenant_id = b.tenant_id), b.seq
    LIMIT 1 FOR UPDATE SKIP LOCKED)
RETURNING *;

-- name: BuildClaimed :one
SELECT * FROM builds WHERE id = @id AND token = @token AND state = 'running';

-- name: BuildExtend :execrows
UPDATE builds SET due_time = now() + make_interval(secs => sqlc.arg(lease_seconds)::float8), log_bytes = log_bytes + @log_bytes
WHERE id = @id AND token = @token AND state = 'running';

-- name: BuildRequeue :exec
-- A builder that gives one back has not spent an attempt.
UPDATE builds SET state = 'queued', token = '', attempts = attempts - sqlc.arg(refund)::integer WHERE id = @id AND token = @token AND state = 'running';

-- name: BuildEnd :execrows
-- An empty token ends it whoever holds it.
UPDATE builds SET state = @state, digest = @digest, failure = @failure, end_time = now(), token = '', request = NULL, credentials = NULL, image_id = NULL, env = NULL
WHERE id = @id AND end_time IS NULL AND (sqlc.arg(token)::text = '' OR token = sqlc.arg(token)::text);

-- name: BuildListStuck :many
SELECT b.id, b.state, b.token, b.attempts FROM builds b
WHERE b.end_time IS NULL AND (b.state = 'running' AND b.due_time < now()
    OR b.state = 'queued' AND greatest(b.create_time, (SELECT hear_time FROM builders)) < now() - make_interval(secs => sqlc.arg(patience_seconds)::float8));

-- name: BuildPrune :execrows
DELETE FROM builds WHERE id IN (SELECT b.id FROM builds b WHERE b.end_time < sqlc.arg(before)::timestamptz LIMIT 100);

-- name: BuilderHear :exec
UPDATE builders SET hear_time = now() WHERE hear_time < now() - interval '10 seconds';

-- name: BuildLogAppend :exec
INSERT INTO build_log (build_id, position, entry)
SELECT @build_id, unnest(sqlc.arg(positions)::bigint[]), unnest(sqlc.arg(entries)::bytea[]) ON CONFLICT DO NOTHING;

-- name: BuildLogTrim :exec
-- Drops the logs of a tenant's oldest builds until the rest fit.
WITH dropped AS (
    UPDATE builds b SET log_bytes = 0
    FROM (SELECT k.id, sum(k.log_bytes) OVER (ORDER BY k.seq DESC) AS total FROM builds k WHERE k.tenant_id = @tenant_id AND k.log_bytes > 0) c
    WHERE b.id = c.id AND b.end_time IS NOT NULL AND c.total > sqlc.arg(room)::bigint RETURNING b.id
)
DELETE FROM build_log WHERE build_id IN (SELECT id FROM dropped);

-- name: BuildLogEnd :one
SELECT (coalesce(max(position), 0) + 1)::bigint FROM build_log WHERE build_id = @build_id;

-- name: BuildLogList :many
SELECT position, entry FROM build_log WHERE build_id = @build_id AND position > @after ORDER BY position LIMIT @page_size;

-- name: BuildSandboxInsert :exec
INSERT INTO build_sandboxes (sandbox_id, tenant_id, build_id, token) VALUES (@sandbox_id, @tenant_id, @build_id, @token);

-- name: BuildSandboxExists :one
SELECT EXISTS (SELECT FROM build_sandboxes WHERE sandbox_id = @sandbox_id);

-- name: BuildSandboxOfAnother :one
SELECT EXISTS (SELECT FROM build_sandboxes x JOIN sandboxes s ON s.id = x.sandbox_id AND s.state <> 'deleted' WHERE x.tenant_id = @tenant_id AND x.token <> @token);

-- name: BuildSandboxRelease :execrows
UPDATE build_sandboxes SET token = 'released' WHERE sandbox_id = @sandbox_id AND token = @token;

-- name: BuildSandboxListLeft :many
-- It also forgets those that are gone, and those that were never recorded.
WITH forgotten AS (
    DELETE FROM build_sandboxes x WHERE coalesce((SELECT s.state = 'deleted' FROM sandboxes s WHERE s.id = x.sandbox_id), x.create_time < now() - interval '1 hour')
)
SELECT s.id, s.tenant_id FROM build_sandboxes x JOIN sandboxes s ON s.id = x.sandbox_id AND s.state NOT IN ('deleting', 'deleted')
WHERE NOT EXISTS (SELECT FROM builds b WHERE b.id = x.build_id AND b.token = x.token);
