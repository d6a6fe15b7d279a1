package sandboxes

import (
	"context"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// Transitions begins the changes of state that callers ask for, and waits for them.
type Transitions struct {
	db       *database.DB
	view     *fleet.View
	driver   *Driver
	enforcer *Enforcer
}

// PauseSandbox implements the API's call.
func (t *Transitions) PauseSandbox(
	ctx context.Context, req *airlockv1.PauseSandboxRequest,
) (*airlockv1.Sandbox, error) {
	pause := func(c *change, _ []string) (*fleetv1.Ticket, error) {
		if c.State == lifecycle.Paused || c.State == lifecycle.Suspended {
			return c.stayAsleep()
		}
		return c.ticket(c.apply(ctx, lifecycle.Pause, nil))
	}
	return answer(t.requestQuickly(ctx, req, req.Id, lifecycle.Running, lifecycle.Pause, pause))
}

// SuspendSandbox implements the API's call.
func (t *Transitions) SuspendSandbox(
	ctx context.Context, req *airlockv1.SuspendSandboxRequest,
) (*airlockv1.Sandbox, error) {
	return answer(t.request(ctx, req, req.Id, func(c *change, _ []string) (*fleetv1.Ticket, error) {
		if c.State == lifecycle.Suspended {
			if req.ClearDeadline {
				c.ExpireTime = nil
				// The caller may have waited behind a deadline's suspend, and its wish for the memory counts.
				c.DiskOnly = c.DiskOnly && req.DiskOnly
				c.dirty = true
			}
			return c.stayAsleep()
		}
		if err := c.beginSuspend(ctx); err != nil {
			return nil, err
		}
		c.DiskOnly = req.DiskOnly
		if req.ClearDeadline {
			c.holdDeadline()
		}
		return c.ticket(nil)
	}))
}

// ResumeSandbox implements the API's call.
func (t *Transitions) ResumeSandbox(
	ctx context.Context, req *airlockv1.ResumeSandboxRequest,
) (*airlockv1.Sandbox, error) {
	if req.AddDeadline && req.MinTtl == nil {
		return nil, apierr.Invalid.New("add_deadline needs min_ttl, which says how far away the deadline is")
	}
	resume := func(c *change, full []string) (*fleetv1.Ticket, error) {
		ticket, err := t.planResume(ctx, c, req, full)
		if err != nil {
			return nil, err
		}
		if req.MinTtl != nil && (c.ExpireTime != nil || req.AddDeadline) {
			c.extendDeadline(req.MinTtl.AsDuration())
		}
		return ticket, nil
	}
	if !req.BootFromDisk && req.MinTtl == nil {
		return answer(t.requestQuickly(ctx, req, req.Id, lifecycle.Paused, lifecycle.Resume, resume))
	}
	row, err := t.request(ctx, req, req.Id, resume)
	if err == nil && row.State == lifecycle.Running && row.PolicyVersion > row.EnforcedVersion {
		t.enforcer.announceDeadline(ctx, row.TenantID, row.ID)
	}
	return answer(row, err)
}

func (t *Transitions) planResume(
	ctx context.Context, c *change, req *airlockv1.ResumeSandboxRequest, full []string,
) (*fleetv1.Ticket, error) {
	if req.BootFromDisk && lifecycle.Placed(c.State) {
		return nil, apierr.WrongState.New(
			"sandbox %s is %s; only a suspended one can be booted from its disk", c.ID, c.State)
	}
	if c.State == lifecycle.Lost && req.MinTtl != nil {
		return nothingToDo() // Its deadline can still be moved, so that it is there when its worker returns.
	}
	fromDisk := req.BootFromDisk ||
		req.BootFromDiskIf == airlockv1.ResumeSandboxRequest_SUSPENDED ||
		req.BootFromDiskIf == airlockv1.ResumeSandboxRequest_DISK_ONLY && c.DiskOnly
	return c.beginResume(ctx, t.view, fromDisk, full)
}

// stayAsleep calls off the resume that a move or a recovery may be about to make.
func (c *change) stayAsleep() (*fleetv1.Ticket, error) {
	if c.WantsResume {
		c.WantsResume = false
		c.wantSize(shape.Shape{})
	}
	return nothingToDo()
}

func (c *change) beginSuspend(ctx context.Context) error {
	if c.PendingCaptureID != nil {
		return errBusy
	}
	if err := c.apply(ctx, lifecycle.Suspend, nil); err != nil {
		return err
	}
	return c.beginCapture(ctx)
}

func (c *change) beginResume(
	ctx context.Context, view *fleet.View, fromDisk bool, full []string,
) (*fleetv1.Ticket, error) {
	if c.State == lifecycle.Running {
		return nothingToDo()
	}
	if c.State == lifecycle.Suspended && owesResize(c.Sandbox) {
		return c.ticket(c.beginRestart(ctx, view, wantedSize(c.Sandbox), full))
	}
	if err := c.apply(ctx, lifecycle.Resume, nil); err != nil {
		return nil, err
	}
	if c.PriorState == lifecycle.Paused {
		return c.ticket(nil)
	}
	capture, err := c.q.CaptureGet(ctx, *c.StoredCaptureID)
	if err != nil {
		return nil, err
	}
	// It may rest at a snapshot from before a resize.
	fromDisk = fromDisk || !fitsMemory(ShapeOfCapture(capture), shapeOfRow(c.Sandbox))
	// Or at a checkpoint or a snapshot from before a commit.
	committed, err := c.commitAfter(ctx, capture)
	if err != nil {
		return nil, err
	}
	fromDisk = fromDisk || committed != ""
	if fromDisk {
		c.Epoch++
	}
	return c.ticket(c.placeAgain(view, fleet.Need{Shape: shapeOfRow(c.Sandbox), Capture: &capture, FromDisk: fromDisk},
		full))
}
