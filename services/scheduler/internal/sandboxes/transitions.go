package sandboxes

import (
	"context"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// Transitions begins the changes of state that callers ask for, and waits for them.
type Transitions struct {
	db     *database.DB
	view   *fleet.View
	driver *Driver
}

// PauseSandbox implements the API's call.
func (t *Transitions) PauseSandbox(ctx context.Context, req *airlockv1.PauseSandboxRequest) (*airlockv1.Sandbox, error) {
	pause := func(c *change, _ []string) (*fleetv1.Ticket, error) {
		if c.State == lifecycle.Paused || c.State == lifecycle.Suspended {
			return c.stayAsleep()
		}
		return c.ticket(c.apply(ctx, lifecycle.Pause, nil))
	}
	return answer(t.requestQuickly(ctx, req, req.Id, lifecycle.Running, lifecycle.Pause, pause))
}

// SuspendSandbox implements the API's call.
func (t *Transitions) SuspendSandbox(ctx context.Context, req *airlockv1.SuspendSandboxRequest) (*airlockv1.Sandbox, error) {
	return answer(t.request(ctx, req, req.Id, func(c *change, _ []string) (*fleetv1.Ticket, error) {
		if c.State == lifecycle.Suspended {
			return c.stayAsleep()
		}
		return c.ticket(c.beginSuspend(ctx))
	}))
}

// ResumeSandbox implements the API's call.
func (t *Transitions) ResumeSandbox(ctx context.Context, req *airlockv1.ResumeSandboxRequest) (*airlockv1.Sandbox, error) {
	resume := func(c *change, full []string) (*fleetv1.Ticket, error) {
		if req.BootFromDisk && lifecycle.Placed(c.State) {
			return nil, apierr.WrongState.New(
				"sandbox %s is %s; only a suspended one can be booted from its disk", c.ID, c.State)
		}
		return c.beginResume(ctx, t.view, req.BootFromDisk, full)
	}
	if req.BootFromDisk {
		return answer(t.request(ctx, req, req.Id, resume))
	}
	return answer(t.requestQuickly(ctx, req, req.Id, lifecycle.Paused, lifecycle.Resume, resume))
}

// DeleteSandbox implements the API's call.
func (t *Transitions) DeleteSandbox(ctx context.Context, req *airlockv1.DeleteSandboxRequest) (*emptypb.Empty, error) {
	resp := new(emptypb.Empty)
	err := t.db.Once(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		row, err := FindAndLock(ctx, q, req.Id)
		if err != nil || row.State == lifecycle.Deleting {
			return &emptypb.Empty{}, err
		}
		c := newChange(q, row)
		if err := c.apply(ctx, lifecycle.Delete, nil); err != nil {
			return nil, err
		}
		return &emptypb.Empty{}, c.save(ctx)
	})
	if err != nil {
		return nil, err
	}
	row, err := Find(ctx, t.db.Queries, req.Id)
	if apierr.NoSandbox.Has(err) {
		return resp, nil
	}
	if err != nil {
		return nil, err
	}
	_, err = t.driver.drive(ctx, row).Wait(ctx)
	return resp, err
}

// stayAsleep calls off the resume that a move or a recovery may be about to make.
func (c *change) stayAsleep() (*fleetv1.Ticket, error) {
	if c.WantsResume {
		c.WantsResume = false
		c.dirty = true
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

func (c *change) beginResume(ctx context.Context, view *fleet.View, fromDisk bool, full []string) (*fleetv1.Ticket, error) {
	if c.State == lifecycle.Running {
		return nothingToDo()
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
	if fromDisk {
		c.Epoch++
	}
	return c.ticket(c.placeAgain(view, fleet.Need{Shape: shapeOfRow(c.Sandbox), Capture: &capture, FromDisk: fromDisk}, full))
}
