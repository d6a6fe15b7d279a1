-- +goose Up
-- A tenant's share in an object under public/disks: a template's disk, an upload, or a
-- step's result. The row comes before the object, which keeps the collector away.
CREATE TABLE blobs (
    tenant_id  text NOT NULL REFERENCES tenants,
    sha256     text NOT NULL,
    size_bytes bigint NOT NULL,
    -- Set once the tenant has shown that it has these bytes.
    stored     boolean NOT NULL,
    use_time   timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, sha256)
);

CREATE TABLE build_cache (
    tenant_id text NOT NULL,
    key       text NOT NULL,
    sha256    text NOT NULL,
    PRIMARY KEY (tenant_id, key),
    FOREIGN KEY (tenant_id, sha256) REFERENCES blobs ON DELETE CASCADE
);
CREATE INDEX build_cache_by_blob ON build_cache (tenant_id, sha256);

-- What sandboxes can start from: versions, and for a while the stages of builds.
CREATE TABLE templates (
    digest     text PRIMARY KEY,
    tenant_id  text NOT NULL REFERENCES tenants,
    -- See pkg/template. The columns after it are copies.
    encoded    bytea NOT NULL,
    disks      text[] NOT NULL,
    cpus       integer NOT NULL,
    memory_mib integer NOT NULL,
    disk_mib   integer NOT NULL,
    use_time   timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX templates_by_tenant ON templates (tenant_id);

CREATE TABLE template_versions (
    tenant_id   text NOT NULL,
    name        text NOT NULL,
    digest      text NOT NULL REFERENCES templates,
    seq         bigint NOT NULL GENERATED ALWAYS AS IDENTITY,
    -- The snapshot that its sandboxes carry on from, if they do.
    image_id    bigint REFERENCES images,
    create_time timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, name, digest)
);
CREATE INDEX versions_by_digest ON template_versions (digest);
CREATE INDEX versions_by_image ON template_versions (image_id) WHERE image_id IS NOT NULL;

CREATE TABLE template_tags (
    tenant_id text NOT NULL,
    name      text NOT NULL,
    tag       text NOT NULL,
    digest    text NOT NULL,
    -- When it was asked for, so that a slow build does not undo a later one.
    ask_time  timestamptz NOT NULL,
    PRIMARY KEY (tenant_id, name, tag),
    FOREIGN KEY (tenant_id, name, digest) REFERENCES template_versions ON DELETE CASCADE
);

CREATE TYPE build_state AS ENUM ('queued', 'running', 'succeeded', 'failed', 'cancelled');

CREATE TABLE builds (
    id          text PRIMARY KEY,
    seq         bigint NOT NULL GENERATED ALWAYS AS IDENTITY,
    tenant_id   text NOT NULL REFERENCES tenants,
    state       build_state NOT NULL DEFAULT 'queued',
    name        text NOT NULL,
    tags        text[] NOT NULL,
    -- An airlock.v1.CreateBuildRequest, with its credentials apart and sealed. These,
    -- and its snapshot, go when the build ends.
    request     bytea,
    credentials bytea,
    image_id    bigint REFERENCES images,
    env         bytea,
    -- The present builder's, until due_time.
    token       text NOT NULL DEFAULT '',
    due_time    timestamptz NOT NULL DEFAULT now(),
    attempts    integer NOT NULL DEFAULT 0,
    log_bytes   bigint NOT NULL DEFAULT 0,
    digest      text NOT NULL DEFAULT '',
    -- An airlock.v1.BuildFailure.
    failure     bytea,
    create_time timestamptz NOT NULL DEFAULT now(),
    end_time    timestamptz
);
CREATE INDEX builds_by_tenant ON builds (tenant_id, seq);
CREATE INDEX builds_unfinished ON builds (seq) WHERE end_time IS NULL;
CREATE INDEX builds_by_image ON builds (image_id) WHERE image_id IS NOT NULL;

CREATE TABLE build_log (
    build_id text NOT NULL REFERENCES builds ON DELETE CASCADE,
    position bigint NOT NULL,
    -- An airlock.v1.BuildLogEntry.
    entry    bytea NOT NULL,
    PRIMARY KEY (build_id, position)
);

-- The sandboxes that a builder has asked for under one token. The row comes first.
CREATE TABLE build_sandboxes (
    sandbox_id  text PRIMARY KEY,
    tenant_id   text NOT NULL,
    build_id    text NOT NULL,
    token       text NOT NULL,
    create_time timestamptz NOT NULL DEFAULT now()
);

-- When any builder was last heard.
CREATE TABLE builders (hear_time timestamptz NOT NULL);
INSERT INTO builders VALUES (now());

ALTER TABLE images ADD COLUMN template_digest text NOT NULL DEFAULT '';
CREATE INDEX sandboxes_being_created ON sandboxes (template_digest) WHERE state = 'creating';

-- Those of "base" are in pools.
CREATE TABLE template_pools (
    tenant_id  text NOT NULL,
    name       text NOT NULL,
    -- One of these is set.
    tag        text NOT NULL,
    digest     text NOT NULL,
    cpus       integer NOT NULL,
    memory_mib integer NOT NULL,
    disk_mib   integer NOT NULL,
    size       integer NOT NULL,
    max_size   integer NOT NULL,
    PRIMARY KEY (tenant_id, name, tag, digest, cpus, memory_mib, disk_mib)
);

CREATE OR REPLACE VIEW live_images AS
SELECT i.* FROM images i
WHERE EXISTS (SELECT FROM snapshots n WHERE n.image_id = i.id)
    OR EXISTS (SELECT FROM sandboxes s WHERE s.image_id = i.id)
    OR EXISTS (SELECT FROM sandboxes s WHERE s.load_id = i.id)
    OR EXISTS (SELECT FROM sandboxes s WHERE s.capture_id = i.id)
    OR EXISTS (SELECT FROM template_versions v WHERE v.image_id = i.id)
    OR EXISTS (SELECT FROM builds b WHERE b.image_id = i.id);

CREATE VIEW version_disks AS
SELECT DISTINCT v.tenant_id, unnest(t.disks)::text AS sha256 FROM template_versions v JOIN templates t ON t.digest = v.digest;

CREATE OR REPLACE FUNCTION stored_bytes(tenant text) RETURNS bigint LANGUAGE sql AS $$
    SELECT ((SELECT coalesce(sum(size_bytes), 0) FROM live_images WHERE tenant_id = tenant)
        + (SELECT coalesce(sum(size_bytes), 0) FROM blobs JOIN version_disks USING (tenant_id, sha256) WHERE tenant_id = tenant))::bigint
$$;
