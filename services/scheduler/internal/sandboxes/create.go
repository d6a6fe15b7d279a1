package sandboxes

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
	"github.com/airlock/airlock/services/scheduler/internal/templates"
	"github.com/airlock/airlock/services/scheduler/internal/volumes"
)

const (
	defaultIdlePause       = 5 * time.Minute
	defaultIdleSuspend     = 30 * time.Minute
	defaultCheckpointsKept = 3
	minCheckpointInterval  = 5 * time.Second
)

// Creator makes sandboxes.
type Creator struct {
	db     *database.DB
	view   *fleet.View
	driver *Driver
}

// CreateSandbox implements the API's call.
func (c *Creator) CreateSandbox(ctx context.Context, req *airlockv1.CreateSandboxRequest) (*airlockv1.Sandbox, error) {
	if err := checkName(req.Name); err != nil {
		return nil, err
	}
	switch {
	case !req.IfMissing:
		return c.create(ctx, req)
	case req.Name == "":
		return nil, apierr.Invalid.New("if_missing needs a name to look for")
	}
	return c.createIfMissing(ctx, req)
}

func (c *Creator) create(ctx context.Context, req *airlockv1.CreateSandboxRequest) (*airlockv1.Sandbox, error) {
	return c.onAnyWorker(ctx, maxStartAttempts, func(failedOn []string) (db.Sandbox, error) {
		row, err := c.recordRequest(ctx, req, failedOn)
		key := rpcmeta.Get(ctx, rpcmeta.IdempotencyKey)
		if err == nil || key == "" {
			return row, err
		}
		// Whatever went wrong, an earlier call with this key may have gone right.
		earlier, lookupErr := c.createdBy(ctx, key, req)
		if errors.Is(lookupErr, pgx.ErrNoRows) {
			return row, err
		}
		return earlier, lookupErr
	})
}

// onAnyWorker records a sandbox and waits until it runs. If it fails on its worker, it is
// recorded again, under a new id: a blank VM must never share its id with another.
func (c *Creator) onAnyWorker(
	ctx context.Context, attempts int, recordNew func(failedOn []string) (db.Sandbox, error),
) (*airlockv1.Sandbox, error) {
	var failedOn []string
	var failure error
	for len(failedOn) < attempts {
		row, err := recordNew(failedOn)
		if failure != nil && apierr.Refused(err) {
			break
		}
		if err != nil {
			return nil, err
		}
		fromTemplate := row.LoadingCaptureID == nil
		row, err = c.driver.awaitCreated(ctx, row)
		if err == nil {
			return describe(row)
		}
		// The driver has moved a start from a capture already, unless its worker did not answer.
		worthAnother := fromTemplate && mayWorkElsewhere(err) || apierr.Unavailable.Has(err)
		if row.State != lifecycle.Deleted || !worthAnother {
			return nil, err
		}
		failedOn = append(failedOn, row.Worker)
		failure = err
	}
	return nil, failure
}

// recordRequest checks a request, and inserts its row on a worker.
func (c *Creator) recordRequest(
	ctx context.Context, req *airlockv1.CreateSandboxRequest, failedOn []string,
) (db.Sandbox, error) {
	from, err := c.sourceOf(ctx, req)
	if err != nil {
		return db.Sandbox{}, err
	}
	size := templates.Resize(from.shape, req)
	full := withShape(req, from.name, size)
	switch {
	case from.capture == nil && req.BootFromDisk:
		err = apierr.Invalid.New("boot_from_disk needs a snapshot to take the disk from")
	case from.capture != nil && size != from.shape && !req.BootFromDisk:
		err = apierr.Invalid.New("the template keeps a snapshot's processes, so its size cannot be changed; " +
			"leave that out, add --boot-from-disk, or build it with --files-only")
	case from.capture != nil && size.DiskMiB < from.shape.DiskMiB:
		err = errShrink(from.shape)
	case from.capture != nil:
		full.Env, err = mergeEnv(from.env, req.Env, req.Secrets)
	}
	if err != nil {
		return db.Sandbox{}, err
	}
	p, err := newRow(ctx, full)
	if err != nil {
		return db.Sandbox{}, err
	}
	p.TemplateDigest = from.digest
	p.FromSnapshot = from.snapshot
	p.Ancestors = from.ancestors
	p.IdempotencyKey = rpcmeta.Get(ctx, rpcmeta.IdempotencyKey)
	p.Fingerprint = rpcmeta.Fingerprint(req)
	if err := CheckSecrets(ctx, c.db.Queries, p.TenantID, req.Secrets); err != nil {
		return db.Sandbox{}, err
	}
	mounts, err := volumes.Plan(ctx, c.db.Queries, from.copies(), req)
	if err != nil {
		return db.Sandbox{}, err
	}
	p.Mounts = mounts.Encode()
	row, err := c.place(ctx, p, fleet.Need{
		Shape:    size,
		Capture:  from.capture,
		FromDisk: req.BootFromDisk,
		Grows:    size.DiskMiB > from.shape.DiskMiB,
		Avoid:    failedOn,
	})
	return row, explainTakenName(err, req.Name)
}

// source is what a new sandbox starts from.
type source struct {
	// name is the template's, as the sandbox will show it.
	name string
	// digest is the template's. It is empty for "base", where the worker says it.
	digest string
	// shape has the default size.
	shape shape.Shape

	// These are set where the sandbox carries on from a capture.
	capture  *db.Capture
	env      []byte
	snapshot string
	// ancestors are those of the new sandbox.
	ancestors []string
}

