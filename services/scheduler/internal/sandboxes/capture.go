package sandboxes

import (
	"context"
	"errors"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
	"github.com/airlock/airlock/services/scheduler/internal/volumes"
)

func refOf(capture db.Capture) *snapshotv1.Ref {
	return &snapshotv1.Ref{KeyId: capture.KeyID, Digest: capture.Digest}
}

func ticketOf(capture db.Capture) int64 { return capture.CreateTime.UnixMicro() }

// unknownCaptures stands among the kept ones for those that a restored record has lost.
const unknownCaptures = 0

// keptFor lists the captures that stay in the store while a sandbox's VM runs.
func keptFor(row db.Sandbox) []int64 {
	if row.LoadedCaptureID == nil {
		return row.KeptCaptureIDs
	}
	return append(slices.Clone(row.KeptCaptureIDs), *row.LoadedCaptureID)
}

// beginCapture records a capture before any order, which holds the collector back.
func (c *change) beginCapture(ctx context.Context) error { return c.insertCapture(ctx, false) }

// beginCommit is beginCapture for the volumes alone.
func (c *change) beginCommit(ctx context.Context) error { return c.insertCapture(ctx, true) }

func (c *change) insertCapture(ctx context.Context, volumesOnly bool) error {
	id, err := c.q.CaptureInsert(ctx, db.CaptureInsertParams{
		TenantID:       c.TenantID,
		Template:       c.Template,
		TemplateDigest: c.TemplateDigest,
		Cpus:           c.Cpus,
		MemoryMib:      c.MemoryMib,
		DiskMib:        c.DiskMib,
		Mounts:         c.Mounts,
		VolumesOnly:    volumesOnly,
	})
	if err != nil {
		return err
	}
	c.PendingCaptureID = &id
	c.dirty = true
	return nil
}

// storeCapture records where the pending capture is.
func (c *change) storeCapture(ctx context.Context, view *fleet.View, captured *fleetv1.SandboxStatus_Captured) error {
	id := *c.PendingCaptureID
	// A helper may be halfway through its call.
	if err := c.recordCapture(ctx, captured, !c.Helper); err != nil {
		return err
	}
	view.NoteCached(c.Worker, captured.Ref.Digest)
	countSnapshotBytes("whole", captured.SizeBytes)
	countSnapshotBytes("added", captured.AddedBytes)
	c.KeptCaptureIDs = []int64{id}
	return nil
}

// recordCapture is what a commit has in common with the other captures.
func (c *change) recordCapture(ctx context.Context, captured *fleetv1.SandboxStatus_Captured, commits bool) error {
	if !snapshot.IsDigest(captured.GetRef().GetDigest()) {
		return errors.New("the worker did not say where the snapshot is")
	}
	platform, err := proto.Marshal(captured.Platform)
	if err != nil {
		return err
	}
	if err := c.storeVolumes(ctx, captured.Volumes, commits); err != nil {
		return err
	}
	id := *c.PendingCaptureID
	c.PendingCaptureID = nil
	c.dirty = true
	c.clearProblem()
	return c.q.CaptureStore(ctx, db.CaptureStoreParams{
		ID:         id,
		KeyID:      captured.Ref.KeyId,
		Digest:     captured.Ref.Digest,
		Platform:   platform,
		SizeBytes:  captured.SizeBytes,
		AddedBytes: captured.AddedBytes,
		Mounts:     c.Mounts,
	})
}

// failCapture also removes the snapshot that the pending capture was for.
func (c *change) failCapture(ctx context.Context, why error) error {
	if c.PendingCaptureID == nil {
		return nil
	}
	id := *c.PendingCaptureID
	c.PendingCaptureID = nil
	c.CheckpointStep = -1
	c.dirty = true
	return c.q.CaptureFail(ctx, db.CaptureFailParams{ID: id, Problem: encodeProblem(why)})
}

// fencedBy reports whether a worker is known to keep the sandbox under its lease.
// Only then may it be recovered unasked.
func (c *change) fencedBy(status *fleetv1.SandboxStatus) bool {
	return c.CheckpointMillis > 0 && status.GetLeased() && status.PolicyVersion >= c.PolicyVersion
}

func isCapturing(row db.Sandbox, id int64) bool {
	return row.PendingCaptureID != nil && *row.PendingCaptureID == id
}

// sendCapture orders the pending capture, and waits until it is in the object store.
func (d *Driver) sendCapture(ctx context.Context, row db.Sandbox) (*fleetv1.SandboxStatus, error) {
	order, err := d.captureOrder(ctx, row)
	if err != nil {
		return nil, err
	}
	return d.send(ctx, row, &fleetv1.Order{Action: &fleetv1.Order_Capture_{Capture: order}})
}

