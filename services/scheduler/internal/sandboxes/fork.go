package sandboxes

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/base32"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/jobs"
)

const maxLabels = 64

// forker makes copies of sandboxes.
type forker struct {
	db          *database.DB
	jobs        *jobs.Runner
	driver      *Driver
	transitions *Transitions
	creator     *Creator
}

// ForkSandbox is one snapshot and a create for each child. The children's ids
// follow from the snapshot's, so a retry finds those that were made.
func (f *forker) ForkSandbox(
	ctx context.Context, req *airlockv1.ForkSandboxRequest,
) (*airlockv1.ForkSandboxResponse, error) {
	ticket, parent, err := f.transitions.begin(ctx, req, req.Id, func(c *change, _ []string) (*fleetv1.Ticket, error) {
		if c.PendingCaptureID != nil {
			return nil, errBusy
		}
		if _, err := inherit(ctx, c.Sandbox, c.Env, req); err != nil {
			return nil, err
		}
		return c.beginSnapshot(ctx, db.SnapshotKindFork, nil)
	})
	if err != nil {
		return nil, err
	}
	resp, err := jobs.Start(ctx, f.jobs, ticket.SnapshotId,
		func(ctx context.Context) (*airlockv1.ForkSandboxResponse, error) {
			return f.fork(AsTenant(ctx, parent.TenantID), req, ticket, parent)
		}).Wait(ctx)
	if apierr.Refused(err) || apierr.Internal.Has(err) {
		f.transitions.freeKey(ctx)
	}
	return resp, err
}

// forkSource is what all of a fork's children start from.
type forkSource struct {
	row  db.SandboxInsertParams
	need fleet.Need
	// sharedOn is the worker that can start children from the capture, if that is not stored yet.
	sharedOn string
}

func (f *forker) fork(
	ctx context.Context, req *airlockv1.ForkSandboxRequest, ticket *fleetv1.Ticket, parent db.Sandbox,
) (*airlockv1.ForkSandboxResponse, error) {
	// A child with checkpoints must be recoverable from its start, so it waits for the store.
	shared := isCapturing(parent, ticket.ImageId) && parent.CheckpointMillis == 0 && f.driver.awaitShared(ctx, parent)
	if !shared {
		// The capture is pruned once an earlier call with this key is through with it.
		if _, err := f.driver.awaitCapture(ctx, req.Id, ticket.ImageId); err != nil && !errors.Is(err, pgx.ErrNoRows) {
			if _, public := apierr.KindOf(err); public && apierr.Refused(err) {
				_ = f.db.SnapshotDelete(ctx, ticket.SnapshotId) // If this fails, the collector prunes it.
			}
			return nil, err
		}
	}
	from, err := f.sourceOf(ctx, req, ticket.SnapshotId)
	if err != nil {
		return nil, apierr.Partly(err)
	}
	if from != nil && from.need.Capture.Digest == "" {
		from.sharedOn = parent.Worker
		// The capture builds on these, and may never be stored.
		from.row.KeptCaptureIDs = keptFor(parent)
	}
	children := make([]*airlockv1.ForkSandboxResponse_Child, max(1, req.GetCount()))
	var all sync.WaitGroup
	for i := range children {
		all.Go(func() { children[i] = describeChild(f.createChild(ctx, childID(ticket.SnapshotId, i), from)) })
	}
	all.Wait()
	_ = f.db.SnapshotDelete(ctx, ticket.SnapshotId) // If this fails, the collector prunes it.
	return &airlockv1.ForkSandboxResponse{Children: children}, ctx.Err()
}

// sourceOf gives nil if an earlier call with this key has finished the fork.
func (f *forker) sourceOf(
	ctx context.Context, req *airlockv1.ForkSandboxRequest, snapshotID string,
) (*forkSource, error) {
	found, err := FindSnapshot(ctx, f.db.Queries, snapshotID)
	if apierr.NoSnapshot.Has(err) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	// The parent is read again, for its rules as they are now.
	parent, err := f.db.SandboxGet(ctx, db.SandboxGetParams{ID: req.Id, TenantID: tenantOf(ctx)})
	if err != nil {
		return nil, err
	}
	row, err := inherit(ctx, parent, found.Snapshot.Env, req)
	if err != nil {
		return nil, err
	}
	// The parent may have been resized since.
	size := ShapeOfCapture(found.Capture)
	row.Cpus, row.MemoryMib, row.DiskMib = size.CPUs, size.MemoryMiB, size.DiskMiB
	return &forkSource{row: row, need: fleet.Need{Shape: size, Capture: &found.Capture}}, nil
}

func childID(snapshotID string, n int) string {
	sum := sha256.Sum256(fmt.Append(nil, snapshotID, " ", n))
	return strings.ToLower(base32.StdEncoding.EncodeToString(sum[:])[:database.IDLength])
}

func (f *forker) createChild(ctx context.Context, id string, from *forkSource) (_ *airlockv1.Sandbox, err error) {
	defer daemon.Recover(ctx, "fork", &err)
	row, err := f.recordChild(ctx, id, from)
	if err != nil {
		return nil, err
	}
	return answer(f.driver.awaitCreated(ctx, row))
}

