-- name: SandboxInsert :one
-- A new column goes into SandboxInsertAlike too.
WITH remembered AS (
    INSERT INTO idempotency_keys (tenant_id, key, fingerprint, sandbox_id)
    SELECT @tenant_id, @idempotency_key::text, @fingerprint::bytea, @id
    WHERE @idempotency_key::text <> ''
)
INSERT INTO sandboxes (id, tenant_id, template, cpus, memory_mib, disk_mib, env, labels, worker, vmm, emulated, wake_on_use, expire_time,
    allow_rules, deny_rules, secrets, load_id, from_disk, checkpoint_millis, checkpoints_kept, idle_pause_millis, idle_suspend_millis,
    expire_suspends, from_snapshot, parent_id, template_digest, public_ports, expire_disk_only, kept_ids, name, auto_restart, mounts, helper, ask,
    ancestors)
VALUES (@id, @tenant_id, @template, @cpus, @memory_mib, @disk_mib, @env, @labels, @worker, @vmm, @emulated, @wake_on_use, @expire_time,
    @allow_rules, @deny_rules, @secrets, @load_id, @from_disk, @checkpoint_millis, @checkpoints_kept, @idle_pause_millis, @idle_suspend_millis,
    @expire_suspends, @from_snapshot, @parent_id, @template_digest, coalesce(sqlc.arg(public_ports)::text[], '{}'),
    @expire_disk_only, coalesce(sqlc.arg(kept_ids)::bigint[], '{}'), @name, @auto_restart, @mounts, @helper, @ask,
    coalesce(sqlc.arg(ancestors)::text[], '{}'))
RETURNING *;

-- name: SandboxInsertAlike :many
-- SandboxInsert for sandboxes with no volumes and the same settings. Go's zero time stands for no deadline.
WITH asked AS (
    SELECT unnest(sqlc.arg(ids)::text[]) AS id, unnest(sqlc.arg(names)::text[]) AS name, unnest(sqlc.arg(workers)::text[]) AS worker,
        unnest(sqlc.arg(envs)::bytea[]) AS env, unnest(sqlc.arg(labels)::jsonb[]) AS labels,
        unnest(sqlc.arg(expire_times)::timestamptz[]) AS expire_time,
        unnest(sqlc.arg(idempotency_keys)::text[]) AS key, unnest(sqlc.arg(fingerprints)::bytea[]) AS fingerprint
), remembered AS (
    INSERT INTO idempotency_keys (tenant_id, key, fingerprint, sandbox_id)
    SELECT @tenant_id, a.key, a.fingerprint, a.id FROM asked a WHERE a.key <> ''
)
INSERT INTO sandboxes (id, name, worker, env, labels, expire_time,
    tenant_id, template, cpus, memory_mib, disk_mib, vmm, emulated, wake_on_use, allow_rules, deny_rules, secrets, load_id, from_disk,
    checkpoint_millis, checkpoints_kept, idle_pause_millis, idle_suspend_millis, expire_suspends, from_snapshot, parent_id, template_digest,
    public_ports, expire_disk_only, kept_ids, auto_restart, helper, ask, ancestors)
SELECT a.id, a.name, a.worker, a.env, a.labels, nullif(a.expire_time, '0001-01-01 00:00:00+00'),
    @tenant_id, @template, @cpus, @memory_mib, @disk_mib, @vmm, @emulated, @wake_on_use, @allow_rules, @deny_rules, @secrets, @load_id, @from_disk,
    @checkpoint_millis, @checkpoints_kept, @idle_pause_millis, @idle_suspend_millis, @expire_suspends, @from_snapshot, @parent_id, @template_digest,
    coalesce(sqlc.arg(public_ports)::text[], '{}'), @expire_disk_only, coalesce(sqlc.arg(kept_ids)::bigint[], '{}'), @auto_restart, @helper, @ask,
    coalesce(sqlc.arg(ancestors)::text[], '{}')
FROM asked a
RETURNING *;

-- name: SandboxInsertAdopted :exec
INSERT INTO sandboxes (id, tenant_id, state, prior_state, template, cpus, memory_mib, disk_mib, env, labels, worker, generation, vmm, emulated,
    wake_on_use, step, policy_version, kept_ids, mounts)
VALUES (@id, @tenant_id, 'paused', 'running', @template, @cpus, @memory_mib, @disk_mib, '{}', '{}', @worker, @generation, @vmm, @emulated,
    true, next_version(0), next_version(0), '{0}', @mounts);

-- name: SandboxGet :one
SELECT * FROM sandboxes WHERE id = @id AND tenant_id = @tenant_id;

