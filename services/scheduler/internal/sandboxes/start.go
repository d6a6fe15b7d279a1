package sandboxes

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"log/slog"
	"slices"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
	"github.com/airlock/airlock/services/scheduler/internal/templates"
	"github.com/airlock/airlock/services/scheduler/internal/volumes"
)

// maxStartAttempts bounds the workers on which one create, resume or rollback is tried.
const maxStartAttempts = 3

// awaitCreated waits for a sandbox that has been recorded. If its start is given up,
// it returns the deleted row and the reason.
func (d *Driver) awaitCreated(ctx context.Context, row db.Sandbox) (db.Sandbox, error) {
	if row.State == lifecycle.Creating {
		var err error
		if row, err = d.start(ctx, row, nil).Wait(ctx); err != nil {
			return row, err
		}
	}
	if !lifecycle.Gone(row.State) {
		return row, nil
	}
	if err := storedError(row.Problem); err != nil {
		return row, err
	}
	return row, apierr.NoSandbox.New(
		"this request created sandbox %s, which has since been deleted; use a new idempotency key for another", row.ID)
}

// start sees the start of a VM through. failedOn lists the workers that have had their turn.
func (d *Driver) start(ctx context.Context, row db.Sandbox, failedOn []string) job {
	return d.runOnce(ctx, "start", placementOf(row), row.Step, func(ctx context.Context) (db.Sandbox, error) {
		tried := append(slices.Clone(failedOn), row.Worker)
		after, err := d.startOnWorker(ctx, row, tried)
		if err == nil && after.State == row.State && after.Step == row.Step && after.Generation != row.Generation {
			// This scheduler or another has moved the start to the next worker.
			return d.start(ctx, after, tried).Wait(ctx)
		}
		return after, err
	})
}

func (d *Driver) startOnWorker(ctx context.Context, row db.Sandbox, tried []string) (db.Sandbox, error) {
	incarnation := d.view.Incarnation(row.Worker)
	order, capture, err := d.startOrder(ctx, row)
	if apierr.NoTemplate.Has(err) {
		return d.update(ctx, row, applying(lifecycle.GiveUp, err))
	}
	if err != nil {
		return row, err
	}
	for {
		order.GetStart().Incarnation = incarnation
		status, err := d.orders.SendUntilAnswered(ctx, placementOf(row), order)
		if err != nil {
			return d.startUnanswered(ctx, row, err)
		}
		if status.Incarnation == "" {
			return d.startAnswered(ctx, row, capture, tried, status)
		}
		// The worker has restarted. Another scheduler may have seen this start through before
		// that, and a second VM of the same generation must not follow.
		incarnation = status.Incarnation
		present, err := d.reread(ctx, row)
		if err != nil || !sameStep(present, row) {
			return present, err
		}
	}
}

func (d *Driver) startAnswered(
	ctx context.Context, row db.Sandbox, capture *db.Capture, tried []string, status *fleetv1.SandboxStatus,
) (db.Sandbox, error) {
	switch {
	case status.Phase == fleetv1.SandboxStatus_RUNNING && capture == nil && row.State == lifecycle.Creating:
		countCreate(status.PoolHit)
		row.PoolHit = status.PoolHit
		row.TemplateDigest = status.TemplateDigest
		return d.bursts.finish(ctx, row)
	case status.Phase == fleetv1.SandboxStatus_RUNNING, status.Phase == fleetv1.SandboxStatus_PAUSED:
		return d.finishLoad(ctx, row, capture, status)
	case status.Phase == fleetv1.SandboxStatus_FAILED && row.State == lifecycle.Creating:
		return d.noteEnd(ctx, row, status)
	}
	return d.startFailed(ctx, row, capture, tried, whyNotStarted(row, status))
}