// copies are the volumes that it brings.
func (s source) copies() volumes.Mounts {
	if s.capture == nil {
		return nil
	}
	return volumes.Decode(s.capture.Mounts).Copies()
}

func (c *Creator) sourceOf(ctx context.Context, req *airlockv1.CreateSandboxRequest) (source, error) {
	switch {
	case req.FromSnapshot != "":
		return c.snapshotSource(ctx, req)
	case req.Template == "" || template.IsBase(req.Template):
		return source{name: template.Base, shape: shape.Default}, nil
	}
	v, ref, err := templates.FindVersion(ctx, c.db.Queries, tenantOf(ctx), req.Template)
	if err != nil {
		return source{}, err
	}
	from := source{name: template.Ref{Name: v.Name, Tag: ref.Tag}.String(), digest: v.Digest, shape: templates.ShapeOf(v)}
	if v.StoredCaptureID == nil {
		return from, nil
	}
	_, version, err := templates.Load(ctx, c.db.Queries, v.Digest)
	if err != nil {
		return source{}, err
	}
	capture, err := c.db.CaptureGet(ctx, *v.StoredCaptureID)
	if err != nil {
		return source{}, err
	}
	from.capture = &capture
	from.env = encodeMap(version.Config.GetEnv())
	return from, nil
}

func (c *Creator) snapshotSource(ctx context.Context, req *airlockv1.CreateSandboxRequest) (source, error) {
	found, err := FindSnapshot(ctx, c.db.Queries, req.FromSnapshot)
	if err != nil {
		return source{}, err
	}
	sh := ShapeOfCapture(found.Capture)
	if cmp.Or(req.Template, sh.Template) != sh.Template || templates.Resize(sh, req) != sh && !req.BootFromDisk {
		return source{}, apierr.Invalid.New("the snapshot is of %s, and neither template nor size can be changed; "+
			"leave them out, or for another size add --boot-from-disk", sh)
	}
	if found.Capture.Digest == "" {
		return source{}, ErrNotStored(req.FromSnapshot)
	}
	return source{
		name:      sh.Template,
		shape:     sh,
		capture:   &found.Capture,
		env:       found.Snapshot.Env,
		snapshot:  found.Snapshot.ID,
		ancestors: descendFrom(found.Snapshot.ID, snapshotAncestors(found.Snapshot)),
	}, nil
}

// withShape copies a request, and sets its template's name and its size.
func withShape(req *airlockv1.CreateSandboxRequest, name string, size shape.Shape) *airlockv1.CreateSandboxRequest {
	full := proto.CloneOf(req)
	full.Template = name
	full.Cpus = &size.CPUs
	full.MemoryMib = &size.MemoryMiB
	full.DiskMib = &size.DiskMiB
	return full
}

// newRow checks the settings of a request that has its template and size, and fills in the defaults.
func newRow(ctx context.Context, req *airlockv1.CreateSandboxRequest) (p db.SandboxInsertParams, err error) {
	if _, err := rawtext.DecodeEnv(req.Env); err != nil {
		return p, apierr.Invalid.New("env: %v", err)
	}
	for variable := range req.Secrets {
		if _, clash := req.Env[variable]; clash {
			return p, apierr.Invalid.New("the variable %q is given both a value and a secret", variable)
		}
	}
	p = db.SandboxInsertParams{
		ID:                database.NewID(""),
		TenantID:          tenantOf(ctx),
		Template:          req.Template,
		Cpus:              req.GetCpus(),
		MemoryMib:         req.GetMemoryMib(),
		DiskMib:           req.GetDiskMib(),
		Env:               encodeMap(req.Env),
		Labels:            encodeMap(req.Labels),
		Secrets:           encodeMap(req.Secrets),
		WakeOnUse:         req.WakeOnUse == nil || *req.WakeOnUse,
		IdlePauseMillis:   millis(req.IdlePause, defaultIdlePause),
		IdleSuspendMillis: millis(req.IdleSuspend, defaultIdleSuspend),
		CheckpointsKept:   cmp.Or(req.CheckpointsKept, defaultCheckpointsKept),
		ExpireSuspends:    req.ExpireAction == airlockv1.Sandbox_SUSPEND,
		ExpireDiskOnly:    req.ExpireDiskOnly,
		Name:              req.Name,
		AutoRestart:       req.AutoRestart,
		Ask:               req.Ask,
	}
	if req.Ttl != nil {
		p.ExpireTime = new(time.Now().Add(req.Ttl.AsDuration()))
	}
	if p.CheckpointMillis, err = checkpointMillis(req.CheckpointInterval); err != nil {
		return p, err
	}
	if p.PublicPorts, err = checkPorts(req.PublicPorts); err != nil {
		return p, err
	}
	p.AllowRules, p.DenyRules, err = NormalizeRules(req.Egress)
	return p, err
}

// createdBy finds the sandbox that an earlier call with the idempotency key has made.
func (c *Creator) createdBy(ctx context.Context, key string, req *airlockv1.CreateSandboxRequest) (db.Sandbox, error) {
	used, err := c.db.IdempotencyKeyGet(ctx, db.IdempotencyKeyGetParams{TenantID: tenantOf(ctx), Key: key})
	if err != nil {
		return db.Sandbox{}, err
	}
	if !bytes.Equal(used.Fingerprint, rpcmeta.Fingerprint(req)) || used.SandboxID == nil {
		return db.Sandbox{}, record.KeyReused(key)
	}
	return c.db.SandboxGet(ctx, db.SandboxGetParams{ID: *used.SandboxID, TenantID: used.TenantID})
}