-- name: SandboxGetByName :one
-- One that exists comes before those that were deleted.
SELECT * FROM sandboxes WHERE tenant_id = @tenant_id AND name = @name AND name <> ''
ORDER BY delete_time DESC NULLS FIRST LIMIT 1;

-- name: SandboxLock :one
SELECT * FROM sandboxes WHERE id = @id AND tenant_id = @tenant_id FOR NO KEY UPDATE;

-- name: SandboxLocate :one
SELECT s.state, s.failure_reason, s.disk_generation, s.disk_stored, s.restart_due_time, s.worker, s.generation, w.address
FROM sandboxes s JOIN workers w ON w.name = s.worker
WHERE s.id = @id AND s.tenant_id = @tenant_id;

-- name: SandboxList :many
-- It has the table's columns, with the two large ones left empty.
WITH matching AS NOT MATERIALIZED (
    SELECT m.id, m.seq FROM sandboxes m
    WHERE m.tenant_id = @tenant_id AND m.state <> 'deleted' AND NOT m.helper AND starts_with(m.id, sqlc.arg(id_prefix)::text)
        AND m.labels @> ALL (sqlc.arg(labels)::text[]::jsonb[])
        AND (starts_with(m.id, lower(sqlc.arg(search)::text)) OR strpos(m.name, lower(sqlc.arg(search)::text)) > 0
            OR EXISTS (SELECT FROM jsonb_each_text(m.labels) AS l(key, value)
                WHERE strpos(lower(l.key || '=' || l.value), lower(sqlc.arg(search)::text)) > 0))
        AND (cardinality(sqlc.arg(states)::text[]) = 0 OR m.state::text = ANY (sqlc.arg(states)::text[]))
)
SELECT id, seq, tenant_id, state, template, template_digest, cpus, memory_mib, disk_mib, ''::bytea AS env, labels,
    worker, generation, vmm, emulated, pool_hit, wake_on_use, create_time, expire_time, delete_time,
    failure_reason, ''::text AS failure_console, allow_rules, deny_rules, secrets, policy_version,
    step, prior_state, failed_steps, problem, problem_step, problem_time, if_idle_millis, epoch, image_id, load_id, capture_id, from_disk,
    recovered_from, checkpoint_time, checkpoint_step, checkpoint_millis, checkpoints_kept, idle_pause_millis, idle_suspend_millis,
    expire_suspends, from_snapshot, parent_id, wants_resume, enforced_version, past_generations, events, egress_cap, public_ports,
    held_expire_time, min_ttl_millis, disk_only, expire_disk_only, loaded_id, kept_ids,
    name, disk_worker, disk_generation, disk_stored, auto_restart, restarts, restarted_time, restart_due_time,
    wanted_cpus, wanted_memory_mib, wanted_disk_mib, mounts, helper, ask, ancestors
FROM sandboxes
WHERE id = ANY (ARRAY(SELECT a.id FROM matching a WHERE NOT sqlc.arg(newest_first)::boolean AND a.seq > sqlc.arg(after)::bigint ORDER BY a.seq LIMIT sqlc.arg(page_size)::integer)
    || ARRAY(SELECT d.id FROM matching d WHERE sqlc.arg(newest_first)::boolean AND d.seq < sqlc.arg(after)::bigint ORDER BY d.seq DESC LIMIT sqlc.arg(page_size)::integer))
ORDER BY CASE WHEN sqlc.arg(newest_first)::boolean THEN -seq ELSE seq END;

-- name: SandboxGetPublic :one
SELECT s.tenant_id, s.public_ports, t.max_requests_per_second FROM sandboxes s JOIN tenants t ON t.id = s.tenant_id WHERE s.id = @id;

-- name: SandboxListForWorker :many
SELECT id, tenant_id, state, worker, generation, step, policy_version, capture_id, problem_time,
    idle_pause_millis, idle_suspend_millis, checkpoint_millis, checkpoint_time, checkpoint_step,
    extract(epoch FROM now() - create_time)::bigint AS age_seconds
FROM sandboxes
WHERE worker = @worker AND placed(state);

-- name: SandboxListNamed :many
SELECT id, state, worker, generation, past_generations, disk_worker, disk_generation FROM sandboxes WHERE id = ANY (sqlc.arg(ids)::text[]);

-- name: SandboxListExpired :many
-- One that is to be suspended waits while it is busy, or has just failed to be.
SELECT id, tenant_id FROM sandboxes
WHERE expire_time <= sqlc.arg(now)::timestamptz AND state <> 'deleted' AND state NOT IN ('creating', 'deleting')
    AND expire_time > sqlc.arg(after)::timestamptz
    AND (NOT expire_suspends OR state = 'suspended'
        OR state IN ('running', 'paused') AND capture_id IS NULL AND (problem_time IS NULL OR problem_time < sqlc.arg(failed_before)::timestamptz))
