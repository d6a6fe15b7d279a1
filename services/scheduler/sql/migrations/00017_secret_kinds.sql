-- +goose Up
ALTER TABLE secrets
    -- 'value', 'oauth2' or 'aws'. It says what "sealed" holds; see the broker's package secret.
    ADD COLUMN kind text NOT NULL DEFAULT 'value',
    ADD COLUMN query text NOT NULL DEFAULT '',
    ADD COLUMN unchecked_ranges boolean NOT NULL DEFAULT false,
    ADD COLUMN token_url text NOT NULL DEFAULT '',
    -- When its URL, client or refresh token was last replaced. Tokens of an earlier grant are void.
    ADD COLUMN grant_time timestamptz NOT NULL DEFAULT 'epoch',
    -- The sealed access token, and the refresh token that came with it. It is null until there is one.
    ADD COLUMN token bytea,
    -- When the provider was last asked, why that failed, and when it is to be asked again.
    ADD COLUMN token_ask_time timestamptz NOT NULL DEFAULT 'epoch',
    ADD COLUMN token_problem text NOT NULL DEFAULT '',
    ADD COLUMN token_due_time timestamptz NOT NULL DEFAULT 'epoch',
    -- Until then one broker is asking the provider, and no other may.
    ADD COLUMN token_lease_time timestamptz NOT NULL DEFAULT 'epoch';

CREATE TRIGGER spread_changed_kind BEFORE UPDATE OF kind, query ON secrets FOR EACH ROW
    WHEN ((NEW.kind = 'aws', NEW.query = '') IS DISTINCT FROM (OLD.kind = 'aws', OLD.query = ''))
    EXECUTE FUNCTION spread_secret();