// recordChild inserts a child's row, unless another call with this key has.
func (f *forker) recordChild(ctx context.Context, id string, from *forkSource) (db.Sandbox, error) {
	key := db.SandboxGetParams{ID: id, TenantID: tenantOf(ctx)}
	row, err := f.db.SandboxGet(ctx, key)
	if !errors.Is(err, pgx.ErrNoRows) {
		return row, err
	}
	if from == nil {
		return row, apierr.StartFailed.New("the first call with this idempotency key did not make this child")
	}
	p := from.row
	p.ID = id
	row, err = f.placeNear(ctx, p, from)
	if database.Violates(err, "sandboxes_pkey") {
		return f.db.SandboxGet(ctx, key)
	}
	return row, err
}

// placeNear puts a child beside its parent if the snapshot is only there, and otherwise waits for the store.
func (f *forker) placeNear(ctx context.Context, p db.SandboxInsertParams, from *forkSource) (db.Sandbox, error) {
	if from.sharedOn == "" {
		return f.placeChild(ctx, p, from.need)
	}
	beside := from.need
	beside.SharedOn = from.sharedOn
	row, err := f.placeChild(ctx, p, beside)
	if !errors.Is(err, errNotBeside) {
		return row, err
	}
	stored, err := f.driver.awaitCapture(ctx, p.ParentID, from.need.Capture.ID)
	if err != nil {
		return row, err
	}
	p.KeptCaptureIDs = nil
	return f.placeChild(ctx, p, fleet.Need{Shape: from.need.Shape, Capture: &stored})
}

// placeChild leaves out the secrets that have been deleted since the parent was read.
func (f *forker) placeChild(ctx context.Context, p db.SandboxInsertParams, n fleet.Need) (db.Sandbox, error) {
	for {
		row, refusal := f.creator.place(ctx, p, n)
		if !apierr.NoSecret.Has(refusal) {
			return row, refusal
		}
		parent, err := f.db.SandboxGet(ctx, db.SandboxGetParams{ID: p.ParentID, TenantID: p.TenantID})
		if err != nil {
			return row, err
		}
		if bytes.Equal(parent.Secrets, p.Secrets) {
			return row, refusal
		}
		// Rules and secrets go together, since an update may have changed both.
		p.Secrets = parent.Secrets
		p.AllowRules = parent.AllowRules
		p.DenyRules = parent.DenyRules
	}
}

func describeChild(sb *airlockv1.Sandbox, err error) *airlockv1.ForkSandboxResponse_Child {
	if err == nil {
		return &airlockv1.ForkSandboxResponse_Child{Result: &airlockv1.ForkSandboxResponse_Child_Sandbox{Sandbox: sb}}
	}
	if _, public := apierr.KindOf(err); !public {
		slog.Error("a fork's child failed", "error", err)
		err = apierr.Interrupted.New(
			"the child may or may not have been made (the scheduler's log says why); `airlock ls` shows it if it was")
	}
	problem := &airlockv1.ForkSandboxResponse_Child_Problem{Problem: apierr.ToProblem(err)}
	return &airlockv1.ForkSandboxResponse_Child{Result: problem}
}

// inherit describes a child: its parent, with what the call overrides.
func inherit(
	ctx context.Context, parent db.Sandbox, env []byte, req *airlockv1.ForkSandboxRequest,
) (p db.SandboxInsertParams, err error) {
	like, err := describe(parent)
	if err != nil {
		return p, err
	}
	create := withShape(&airlockv1.CreateSandboxRequest{
		Ttl:                req.Ttl,
		ExpireAction:       like.ExpireAction,
		ExpireDiskOnly:     like.ExpireDiskOnly,
		WakeOnUse:          like.WakeOnUse,
		Egress:             like.Egress,
		Secrets:            like.Secrets,
		IdlePause:          like.IdlePause,
		IdleSuspend:        like.IdleSuspend,
		CheckpointInterval: like.CheckpointInterval,
		CheckpointsKept:    like.CheckpointsKept,
		PublicPorts:        like.PublicPorts,
		AutoRestart:        like.AutoRestart,
		Ask:                like.Ask,
	}, parent.Template, shapeOfRow(parent))
	create.Labels = like.Labels
	maps.Copy(create.Labels, req.Labels)
	if len(create.Labels) > maxLabels {
		return p, apierr.Invalid.New("labels: with the parent's there would be over %d", maxLabels)
	}
	if create.Env, err = mergeEnv(env, req.Env, like.Secrets); err != nil {
		return p, err
	}
	if p, err = newRow(ctx, create); err != nil {
		return p, err
	}
	p.ParentID = parent.ID
	p.Ancestors = descendFrom(parent.ID, sandboxAncestors(parent))
	if req.Ttl == nil {
		p.ExpireTime = cmp.Or(parent.ExpireTime, parent.HeldExpireTime)
	} else if req.Ttl.AsDuration() == 0 {
		p.ExpireTime = nil
	}
	return p, nil
}