ORDER BY mounts IS NOT NULL AND state IN ('lost', 'failed') -- These may wait for their workers.
LIMIT 1000;

-- name: SandboxListLongCaptures :many
SELECT s.* FROM sandboxes s JOIN images i ON i.id = s.capture_id WHERE i.create_time < now() - interval '5 minutes';

-- name: SandboxListToResume :many
SELECT * FROM sandboxes
WHERE wants_resume AND state = 'suspended' AND (problem_time IS NULL OR problem_time < sqlc.arg(failed_before)::timestamptz)
ORDER BY seq LIMIT 64;

-- name: SandboxListToRestart :many
SELECT * FROM sandboxes WHERE restart_due_time <= sqlc.arg(now)::timestamptz AND state = 'failed' ORDER BY restart_due_time LIMIT 64;

-- name: SandboxListDisksToStore :many
-- The step of a failed sandbox is the time at which it failed, in microseconds.
SELECT s.* FROM sandboxes s JOIN workers w ON w.name = s.disk_worker
WHERE s.disk_generation > 0 AND s.state = 'failed' AND (w.removed OR NOT w.lost)
    AND (s.capture_id IS NOT NULL OR w.removed OR (s.step < @failed_before_step OR w.draining)
        AND (s.problem_time IS NULL OR s.problem_time < sqlc.arg(tried_before)::timestamptz))
ORDER BY s.capture_id NULLS LAST, s.step LIMIT @most;

-- name: SandboxListKeptDisks :many
SELECT * FROM sandboxes WHERE disk_generation > 0 AND disk_worker = @worker;

-- name: SandboxCheckQuota :exec
-- Fails if the tenant's quota would not let the sandbox grow to this size.
SELECT check_quota('vCPUs', others.cpus + sqlc.arg(cpus)::integer, t.max_cpus),
    check_quota('MiB of memory', others.memory_mib + sqlc.arg(memory_mib)::integer, t.max_memory_mib)
FROM tenants t, (
    SELECT coalesce(sum(s.cpus), 0) AS cpus, coalesce(sum(s.memory_mib), 0) AS memory_mib
    FROM sandboxes s WHERE s.tenant_id = @tenant_id AND s.state <> 'deleted' AND placed(s.state) AND s.id <> @id
) others
WHERE t.id = @tenant_id;

-- name: RoomLock :exec
SELECT pg_advisory_xact_lock(7700004);

-- name: RoomPromised :one
-- What moves and recoveries are about to need.
SELECT count(*)::integer AS sandboxes, coalesce(sum(cpus), 0)::integer AS cpus, coalesce(sum(memory_mib), 0)::integer AS memory_mib
FROM sandboxes WHERE wants_resume AND state NOT IN ('resuming', 'restarting');

-- name: SandboxListStranded :many
-- Those on lost workers for which something is left to do.
SELECT s.* FROM workers w JOIN sandboxes s ON s.worker = w.name AND placed(s.state)
WHERE w.lost AND w.name = @worker AND (s.state <> 'lost' OR w.removed OR s.checkpoint_millis > 0 AND s.image_id IS NOT NULL);

-- name: SandboxCountByState :many
SELECT state, count(*) FROM sandboxes WHERE state <> 'deleted' GROUP BY state;

-- name: EventList :many
SELECT * FROM events WHERE sandbox_id = @sandbox_id ORDER BY number;

-- name: SandboxUpdate :one
UPDATE sandboxes SET labels = @labels, expire_time = @expire_time, expire_suspends = @expire_suspends, wake_on_use = @wake_on_use,
    allow_rules = @allow_rules, deny_rules = @deny_rules, secrets = @secrets, policy_version = @policy_version,
    idle_pause_millis = @idle_pause_millis, idle_suspend_millis = @idle_suspend_millis,
    checkpoint_millis = @checkpoint_millis, checkpoints_kept = @checkpoints_kept, public_ports = @public_ports,
    held_expire_time = @held_expire_time, min_ttl_millis = @min_ttl_millis, expire_disk_only = @expire_disk_only,
    name = @name, env = @env, auto_restart = @auto_restart, restart_due_time = @restart_due_time, ask = @ask,
    -- Only a checkpoint that was taken under a lease can be recovered from unasked.
    image_id = CASE WHEN placed(state) AND load_id IS NULL AND (checkpoint_millis > 0) <> (@checkpoint_millis::bigint > 0) THEN NULL ELSE image_id END
