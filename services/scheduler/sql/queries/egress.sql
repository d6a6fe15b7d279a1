-- name: SecretListNamed :many
-- The sealed value is left out.
SELECT name, hosts, (header <> '')::boolean AS sets_header, replace_in FROM secrets
WHERE tenant_id = @tenant_id AND name = ANY (sqlc.arg(names)::text[])
ORDER BY name;

-- name: SandboxListChangedPolicies :many
SELECT id, state FROM sandboxes WHERE tenant_id = @tenant_id AND placed(state) AND policy_version > enforced_version;

-- name: SandboxNoteEnforced :exec
UPDATE sandboxes SET enforced_version = @version WHERE id = @id AND enforced_version < @version;

-- name: SandboxOutdoPolicy :exec
-- The change that the record has lost may have been of the deadline, so that goes.
UPDATE sandboxes SET policy_version = next_version(@seen::bigint), expire_time = NULL WHERE id = @id AND policy_version < @seen::bigint;

-- name: AuthorityCertificates :many
SELECT certificate FROM authorities WHERE retire_time IS NULL OR retire_time > now() ORDER BY id;

-- name: EgressLogAppend :exec
-- A gateway can write only of its own worker's sandboxes, and of the time that they spent
-- there. Entries may still be in flight when a sandbox moves; the minute allows for clocks.
INSERT INTO egress_log (sandbox_id, sequence, entry)
SELECT e.sandbox_id, e.sequence, e.entry
FROM (SELECT unnest(sqlc.arg(sandbox_ids)::text[]) AS sandbox_id, unnest(sqlc.arg(sequences)::bigint[]) AS sequence, unnest(sqlc.arg(entries)::bytea[]) AS entry) e
JOIN sandboxes s ON s.id = e.sandbox_id
WHERE s.worker = @worker OR EXISTS (
    SELECT FROM events v
    WHERE v.sandbox_id = s.id AND v.worker = @worker AND e.sequence < (extract(epoch FROM v.time) + 60) * 1000000000)
ON CONFLICT DO NOTHING;

-- name: EgressLogList :many
SELECT sequence, entry FROM egress_log WHERE sandbox_id = @sandbox_id AND sequence > @after ORDER BY sequence LIMIT @page_size;

-- name: EgressLogTrim :exec
DELETE FROM egress_log l WHERE l.sandbox_id = @sandbox_id AND l.sequence <= (
    SELECT k.sequence FROM egress_log k WHERE k.sandbox_id = @sandbox_id ORDER BY k.sequence DESC OFFSET @kept LIMIT 1
);

-- name: EgressLogPrune :execrows
DELETE FROM egress_log WHERE ctid = ANY (ARRAY(SELECT l.ctid FROM egress_log l WHERE l.sequence < @before LIMIT 10000));