func (d *Driver) captureOrder(ctx context.Context, row db.Sandbox) (*fleetv1.Order_Capture, error) {
	ctx, cancel := context.WithTimeout(ctx, database.QueryDeadline)
	defer cancel()
	capture, err := d.capture(ctx, *row.PendingCaptureID)
	if err != nil {
		return nil, err
	}
	order := &fleetv1.Order_Capture{Ticket: ticketOf(capture), VolumesOnly: capture.VolumesOnly}
	// A guest must not be able to refuse a suspend or its own end.
	order.MustSync = writesVolumes(row) && row.State != lifecycle.Suspending && row.State != lifecycle.Deleting
	for _, m := range volumes.Decode(row.Mounts) {
		if m.Digest != "" {
			order.KeptVolumes = append(order.KeptVolumes, m.Digest)
		}
	}
	if order.Kept, err = d.db.CaptureListDigests(ctx, keptFor(row)); err != nil {
		return nil, err
	}
	order.Share, err = d.db.CaptureIsForFork(ctx, capture.ID)
	return order, err
}

// awaitShared reports whether sandboxes on a parent's worker can start from its pending capture, once they can.
// If not, awaitCapture says why.
func (d *Driver) awaitShared(ctx context.Context, parent db.Sandbox) bool {
	order, err := d.captureOrder(ctx, parent)
	if err != nil || !order.Share {
		return false
	}
	d.driveCapture(ctx, parent)
	order.AnswerWhenShared = true
	status, err := d.send(ctx, parent, &fleetv1.Order{Action: &fleetv1.Order_Capture_{Capture: order}})
	return err == nil && status.Shared
}

// driveCapture sees through the capture of a sandbox that carries on.
func (d *Driver) driveCapture(ctx context.Context, row db.Sandbox) job {
	if row.State == lifecycle.Failed {
		return d.storeDisk(ctx, row)
	}
	id := *row.PendingCaptureID
	return d.runOnce(ctx, "capture", placementOf(row), id, func(ctx context.Context) (db.Sandbox, error) {
		status, why := d.sendCapture(ctx, row)
		if _, public := apierr.KindOf(why); why != nil && !public {
			return row, why
		}
		if ended(status) && status.Captured == nil {
			why = apierr.NotRunning.New("sandbox %s ended before its snapshot was stored", row.ID)
		}
		return d.updateAny(ctx, row, func(ctx context.Context, c *change) error {
			if !isCapturing(c.Sandbox, id) {
				return nil
			}
			if why != nil {
				c.noteProblem(why, 0)
				return c.failCapture(ctx, why)
			}
			capture, err := c.q.CaptureGet(ctx, id)
			if err != nil {
				return err
			}
			if capture.VolumesOnly {
				return c.storeCommit(ctx, status.Captured)
			}
			if c.fencedBy(status) {
				c.StoredCaptureID = &id
			}
			if err := c.storeCapture(ctx, d.view, status.Captured); err != nil {
				return err
			}
			return c.q.SnapshotTrimCheckpoints(ctx, db.SnapshotTrimCheckpointsParams{SandboxID: c.ID, Kept: c.CheckpointsKept})
		})
	})
}

// awaitCapture returns a capture once it is in the object store, or why it never will be.
func (d *Driver) awaitCapture(ctx context.Context, sandbox string, id int64) (db.Capture, error) {
	for {
		capture, err := d.capture(ctx, id)
		if err != nil {
			return capture, err
		}
		if err := storedError(capture.Problem); err != nil || capture.Digest != "" {
			return capture, err
		}
		row, err := d.db.SandboxGet(ctx, db.SandboxGetParams{ID: sandbox, TenantID: capture.TenantID})
		if err != nil {
			return capture, err
		}
		if !isCapturing(row, id) {
			continue // It has just been stored, or has failed.
		}
		if _, err := d.driveCapture(ctx, row).Wait(ctx); err != nil {
			return capture, err
		}
	}
}

// ContinueLongCaptures sees to those that no report leads to, since they hold the collector back.
func (d *Driver) ContinueLongCaptures(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, database.QueryDeadline)
	defer cancel()
	rows, err := d.db.SandboxListLongCaptures(ctx)
	if err != nil {
		return err
	}
	for _, row := range rows {
		d.continueWork(ctx, row)
	}
	return nil
}