// startOrder also returns the capture that the VM is to load, if any.
func (d *Driver) startOrder(ctx context.Context, row db.Sandbox) (*fleetv1.Order, *db.Capture, error) {
	ctx, cancel := context.WithTimeout(ctx, database.QueryDeadline)
	defer cancel()
	start := &fleetv1.Order_Start{
		Tenant:   row.TenantID,
		Shape:    shapeOfRow(row).Proto(),
		FromDisk: row.FromDisk,
		Epoch:    row.Epoch,
		Held:     row.LoadingCaptureID != nil || bootsKeptDisk(row),
		Replaces: previousGeneration(row),
	}
	order := &fleetv1.Order{Step: row.Step, Action: &fleetv1.Order_Start_{Start: start}}
	err := json.Unmarshal(row.Env, &start.Env)
	if err != nil {
		return nil, nil, err
	}
	if start.Policy, err = PolicyOf(ctx, d.db.Queries, row); err != nil {
		return nil, nil, err
	}
	if start.Volumes, err = volumesToStart(ctx, d.db.Queries, row); err != nil {
		return nil, nil, err
	}
	// A tenant can set the label too, so it only spares other sandboxes the query.
	if bytes.Contains(row.Labels, []byte(buildLabel)) {
		if start.ForBuild, err = d.db.BuildSandboxExists(ctx, row.ID); err != nil {
			return nil, nil, err
		}
	}
	if row.FromDisk || bootsKeptDisk(row) {
		if start.WarmStart, err = templates.WarmStartOf(ctx, d.db.Queries, row.TemplateDigest); err != nil {
			return nil, nil, err
		}
	}
	if bootsKeptDisk(row) {
		start.KeptDisk = row.DiskGeneration
		return order, nil, nil
	}
	if row.LoadingCaptureID != nil {
		capture, err := d.db.CaptureGet(ctx, *row.LoadingCaptureID)
		asksForSize := row.State == lifecycle.Creating || row.State == lifecycle.Restarting
		start.MustGrow = asksForSize && row.DiskMib > ShapeOfCapture(capture).DiskMiB
		if capture.Digest == "" {
			start.Shared = &fleetv1.Order_SharedCapture{SandboxId: row.ParentID, Ticket: ticketOf(capture)}
		} else {
			start.Snapshot = refOf(capture)
		}
		return order, &capture, err
	}
	if row.TemplateDigest != "" {
		start.Template, _, err = templates.Load(ctx, d.db.Queries, row.TemplateDigest)
	}
	return order, nil, err
}

// previousGeneration is zero for a sandbox's first VM.
func previousGeneration(row db.Sandbox) int64 {
	if len(row.PastGenerations) == 0 {
		return 0
	}
	return row.PastGenerations[len(row.PastGenerations)-1]
}

// finishLoad records that a VM has started from a capture or a kept disk, and only then lets it act.
func (d *Driver) finishLoad(
	ctx context.Context, row db.Sandbox, capture *db.Capture, status *fleetv1.SandboxStatus,
) (db.Sandbox, error) {
	after, err := d.update(ctx, row, func(ctx context.Context, c *change) error {
		c.PoolHit = status.PoolHit
		if !bootsKeptDisk(c.Sandbox) {
			c.noteLoaded(capture, status)
		}
		if capture != nil && c.State != lifecycle.Creating {
			if err := c.noteVolumesLoaded(ctx, *capture); err != nil {
				return err
			}
		}
		if c.State == lifecycle.Restarting {
			c.RestartedTime = new(time.Now())
		} else {
			c.clearFailure() // A restart's event says what it came after.
		}
		c.forgetDisk()
		c.clearProblem()
		return c.apply(ctx, lifecycle.Finish, nil)
	})
	if err != nil || after.State != lifecycle.Running {
		return after, err
	}
	if row.DiskGeneration > 0 {
		d.destroy(ctx, diskOf(row), false)
	}
	// If this fails, the worker's next report repeats it.
	if aligned, err := d.align(ctx, after).Wait(ctx); err == nil && sameStep(aligned, after) {
		return aligned, nil
	}
	return after, nil
}

func (c *change) noteLoaded(capture *db.Capture, status *fleetv1.SandboxStatus) {
	c.CheckpointTime = time.Now()
	// A worker knows only the template of the origin, and not one that was made of a snapshot.
	if c.State != lifecycle.Creating || c.TemplateDigest == "" {
		c.TemplateDigest = status.TemplateDigest
		if capture != nil && capture.TemplateDigest != "" {
			c.TemplateDigest = capture.TemplateDigest
		}
	}
	c.LoadedCaptureID = c.LoadingCaptureID
	if c.State != lifecycle.Creating {
		c.KeptCaptureIDs = nil
	}
	c.StoredCaptureID = nil
	switch {
	case c.State == lifecycle.Restarting:
		c.CheckpointTime = time.Time{} // Its capture may have no memory to recover, so a checkpoint is due at once.
	case c.State == lifecycle.Creating && volumes.Decode(c.Mounts).Attached():
		c.CheckpointTime = time.Time{} // Its capture lacks those volumes, so likewise.
	case c.fencedBy(status) && (capture == nil || capture.Digest != ""):
		c.StoredCaptureID = c.LoadingCaptureID
	}
}