WHERE id = @id
RETURNING *;

-- name: SandboxSave :one
-- Writes all that the state machine changes, and returns what triggers may have settled.
UPDATE sandboxes SET state = @state, prior_state = @prior_state, step = @step, failed_steps = @failed_steps,
    problem = @problem, problem_step = @problem_step, problem_time = @problem_time, if_idle_millis = @if_idle_millis, epoch = @epoch,
    worker = @worker, generation = @generation, vmm = @vmm, emulated = @emulated, pool_hit = @pool_hit, template_digest = @template_digest,
    image_id = @image_id, load_id = @load_id, capture_id = @capture_id, from_disk = @from_disk, recovered_from = @recovered_from,
    checkpoint_time = @checkpoint_time, checkpoint_step = @checkpoint_step, expire_time = @expire_time, delete_time = @delete_time,
    failure_reason = @failure_reason, failure_console = @failure_console, wants_resume = @wants_resume, past_generations = @past_generations,
    held_expire_time = @held_expire_time, min_ttl_millis = @min_ttl_millis, disk_only = @disk_only,
    policy_version = @policy_version, loaded_id = @loaded_id, kept_ids = coalesce(sqlc.arg(kept_ids)::bigint[], '{}'),
    cpus = @cpus, memory_mib = @memory_mib, disk_mib = @disk_mib,
    disk_worker = @disk_worker, disk_generation = @disk_generation, disk_stored = @disk_stored,
    restarts = @restarts, restarted_time = @restarted_time, restart_due_time = @restart_due_time,
    wanted_cpus = @wanted_cpus, wanted_memory_mib = @wanted_memory_mib, wanted_disk_mib = @wanted_disk_mib, mounts = @mounts,
    env = CASE WHEN sqlc.narg(delete_time)::timestamptz IS NULL THEN coalesce(nullif(env, ''), '{}') ELSE '' END
WHERE id = @id
RETURNING expire_time, held_expire_time, min_ttl_millis, disk_only;

-- name: SandboxBegin :one
WITH begun AS (
    UPDATE sandboxes s SET state = @state, prior_state = s.state, step = @step
    WHERE s.id = @id AND s.tenant_id = @tenant_id AND s.state = @was AND s.step < @step
    RETURNING s.*
), remembered AS (
    INSERT INTO idempotency_keys (tenant_id, key, fingerprint, response)
    SELECT b.tenant_id, @idempotency_key::text, @fingerprint::bytea, @response::bytea FROM begun b
    WHERE @idempotency_key::text <> ''
)
SELECT * FROM begun;

-- name: SandboxFinish :one
-- The commit is not waited for. If a crash loses it, the row is still there as
-- busy, and the next report brings it here again.
UPDATE sandboxes SET state = @state, if_idle_millis = 0, pool_hit = @pool_hit, template_digest = @template_digest
WHERE id = @id AND state = @was AND step = @step AND generation = @generation AND set_config('synchronous_commit', 'off', true) = 'off'
RETURNING *;

-- name: SandboxFinishCreates :many
-- SandboxFinish for several creates. It waits for no row's lock.
WITH started AS (
    SELECT unnest(sqlc.arg(ids)::text[]) AS id, unnest(sqlc.arg(steps)::bigint[]) AS step, unnest(sqlc.arg(generations)::bigint[]) AS generation,
        unnest(sqlc.arg(pool_hits)::boolean[]) AS pool_hit, unnest(sqlc.arg(template_digests)::text[]) AS template_digest
), free AS MATERIALIZED (
    SELECT f.id, f.state FROM sandboxes f WHERE f.id = ANY (sqlc.arg(ids)::text[]) FOR NO KEY UPDATE SKIP LOCKED
)
UPDATE sandboxes s SET state = 'running', if_idle_millis = 0, pool_hit = t.pool_hit, template_digest = t.template_digest
FROM started t JOIN free f ON f.id = t.id
WHERE s.id = t.id AND f.state = 'creating' AND s.step = t.step AND s.generation = t.generation
    AND set_config('synchronous_commit', 'off', true) = 'off'
RETURNING s.*;

-- name: SandboxPrune :execrows
WITH old AS (
    SELECT s.id FROM sandboxes s WHERE s.state = 'deleted' AND s.delete_time < sqlc.arg(before)::timestamptz LIMIT 10000
), forgotten AS (
    DELETE FROM events WHERE sandbox_id = ANY (ARRAY(SELECT id FROM old))
)
DELETE FROM sandboxes WHERE id = ANY (ARRAY(SELECT id FROM old));
