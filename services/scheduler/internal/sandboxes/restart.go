package sandboxes

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// errMustStore means that a kept disk must go to the store, since its worker cannot boot it.
var errMustStore = errors.New("the sandbox's disk must be stored first")

// Restarter boots sandboxes from their own disks.
//
// A restart of a sandbox with a VM has two parts within one step: Driver.stop has the guest shut
// down, which leaves its disk on the worker, and Driver.start boots the next generation on that.
type Restarter struct {
	db          *database.DB
	view        *fleet.View
	driver      *Driver
	transitions *Transitions
}

// RestartSandbox implements the API's call.
func (r *Restarter) RestartSandbox(
	ctx context.Context, req *airlockv1.RestartSandboxRequest,
) (*airlockv1.Sandbox, error) {
	return answer(r.request(ctx, req, req.Id, func(c *change, full []string) (*fleetv1.Ticket, error) {
		c.Restarts = 0
		return c.ticket(c.beginRestart(ctx, r.view, shapeOfRow(c.Sandbox), full))
	}))
}

// request is Transitions.request for a plan that may first need the disk stored.
func (r *Restarter) request(ctx context.Context, req proto.Message, id string, p plan) (db.Sandbox, error) {
	for {
		var seen db.Sandbox
		row, err := r.transitions.request(ctx, req, id, func(c *change, full []string) (*fleetv1.Ticket, error) {
			seen = c.was
			return p(c, full)
		})
		if !errors.Is(err, errMustStore) {
			return row, err
		}
		if _, err := r.driver.storeDisk(ctx, seen).Wait(ctx); err != nil {
			return row, err
		}
	}
}

// beginRestart takes another size only for a sandbox that has no VM.
func (c *change) beginRestart(ctx context.Context, view *fleet.View, size shape.Shape, full []string) error {
	switch {
	case c.PendingCaptureID != nil:
		return errBusy
	case c.State == lifecycle.Lost:
		return unusable(c.Sandbox)
	case lifecycle.Placed(c.State):
		c.clearFailure()
		return c.apply(ctx, lifecycle.Restart, nil)
	case c.DiskGeneration > 0:
		return c.beginOnKeptDisk(ctx, view, size, full)
	case c.State == lifecycle.Failed && !c.DiskStored:
		return unusable(c.Sandbox)
	}
	capture, err := c.q.CaptureGet(ctx, *c.StoredCaptureID)
	if err != nil {
		return err
	}
	// The quota's trigger lets a sandbox pass that is owed a resume.
	if err := c.checkQuota(ctx, size); err != nil {
		return err
	}
	if err := c.apply(ctx, lifecycle.Restart, nil); err != nil {
		return err
	}
	n := fleet.Need{Shape: size, Capture: &capture, FromDisk: true, Grows: size.DiskMiB > c.DiskMib}
	c.setSize(size)
	c.Epoch++
	return c.placeAgain(view, n, full)
}

func (c *change) beginOnKeptDisk(ctx context.Context, view *fleet.View, size shape.Shape, full []string) error {
	w, err := c.q.WorkerGet(ctx, c.DiskWorker)
	if err != nil {
		return err
	}
	if w.Lost && !w.Removed {
		return apierr.Unavailable.New(
			"the disk of sandbox %s is on worker %s, which is lost; try again once that is back", c.ID, w.Name)
	}
	beat, _ := view.LastBeat(w.Name)
	if w.Removed || beat.GetUnfit() != "" || slices.Contains(full, w.Name) || size != shapeOfRow(c.Sandbox) {
		return errMustStore
	}
	if err := c.apply(ctx, lifecycle.Restart, nil); err != nil {
		return err
	}
	if beat != nil {
		c.Vmm = beat.Vmm
		c.Emulated = beat.Emulated
	}
	c.bootKeptDisk()
	return nil
}

// bootKeptDisk gives a restarting sandbox its next generation, on the worker that has its disk.
func (c *change) bootKeptDisk() {
	c.Worker = c.DiskWorker
	c.PriorState = lifecycle.Failed
	c.Epoch++
	c.nextGeneration()
}

