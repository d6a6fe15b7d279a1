-- name: WorkerRegister :one
-- It waits for a transaction that is giving up one of the worker's sandboxes. Another
-- machine gets no row until the leases of the last one have ended.
INSERT INTO workers (name, machine, address, cpus, memory_mib, sandboxes, due_time)
VALUES (@name, @machine, @address, @cpus, @memory_mib, @sandboxes, now() + make_interval(secs => sqlc.arg(patience_seconds)::float8))
ON CONFLICT (name) DO UPDATE SET
    machine = excluded.machine, address = excluded.address, cpus = excluded.cpus, memory_mib = excluded.memory_mib, sandboxes = excluded.sandboxes,
    report_time = now(), lost = workers.removed,
    due_time = CASE WHEN workers.removed THEN workers.due_time ELSE greatest(workers.due_time, excluded.due_time) END
WHERE workers.machine = excluded.machine OR workers.due_time < now()
RETURNING *;

-- name: WorkerGet :one
SELECT * FROM workers WHERE name = @name;

-- name: WorkerIsRemoved :one
SELECT EXISTS (SELECT FROM workers WHERE name = @name AND removed);

-- name: WorkerListRemoved :many
SELECT name FROM workers WHERE removed ORDER BY due_time DESC LIMIT 1000;

-- name: WorkerIsOverdue :one
SELECT (due_time < now())::boolean FROM workers WHERE name = @name;

-- name: WorkerLock :one
SELECT * FROM workers WHERE name = @name FOR NO KEY UPDATE;

-- name: WorkerList :many
SELECT * FROM workers WHERE NOT removed AND name > @after ORDER BY name LIMIT @page_size;

-- name: WorkerListLoads :many
SELECT name, used_cpus, used_memory_mib, used_sandboxes, (draining OR lost OR removed)::boolean AS closed, lost, removed, (due_time < now())::boolean AS overdue
FROM workers WHERE NOT removed OR used_sandboxes > 0 OR due_time > now() OR name = ANY (sqlc.arg(heard)::text[]);

-- name: WorkerSetDraining :execrows
UPDATE workers SET draining = @draining WHERE name = @name AND NOT removed;

-- name: WorkerLose :execrows
UPDATE workers SET lost = true WHERE name = @name AND due_time < now() AND NOT lost;

-- name: WorkerRemove :exec
UPDATE workers SET lost = true, removed = true WHERE name = @name;

-- name: PoolList :many
SELECT * FROM pools ORDER BY template, cpus, memory_mib, disk_mib;

-- name: PoolSet :exec
INSERT INTO pools (template, cpus, memory_mib, disk_mib, size, max_size, tenant_id)
VALUES (@template, @cpus, @memory_mib, @disk_mib, @size, @max_size, @tenant_id)
ON CONFLICT (template, cpus, memory_mib, disk_mib) DO UPDATE SET size = excluded.size, max_size = excluded.max_size, tenant_id = excluded.tenant_id;

-- name: PoolPrune :exec
DELETE FROM pools WHERE max_size = 0;

-- name: WorkerWiden :exec
-- Until its next report.
UPDATE workers SET cpus = cpus + @cpus, memory_mib = memory_mib + @memory_mib, sandboxes = sandboxes + 1 WHERE name = @name;
