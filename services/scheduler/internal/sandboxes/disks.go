package sandboxes

import (
	"context"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

const (
	// maxStoring bounds the failed sandboxes' disks that go to the store at a time.
	maxStoring = 8
	// diskPatience is how long a delete waits for the worker that keeps a failed sandbox's disk.
	diskPatience = 10 * time.Second
)

// diskOf is the placement whose worker keeps a sandbox's disk. It is zero if none does.
func diskOf(row db.Sandbox) fleet.Placement {
	if row.DiskGeneration == 0 {
		return fleet.Placement{}
	}
	return fleet.Placement{SandboxID: row.ID, Worker: row.DiskWorker, Generation: row.DiskGeneration}
}

// hasDisk reports whether a failed sandbox can be restarted.
func hasDisk(row db.Sandbox) bool { return row.DiskGeneration > 0 || row.DiskStored }

// keepDisk notes that the present placement's VM has ended, and that its worker keeps the disk.
func (c *change) keepDisk() {
	c.DiskWorker = c.Worker
	c.DiskGeneration = c.Generation
	c.DiskStored = false
	c.dirty = true
}

// forgetDisk lets the worker's next report have a kept disk destroyed.
func (c *change) forgetDisk() {
	c.DiskWorker = ""
	c.DiskGeneration = 0
	c.DiskStored = false
	c.RestartDueTime = nil
	c.dirty = true
}

// releaseDisk is forgetDisk for a sandbox that stays failed.
func (c *change) releaseDisk() {
	c.forgetDisk()
	c.LoadedCaptureID = nil
	c.KeptCaptureIDs = nil
}

// loseDisk is for a kept disk that its worker no longer has.
func (c *change) loseDisk(ctx context.Context) error {
	why := apierr.WrongState.New("the disk of sandbox %s is gone from worker %s", c.ID, c.DiskWorker)
	c.releaseDisk()
	c.noteProblem(why, 0)
	return c.failCapture(ctx, why)
}

// storeDisk puts a failed sandbox's kept disk into the object store, and then frees its worker of it.
// It gives no error if that has been done already.
func (d *Driver) storeDisk(ctx context.Context, row db.Sandbox) job {
	return d.runOnce(ctx, "store disk", diskOf(row), 0, func(ctx context.Context) (db.Sandbox, error) {
		disk := diskOf(row)
		row, err := d.updateAny(ctx, row, func(ctx context.Context, c *change) error {
			return c.beginStoringDisk(ctx, disk)
		})
		if err != nil || row.State != lifecycle.Failed || diskOf(row) != disk || row.PendingCaptureID == nil {
			return row, err
		}
		return d.captureDisk(ctx, row)
	})
}

func (c *change) beginStoringDisk(ctx context.Context, disk fleet.Placement) error {
	if c.State != lifecycle.Failed || c.DiskGeneration == 0 || diskOf(c.Sandbox) != disk {
		return nil
	}
	w, err := c.q.WorkerGet(ctx, c.DiskWorker)
	switch {
	case err != nil:
		return err
	case w.Removed:
		return c.loseDisk(ctx)
	case c.PendingCaptureID != nil:
		return nil
	}
	return c.beginCapture(ctx)
}

func (d *Driver) captureDisk(ctx context.Context, row db.Sandbox) (db.Sandbox, error) {
	id := *row.PendingCaptureID
	capture, err := d.captureOrder(ctx, row)
	if err != nil {
		return row, err
	}
	capture.KeptDisk = true
	order := &fleetv1.Order{Action: &fleetv1.Order_Capture_{Capture: capture}}
	status, why := d.orders.SendUntilAnswered(ctx, diskOf(row), order)
	if why == nil {
		why = apierr.FromProblem(status.Problem)
	}
	after, err := d.updateAny(ctx, row, func(ctx context.Context, c *change) error {
		switch {
		case !isCapturing(c.Sandbox, id):
			why = nil
			return nil
		case status != nil && !status.HasDisk && status.Captured == nil:
			why = nil
			return c.loseDisk(ctx)
		case why != nil:
			c.noteProblem(why, 0)
			return c.failCapture(ctx, why)
		}
		c.Worker = c.DiskWorker
		if err := c.storeCapture(ctx, d.view, status.Captured); err != nil {
			return err
		}
		due := c.RestartDueTime
		c.releaseDisk()
		c.RestartDueTime = due
		c.StoredCaptureID = &id
		c.DiskStored = true
		return nil
	})
	if err != nil {
		return after, err
	}
	if after.DiskStored {
		_, _ = d.destroy(ctx, diskOf(row), false).Wait(ctx) // If this fails, the worker's next report repeats it.
	}
	return after, why
}

// StoreOldDisks stores the disks of the sandboxes that have been failed for a time, or whose workers are draining.
func (d *Driver) StoreOldDisks(ctx context.Context, age time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, database.QueryDeadline)
	defer cancel()
	rows, err := d.db.SandboxListDisksToStore(ctx, db.SandboxListDisksToStoreParams{
		FailedBeforeStep: time.Now().Add(-age).UnixMicro(),
		TriedBefore:      time.Now().Add(-suspendRetry),
		Most:             maxStoring,
	})
	if err != nil {
		return err
	}
	for _, row := range rows {
		d.storeDisk(ctx, row)
	}
	return nil
}

// discardDisk removes a deleted sandbox's kept disk. If its worker is away, that one's next report does.
func (d *Driver) discardDisk(ctx context.Context, disk fleet.Placement) {
	if beat, _ := d.view.LastBeat(disk.Worker); beat == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, diskPatience)
	defer cancel()
	_, _ = d.destroy(ctx, disk, false).Wait(ctx)
}