// replacesVM reports whether a rollback may have begun while its sandbox had a VM.
func replacesVM(row db.Sandbox) bool {
	return row.State == lifecycle.RollingBack && row.StoredCaptureID != nil &&
		*row.StoredCaptureID == *row.LoadingCaptureID
}

// startUnanswered gives up a start that the worker may not have had. That is safe even if the VM
// does start after all: it is blank or held, and the record has it destroyed. The start is not
// moved, since a scheduler of an earlier release would take that VM's late answer for the next one's.
func (d *Driver) startUnanswered(ctx context.Context, row db.Sandbox, why error) (db.Sandbox, error) {
	if !replacesVM(row) {
		return d.update(ctx, row, applying(lifecycle.GiveUp, why))
	}
	// Giving up would let the sandbox resume elsewhere, while its old VM may still run.
	stillRollingBack := apierr.Interrupted.New(
		"worker %s did not answer; sandbox %s will be rolled back when it does", row.Worker, row.ID)
	if !apierr.TooLarge.Has(why) {
		return row, stillRollingBack
	}
	old := placementOf(row)
	old.Generation = previousGeneration(row)
	if _, err := d.destroy(ctx, old, true).Wait(ctx); err != nil {
		return row, stillRollingBack
	}
	return d.update(ctx, row, applying(lifecycle.GiveUp, apierr.Partly(why)))
}

func whyNotStarted(row db.Sandbox, status *fleetv1.SandboxStatus) error {
	if status.Problem != nil {
		return apierr.FromProblem(status.Problem)
	}
	left := "its snapshot is kept (try again, or as a last resort boot it from its disk)"
	if row.State == lifecycle.Creating {
		left = "nothing of it is left"
	}
	if row.State == lifecycle.Restarting {
		left = "its disk is kept"
	}
	reason := cmp.Or(status.Failure.GetReason(), "its worker dropped it")
	return apierr.StartFailed.New("the sandbox did not start, and %s: %s", left, reason)
}

// mayWorkElsewhere holds for the failures of a start that can be its worker's fault.
func mayWorkElsewhere(why error) bool {
	kind, _ := apierr.KindOf(why)
	return slices.Contains([]apierr.Kind{
		apierr.StartFailed, apierr.Unavailable, apierr.DiskFull, apierr.StoreFailed, apierr.Incompatible, apierr.Internal,
	}, kind)
}

// startFailed is for a start that has left nothing on its worker. It moves one from a capture
// to another worker, or gives the start up.
func (d *Driver) startFailed(
	ctx context.Context, row db.Sandbox, capture *db.Capture, tried []string, why error,
) (db.Sandbox, error) {
	if replacesVM(row) {
		// Its old VM is gone, so it rests at the snapshot, and can be resumed on any worker.
		return d.update(ctx, row, applying(lifecycle.GiveUp, apierr.Partly(why)))
	}
	if capture != nil && capture.Digest == "" && mayWorkElsewhere(why) {
		// Only the store can take a fork's snapshot to another worker.
		stored, err := d.awaitCapture(ctx, row.ParentID, capture.ID)
		if capture = nil; err == nil {
			capture = &stored
		}
	}
	if capture != nil && len(tried) < maxStartAttempts && mayWorkElsewhere(why) {
		n := fleet.Need{Shape: shapeOfRow(row), Capture: capture, FromDisk: row.FromDisk, Avoid: tried}
		n.Volumes = row.Mounts != nil
		if after, err := d.moveStart(ctx, row, n); err == nil {
			if after.Worker != row.Worker {
				slog.WarnContext(ctx, "a start failed, and is tried on another worker", "worker", row.Worker, "error", why)
			}
			return after, nil
		}
	}
	return d.update(ctx, row, applying(lifecycle.GiveUp, why))
}

// moveStart keeps the step, so that those who wait for it go on waiting.
func (d *Driver) moveStart(ctx context.Context, row db.Sandbox, n fleet.Need) (db.Sandbox, error) {
	var full []string
	for {
		var chosen string
		after, err := d.update(ctx, row, func(ctx context.Context, c *change) error {
			if err := c.placeAgain(d.view, n, full); err != nil {
				return err
			}
			chosen = c.Worker
			// Saving changes both workers' counts. Locking them in one order keeps two moves from deadlocking.
			if _, err := c.q.WorkerLock(ctx, min(row.Worker, chosen)); err != nil {
				return err
			}
			_, err := c.q.WorkerLock(ctx, max(row.Worker, chosen))
			return err
		})
		if !workerIsFull(err) {
			return after, err
		}
		full = append(full, chosen)
	}
}
