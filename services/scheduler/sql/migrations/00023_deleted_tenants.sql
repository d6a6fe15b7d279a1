-- +goose Up
-- The row stays, so that no later tenant of that id inherits its audit log.
ALTER TABLE tenants
    ADD COLUMN delete_time timestamptz,
    -- When its data and keys were last destroyed.
    ADD COLUMN erase_time timestamptz;

-- +goose StatementBegin
CREATE OR REPLACE FUNCTION check_tenant() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM tenants WHERE id = NEW.tenant_id AND delete_time IS NOT NULL) THEN
        RAISE 'tenant % has been deleted', NEW.tenant_id
            USING ERRCODE = 'check_violation', CONSTRAINT = 'tenant_deleted';
    END IF;
    RETURN NEW;
END
$$;
-- +goose StatementEnd

-- By its name it fires after admit_new_sandbox, which waits for a deletion that is under way.
CREATE TRIGGER check_tenant BEFORE INSERT ON sandboxes FOR EACH ROW EXECUTE FUNCTION check_tenant();
