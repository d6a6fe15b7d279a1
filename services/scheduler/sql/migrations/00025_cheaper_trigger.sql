-- +goose Up
-- The condition is placed() written out. Postgres would parse that function's text for every change of state.
DROP TRIGGER admit_sandbox ON sandboxes;
CREATE TRIGGER admit_sandbox BEFORE UPDATE OF state ON sandboxes FOR EACH ROW
    WHEN (OLD.state IN ('suspended', 'failed', 'deleted') AND NEW.state NOT IN ('suspended', 'failed', 'deleted') AND NOT OLD.wants_resume)
    EXECUTE FUNCTION admit_sandbox();
