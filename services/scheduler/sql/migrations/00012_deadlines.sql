-- +goose Up
-- What a caller asked of a suspend or a resume is settled by triggers, so it
-- holds however the change ends, and whichever release ends it.
ALTER TABLE sandboxes
    -- The deadline, while a change that is to clear or move it is under way. Here it cannot pass.
    ADD COLUMN held_expire_time timestamptz,
    -- Above zero while a resume is under way that leaves the deadline at least this far away.
    ADD COLUMN min_ttl_millis bigint NOT NULL DEFAULT 0,
    -- Whether only the disk is wanted of the present suspend, and of one at the deadline.
    ADD COLUMN disk_only boolean NOT NULL DEFAULT false,
    ADD COLUMN expire_disk_only boolean NOT NULL DEFAULT false;

-- A change that is given up or cut short gets a new step, and one that is finished does not.
-- +goose StatementBegin
CREATE OR REPLACE FUNCTION settle_deadline() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.step <> OLD.step THEN
        -- The caller gets a minute to try again, even if the deadline has passed meanwhile.
        IF NEW.expire_time IS NULL AND OLD.held_expire_time IS NOT NULL THEN
            NEW.expire_time := greatest(OLD.held_expire_time, clock_timestamp() + interval '1 minute');
        END IF;
    ELSIF OLD.min_ttl_millis > 0 THEN
        NEW.expire_time := greatest(
            NEW.expire_time, OLD.held_expire_time, clock_timestamp() + OLD.min_ttl_millis * interval '1 millisecond');
    END IF;
    NEW.held_expire_time := NULL;
    NEW.min_ttl_millis := 0;
    RETURN NEW;
END
$$;
-- +goose StatementEnd

CREATE TRIGGER settle_deadline BEFORE UPDATE OF state ON sandboxes FOR EACH ROW
    WHEN (NEW.state <> OLD.state AND (OLD.held_expire_time IS NOT NULL OR OLD.min_ttl_millis > 0))
    EXECUTE FUNCTION settle_deadline();

-- The mark goes when its suspend fails, or the sandbox has a VM again. It outlasts a start that fails.
-- +goose StatementBegin
CREATE OR REPLACE FUNCTION settle_disk_only() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF OLD.state = 'suspending' THEN
        NEW.disk_only := NEW.step = OLD.step;
    ELSE
        NEW.disk_only := NEW.state IN ('suspended', 'resuming', 'rolling_back');
    END IF;
    RETURN NEW;
END
$$;
-- +goose StatementEnd

CREATE TRIGGER settle_disk_only BEFORE UPDATE OF state ON sandboxes FOR EACH ROW
    WHEN (NEW.state <> OLD.state AND OLD.disk_only) EXECUTE FUNCTION settle_disk_only();
