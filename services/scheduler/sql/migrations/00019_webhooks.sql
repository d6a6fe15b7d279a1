-- +goose Up
-- Restoring a backup from before this migration leaves what it made. So none of that may
-- depend on an older table, and all of it is made anew.
DROP TABLE IF EXISTS webhooks, deliveries;

CREATE TABLE webhooks (
    id          text PRIMARY KEY,
    seq         bigint NOT NULL GENERATED ALWAYS AS IDENTITY,
    tenant_id   text NOT NULL,
    url         text NOT NULL,
    events      text[] NOT NULL,
    -- Its signing secret, which is the broker's alone to open.
    sealed      bytea NOT NULL,
    create_time timestamptz NOT NULL DEFAULT now(),
    -- Until then one broker is sending to it, or it is being left alone after failures.
    busy_time   timestamptz NOT NULL DEFAULT 'epoch',
    dropped     bigint NOT NULL DEFAULT 0,
    problem     text NOT NULL DEFAULT ''
);
CREATE INDEX webhooks_by_tenant ON webhooks (tenant_id, seq);

-- The events that a webhook has yet to be sent. There is no foreign key, so that
-- no change of a sandbox ever waits for a webhook's row.
CREATE TABLE deliveries (
    seq         bigint PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    webhook_id  text NOT NULL,
    event_id    text NOT NULL,
    payload     text NOT NULL,
    attempts    integer NOT NULL DEFAULT 0,
    create_time timestamptz NOT NULL DEFAULT now(),
    due_time    timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX deliveries_due ON deliveries (webhook_id, due_time);

-- An event is queued in the transaction that causes it, so none is lost and none is made up.
CREATE OR REPLACE FUNCTION queue_event(tenant text, type text, data jsonb) RETURNS void LANGUAGE sql AS $$
    WITH event AS MATERIALIZED (
        SELECT 'evt-' || replace(gen_random_uuid()::text, '-', '') AS id, jsonb_build_object('type', type, 'data', data,
            'timestamp', to_char(clock_timestamp() AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'))::text AS payload
    )
    INSERT INTO deliveries (webhook_id, event_id, payload)
    SELECT w.id, event.id, event.payload FROM webhooks w, event
    WHERE w.tenant_id = tenant AND (w.events = '{}' OR w.events && ARRAY[type, split_part(type, '.', 1) || '.*'])
$$;

-- It names each row of "events" as the scheduler's readEvent does.
-- +goose StatementBegin
CREATE OR REPLACE FUNCTION queue_sandbox_event() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM webhooks WHERE tenant_id = NEW.tenant_id) THEN
        RETURN NULL;
    END IF;
    PERFORM queue_event(NEW.tenant_id, 'sandbox.' || CASE
            WHEN e.state IN ('deleted', 'lost') THEN e.state::text
            WHEN e.state = 'suspended' AND e.recovered_from IS NOT NULL THEN 'recovered'
            WHEN e.state = 'failed' AND e.was <> 'rolling_back' THEN 'failed'
            WHEN finished_as.kind IS NULL THEN 'found'
            WHEN NOT e.finished THEN 'change_failed'
            ELSE finished_as.kind
        END,
        jsonb_build_object('sandbox_id', NEW.id, 'name', NEW.name, 'labels', NEW.labels, 'number', e.number,
            'state', upper(e.state::text), 'failure', CASE WHEN e.state = 'failed' THEN e.failure ELSE '' END))
    FROM events e LEFT JOIN (VALUES
        ('creating', 'created'), ('pausing', 'paused'), ('suspending', 'suspended'),
        ('resuming', 'resumed'), ('rolling_back', 'rolled_back'), ('restarting', 'restarted')
    ) finished_as (was, kind) ON finished_as.was = e.was::text
    WHERE e.sandbox_id = NEW.id AND e.slot = NEW.events % 256;
    RETURN NULL;
END
$$;
-- +goose StatementEnd

CREATE TRIGGER queue_sandbox_event AFTER UPDATE OF state ON sandboxes FOR EACH ROW
    WHEN (NEW.events > OLD.events AND NOT NEW.helper) EXECUTE FUNCTION queue_sandbox_event();

-- +goose StatementBegin
CREATE OR REPLACE FUNCTION queue_build_event() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM queue_event(NEW.tenant_id, 'build.' || CASE NEW.state WHEN 'running' THEN 'started' ELSE NEW.state::text END,
        jsonb_build_object('build_id', NEW.id, 'name', NEW.name, 'tags', NEW.tags, 'digest', NEW.digest));
    RETURN NULL;
END
$$;
-- +goose StatementEnd

CREATE TRIGGER queue_build_event AFTER UPDATE OF state ON builds FOR EACH ROW
    WHEN (NEW.state <> OLD.state AND NEW.state <> 'queued') EXECUTE FUNCTION queue_build_event();

-- +goose StatementBegin
CREATE OR REPLACE FUNCTION queue_approval_event() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM queue_event(NEW.tenant_id, 'approval.' || CASE NEW.state WHEN 'pending' THEN 'requested' ELSE NEW.state END,
        jsonb_build_object('approval_id', NEW.id, 'sandbox_id', NEW.sandbox_id, 'protocol', NEW.protocol,
            'host', NEW.host, 'port', NEW.port, 'method', NEW.method, 'path', NEW.path, 'rule', NEW.rule));
    RETURN NULL;
END
$$;
-- +goose StatementEnd

CREATE TRIGGER queue_new_approval AFTER INSERT ON approvals FOR EACH ROW EXECUTE FUNCTION queue_approval_event();
CREATE TRIGGER queue_decided_approval AFTER UPDATE OF state ON approvals FOR EACH ROW
    WHEN (NEW.state <> OLD.state) EXECUTE FUNCTION queue_approval_event();
