-- name: ProfileSet :one
INSERT INTO egress_profiles (tenant_id, name, allow_rules, deny_rules) VALUES (@tenant_id, @name, @allow_rules, @deny_rules)
ON CONFLICT (tenant_id, name) DO UPDATE SET allow_rules = excluded.allow_rules, deny_rules = excluded.deny_rules, update_time = now()
RETURNING *;

-- name: ProfileCount :one
SELECT count(*) FROM egress_profiles WHERE tenant_id = @tenant_id;

-- name: ProfileList :many
SELECT * FROM egress_profiles WHERE tenant_id = @tenant_id AND name > @after ORDER BY name LIMIT @page_size;

-- name: ProfileListNamed :many
SELECT * FROM egress_profiles WHERE tenant_id = @tenant_id AND name = ANY (sqlc.arg(names)::text[]);

-- name: ProfileDelete :execrows
DELETE FROM egress_profiles WHERE tenant_id = @tenant_id AND name = @name;

-- name: ProfileListUsers :many
SELECT id FROM sandboxes
WHERE tenant_id = @tenant_id AND state <> 'deleted' AND sqlc.arg(rule)::text = ANY (allow_rules || deny_rules) LIMIT 1;

-- name: ProfileSpread :exec
-- It locks sandboxes by id, as a change of a secret does.
UPDATE sandboxes s SET policy_version = next_version(s.policy_version)
WHERE s.id = ANY (ARRAY(
    SELECT o.id FROM sandboxes o
    WHERE o.tenant_id = @tenant_id AND o.state <> 'deleted' AND sqlc.arg(rule)::text = ANY (o.allow_rules || o.deny_rules)
    ORDER BY o.id FOR NO KEY UPDATE));
