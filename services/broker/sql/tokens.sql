-- name: SecretGet :one
SELECT * FROM secrets WHERE tenant_id = @tenant_id AND name = @name;

-- name: SecretLock :many
-- As strong a lock as the trigger spread_secret takes.
SELECT * FROM secrets WHERE tenant_id = @tenant_id AND name = @name AND kind = 'oauth2' FOR UPDATE;

-- name: TokenForget :exec
UPDATE secrets SET token = NULL, token_problem = '', token_ask_time = 'epoch', token_lease_time = 'epoch', grant_time = clock_timestamp()
WHERE tenant_id = @tenant_id AND name = @name;

-- name: TokenLease :execrows
-- Only one that has seen the latest answer may ask the provider, since it has the latest refresh token.
UPDATE secrets SET token_lease_time = now() + make_interval(secs => sqlc.arg(lease_seconds)::float8)
WHERE tenant_id = @tenant_id AND name = @name AND grant_time = @grant_time
    AND token_ask_time = @token_ask_time AND token_lease_time < now();

-- name: TokenSave :exec
-- One that brings no new token gives way to any that has been saved since its lease began.
UPDATE secrets SET token = @token, token_problem = @token_problem,
    token_ask_time = @token_ask_time, token_due_time = @token_due_time, token_lease_time = 'epoch'
WHERE tenant_id = @tenant_id AND name = @name AND grant_time = @grant_time
    AND (sqlc.arg(is_new)::boolean OR token_ask_time = sqlc.arg(leased_ask_time)::timestamptz);

-- name: TokenHasten :exec
UPDATE secrets SET token_due_time = @due_time
WHERE tenant_id = @tenant_id AND name = @name AND token_ask_time = @token_ask_time AND token_due_time > @due_time;