// booting reports whether a restarting sandbox's old VM is gone, if it had one.
func booting(row db.Sandbox) bool { return row.DiskGeneration > 0 || row.LoadingCaptureID != nil }

// bootsKeptDisk reports whether a sandbox is being started on a disk that is in no capture.
func bootsKeptDisk(row db.Sandbox) bool {
	return row.State == lifecycle.Restarting && row.DiskGeneration > 0
}

// stop has a restarting sandbox's guest shut down, and then sees its boot through.
func (d *Driver) stop(ctx context.Context, row db.Sandbox) (db.Sandbox, error) {
	order := &fleetv1.Order{Step: row.Step, Action: &fleetv1.Order_Stop_{Stop: &fleetv1.Order_Stop{}}}
	status, err := d.send(ctx, row, order)
	switch {
	case status == nil:
		// The guest may be shutting down, and would then be left failed.
		return row, apierr.Interrupted.New(
			"worker %s did not answer; sandbox %s will be restarted when it does", row.Worker, row.ID)
	case !ended(status):
		why := cmp.Or(err, apierr.WrongState.New(
			"worker %s did not stop sandbox %s; it may need an upgrade", row.Worker, row.ID))
		return d.giveUp(ctx, row, status, why)
	case !status.HasDisk:
		return d.noteEnd(ctx, row, status)
	}
	after, err := d.update(ctx, row, func(_ context.Context, c *change) error {
		c.keepDisk()
		c.bootKeptDisk()
		return nil
	})
	if err != nil || after.State != lifecycle.Restarting || after.Step != row.Step {
		return after, err
	}
	return d.start(ctx, after, nil).Wait(ctx)
}

// undoRestart is for a restart that has just been given up.
func (c *change) undoRestart(ctx context.Context, why error) error {
	if c.was.LoadingCaptureID != nil {
		capture, err := c.q.CaptureGet(ctx, *c.was.LoadingCaptureID)
		if err != nil {
			return err
		}
		c.setSize(ShapeOfCapture(capture))
	}
	if c.State != lifecycle.Failed {
		return nil
	}
	c.FailureReason = "it did not boot again: " + apierr.Message(why)
	if c.AutoRestart || c.Restarts > 0 {
		c.scheduleRestart()
	}
	return nil
}

// RestartDue starts the restarts that reboots and failures have scheduled.
func (r *Restarter) RestartDue(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, database.QueryDeadline)
	defer cancel()
	rows, err := r.db.SandboxListToRestart(ctx, time.Now())
	if err != nil {
		return err
	}
	for _, row := range rows {
		r.driver.runOnce(ctx, "restart", placementOf(row), row.Step, func(ctx context.Context) (db.Sandbox, error) {
			return r.restartUnasked(AsTenant(ctx, row.TenantID), row)
		})
	}
	return nil
}

func (r *Restarter) restartUnasked(ctx context.Context, row db.Sandbox) (db.Sandbox, error) {
	req := &airlockv1.RestartSandboxRequest{Id: row.ID}
	after, why := r.request(ctx, req, row.ID, func(c *change, full []string) (*fleetv1.Ticket, error) {
		if c.RestartDueTime == nil || c.RestartDueTime.After(time.Now()) {
			return nothingToDo()
		}
		return c.ticket(c.beginRestart(ctx, r.view, shapeOfRow(c.Sandbox), full))
	})
	why = cmp.Or(record.OverQuota(why), why)
	if _, public := apierr.KindOf(why); !public {
		return after, why
	}
	// A restart that could not begin, as for lack of room, does not count towards the limit.
	return r.driver.update(ctx, row, func(_ context.Context, c *change) error {
		if c.RestartDueTime == nil {
			return nil
		}
		// The time of a problem also spaces the tries at storing the disk, which must still come.
		if c.Problem == nil || c.DiskGeneration == 0 {
			c.noteProblem(why, 0)
		}
		c.RestartDueTime = new(time.Now().Add(resumeRetry))
		c.dirty = true
		return nil
	})
}
