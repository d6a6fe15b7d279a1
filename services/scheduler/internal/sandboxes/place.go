package sandboxes

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/pkg/telemetry"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/volumes"
)

// maxPlacementTries bounds the workers that one try asks the database about.
const maxPlacementTries = 8

// roomWaits are the pauses between tries at a fleet that is full.
var roomWaits = []time.Duration{
	100 * time.Millisecond, 300 * time.Millisecond, 600 * time.Millisecond, time.Second, time.Second,
}

// errMustLeave means that a sandbox must be suspended first, so that there are never two VMs.
var errMustLeave = errors.New("the sandbox's worker cannot load the snapshot")

// errNotBeside means that the one worker that has a capture cannot take a sandbox.
var errNotBeside = errors.New("the parent's worker cannot take the child")

func workerIsFull(err error) bool { return database.Violates(err, "worker_capacity") }

// awaitRoom reports whether it is worth trying again, once it is.
func awaitRoom(ctx context.Context, err error, try int) bool {
	return apierr.NoCapacity.Has(err) && try < len(roomWaits) && daemon.Sleep(ctx, roomWaits[try])
}

// place records a new sandbox on the best worker that has room, in one statement.
func (c *Creator) place(ctx context.Context, p db.SandboxInsertParams, n fleet.Need) (row db.Sandbox, err error) {
	ctx, end := telemetry.Phase(telemetry.WithSandbox(ctx, p.ID), "place")
	defer func() { end(err) }()
	if n.Capture != nil {
		p.LoadingCaptureID = &n.Capture.ID
		p.FromDisk = n.FromDisk
	}
	if n.Capture != nil && p.Mounts == nil {
		p.Mounts = volumes.Decode(n.Capture.Mounts).Copies().Encode()
	}
	n.Volumes = p.Mounts != nil
	for try := 0; ; try++ {
		row, err = c.placeOnce(ctx, p, n)
		if quota := record.OverQuota(err); quota != nil {
			return row, quota
		}
		if n.SharedOn != "" && (apierr.NoCapacity.Has(err) || apierr.Invalid.Has(err)) {
			return row, errNotBeside
		}
		// A caller whose start has failed once has an error to hear, and need not wait for room.
		if len(n.Avoid) > 0 || !awaitRoom(ctx, err, try) {
			return row, err
		}
	}
}

func (c *Creator) placeOnce(ctx context.Context, p db.SandboxInsertParams, n fleet.Need) (db.Sandbox, error) {
	candidates, err := c.view.AwaitCandidates(ctx, n)
	if err != nil {
		return db.Sandbox{}, err
	}
	for _, w := range candidates[:min(len(candidates), maxPlacementTries)] {
		p.Worker = w.Name
		p.Vmm = w.VMM
		p.Emulated = w.Emulated
		row, err := c.insert(ctx, p)
		if workerIsFull(err) {
			continue
		}
		if database.Violates(err, "tenant_deleted") {
			return row, apierr.NoTenant.New("tenant %s has been deleted", p.TenantID)
		}
		if err == nil {
			c.view.NotePlaced(w.Name, n)
		}
		return row, explainMissingProfile(explainMissingSecret(err))
	}
	return db.Sandbox{}, fleet.ErrNoRoom(n.Shape)
}

// insert takes a transaction only for a sandbox with volumes.
func (c *Creator) insert(ctx context.Context, p db.SandboxInsertParams) (row db.Sandbox, _ error) {
	if p.Mounts == nil {
		return c.driver.bursts.insert(ctx, p)
	}
	err := c.db.Transact(ctx, func(q *db.Queries) (err error) {
		row, err = volumes.InsertAttached(ctx, q, p)
		return err
	})
	return row, err
}

// placeAgain gives a sandbox its next generation, on a worker that can load a capture.
// full lists the workers that earlier tries found to have no room.
func (c *change) placeAgain(view *fleet.View, n fleet.Need, full []string) error {
	candidates, err := view.Candidates(n)
	if err != nil {
		return err
	}
	best := slices.IndexFunc(candidates, func(w fleet.Candidate) bool { return !slices.Contains(full, w.Name) })
	if best < 0 || len(full) >= maxPlacementTries {
		return fleet.ErrNoRoom(n.Shape)
	}
	w := candidates[best]
	if n.StaysOn != "" && w.Name != n.StaysOn {
		if !w.HasRoom {
			return fleet.ErrNoRoom(n.Shape)
		}
		return errMustLeave
	}
	c.Worker = w.Name
	c.Vmm = w.VMM
	c.Emulated = w.Emulated
	c.LoadingCaptureID = &n.Capture.ID
	c.FromDisk = n.FromDisk
	c.nextGeneration()
	view.NotePlaced(w.Name, n)
	return nil
}
