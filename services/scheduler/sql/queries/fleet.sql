-- name: WorkerRegister :exec
INSERT INTO workers (name, address, cpus, memory_mib, sandboxes)
VALUES (@name, @address, @cpus, @memory_mib, @sandboxes)
ON CONFLICT (name) DO UPDATE SET
    address = excluded.address, cpus = excluded.cpus, memory_mib = excluded.memory_mib, sandboxes = excluded.sandboxes;

-- name: WorkerGet :one
SELECT * FROM workers WHERE name = @name;

-- name: PoolList :many
SELECT * FROM pools ORDER BY template, cpus, memory_mib, disk_mib;

-- name: PoolSet :exec
INSERT INTO pools (template, cpus, memory_mib, disk_mib, size, tenant_id)
VALUES (@template, @cpus, @memory_mib, @disk_mib, @size, @tenant_id)
ON CONFLICT (template, cpus, memory_mib, disk_mib) DO UPDATE SET size = excluded.size, tenant_id = excluded.tenant_id;

-- name: PoolPrune :exec
DELETE FROM pools WHERE size = 0;
