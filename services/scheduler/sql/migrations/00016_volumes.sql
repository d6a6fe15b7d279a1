-- +goose Up
-- Restoring a backup from before this migration leaves what it made. So none of that may
-- depend on an older table, as a foreign key or a view would, and all of it is made anew.
DROP TABLE IF EXISTS attachments, volumes;

CREATE TABLE volumes (
    id           text PRIMARY KEY,
    seq          bigint NOT NULL GENERATED ALWAYS AS IDENTITY,
    tenant_id    text NOT NULL,
    name         text NOT NULL,
    size_mib     integer NOT NULL,
    create_time  timestamptz NOT NULL DEFAULT now(),
    -- Its last commit. The digest is empty until there is one.
    digest       text NOT NULL DEFAULT '',
    stored_bytes bigint NOT NULL DEFAULT 0,
    added_bytes  bigint NOT NULL DEFAULT 0,
    commit_time  timestamptz,
    CONSTRAINT volume_names UNIQUE (tenant_id, name)
);
CREATE INDEX volumes_by_tenant ON volumes (tenant_id, seq);

-- Which sandboxes have a volume. The copies in forks and snapshots are not among them.
CREATE TABLE attachments (
    volume_id  text NOT NULL REFERENCES volumes,
    sandbox_id text NOT NULL,
    writes     boolean NOT NULL,
    PRIMARY KEY (volume_id, sandbox_id)
);
CREATE UNIQUE INDEX one_writer ON attachments (volume_id) WHERE writes;
CREATE INDEX attachments_by_sandbox ON attachments (sandbox_id);

-- "mounts" is a JSON list; see the scheduler's package volumes. It is null where there are none.
ALTER TABLE sandboxes
    ADD COLUMN mounts jsonb,
    -- Set if it only serves one call to a volume's files.
    ADD COLUMN helper boolean NOT NULL DEFAULT false;
ALTER TABLE images
    ADD COLUMN mounts jsonb,
    -- Set for a commit, which has no memory and no disk.
    ADD COLUMN volumes_only boolean NOT NULL DEFAULT false;
CREATE INDEX sandboxes_with_mounts ON sandboxes (tenant_id) WHERE mounts IS NOT NULL AND state <> 'deleted';
CREATE INDEX images_with_mounts ON images (tenant_id) WHERE mounts IS NOT NULL;

-- +goose StatementBegin
CREATE OR REPLACE FUNCTION detach_volumes() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM attachments WHERE sandbox_id = NEW.id;
    RETURN NULL;
END
$$;
-- +goose StatementEnd

CREATE TRIGGER detach_volumes AFTER UPDATE OF state ON sandboxes FOR EACH ROW
    WHEN (NEW.state = 'deleted' AND NEW.mounts IS NOT NULL) EXECUTE FUNCTION detach_volumes();

-- The versions of volumes that must stay in the store: last commits, and what sandboxes and captures build on.
CREATE OR REPLACE FUNCTION live_versions() RETURNS TABLE (tenant_id text, digest text, stored_bytes bigint)
LANGUAGE sql STABLE AS $$
SELECT v.tenant_id, v.digest, v.stored_bytes FROM volumes v WHERE v.digest <> ''
UNION
SELECT holder.tenant_id, (m ->> 'digest')::text, (m ->> 'stored_bytes')::bigint
FROM (
    SELECT s.tenant_id, s.mounts FROM sandboxes s WHERE s.mounts IS NOT NULL AND s.state <> 'deleted'
    UNION ALL
    SELECT i.tenant_id, i.mounts FROM images i WHERE i.mounts IS NOT NULL AND EXISTS (SELECT FROM live_images l WHERE l.id = i.id)
) holder, jsonb_array_elements(holder.mounts) m
WHERE m ->> 'digest' <> ''
$$;

CREATE OR REPLACE FUNCTION stored_bytes(tenant text) RETURNS bigint LANGUAGE sql AS $$
    SELECT ((SELECT coalesce(sum(size_bytes), 0) FROM live_images WHERE tenant_id = tenant)
        + (SELECT coalesce(sum(size_bytes), 0) FROM blobs JOIN version_disks USING (tenant_id, sha256) WHERE tenant_id = tenant)
        + (SELECT coalesce(sum(v.stored_bytes), 0) FROM live_versions() v WHERE v.tenant_id = tenant))::bigint
$$;

-- As before, but that a tenant past its stored bytes can still copy a volume's files out.
-- +goose StatementBegin
CREATE OR REPLACE FUNCTION admit_sandbox() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    t    tenants;
    used record;
BEGIN
    SELECT * INTO t FROM tenants WHERE id = NEW.tenant_id;
    IF TG_OP = 'INSERT' THEN
        -- The lock waits for a change of the cap, which could not have seen this row.
        PERFORM pg_advisory_xact_lock_shared(7700005, hashtext(t.id));
        SELECT egress_cap INTO NEW.egress_cap FROM tenants WHERE id = NEW.tenant_id;
        IF t.max_stored_bytes IS NOT NULL AND NOT (NEW.helper AND NEW.mounts @> '[{"read_only": true}]') THEN
            PERFORM check_quota('stored bytes', stored_bytes(t.id), t.max_stored_bytes);
        END IF;
    END IF;
    IF coalesce(t.max_sandboxes, t.max_cpus, t.max_memory_mib) IS NOT NULL THEN
        PERFORM pg_advisory_xact_lock(7700003, hashtext(t.id));
        SELECT count(*) AS sandboxes, coalesce(sum(cpus) FILTER (WHERE placed(state)), 0) AS cpus,
            coalesce(sum(memory_mib) FILTER (WHERE placed(state)), 0) AS memory_mib
        INTO used FROM sandboxes WHERE tenant_id = t.id AND state <> 'deleted';
        IF TG_OP = 'INSERT' THEN
            PERFORM check_quota('sandboxes', used.sandboxes + 1, t.max_sandboxes);
        END IF;
        PERFORM check_quota('vCPUs', used.cpus + NEW.cpus, t.max_cpus),
            check_quota('MiB of memory', used.memory_mib + NEW.memory_mib, t.max_memory_mib);
    END IF;
    RETURN NEW;
END
$$;
-- +goose StatementEnd
