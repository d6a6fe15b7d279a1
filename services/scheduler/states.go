package scheduler

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

func answer(row db.Sandbox, err error) (*airlockv1.Sandbox, error) {
	if err != nil {
		return nil, err
	}
	return toProto(row)
}

// nothingToDo is the ticket of a call that finds its sandbox as it wants it.
func nothingToDo() (*fleetv1.Ticket, error) { return new(fleetv1.Ticket), nil }

func (c *change) ticket(err error) (*fleetv1.Ticket, error) {
	return &fleetv1.Ticket{Step: c.Step}, err
}

func (s *scheduler) PauseSandbox(ctx context.Context, req *airlockv1.PauseSandboxRequest) (*airlockv1.Sandbox, error) {
	return answer(s.quickly(ctx, req, req.Id, lifecycle.Running, lifecycle.Pause, func(c *change, _ []string) (*fleetv1.Ticket, error) {
		if c.State == lifecycle.Paused || c.State == lifecycle.Suspended {
			return nothingToDo()
		}
		return c.ticket(c.apply(ctx, lifecycle.Pause, nil))
	}))
}

func (s *scheduler) SuspendSandbox(ctx context.Context, req *airlockv1.SuspendSandboxRequest) (*airlockv1.Sandbox, error) {
	return answer(s.request(ctx, req, req.Id, func(c *change, _ []string) (*fleetv1.Ticket, error) {
		if c.State == lifecycle.Suspended {
			return nothingToDo()
		}
		return c.ticket(c.beginSuspend(ctx))
	}))
}

func (c *change) beginSuspend(ctx context.Context) error {
	if c.CaptureID != nil {
		return errBusy
	}
	if err := c.apply(ctx, lifecycle.Suspend, nil); err != nil {
		return err
	}
	return c.beginCapture(ctx)
}

func (s *scheduler) ResumeSandbox(ctx context.Context, req *airlockv1.ResumeSandboxRequest) (*airlockv1.Sandbox, error) {
	resume := func(c *change, full []string) (*fleetv1.Ticket, error) {
		if req.BootFromDisk && lifecycle.Placed(c.State) {
			return nil, apierr.WrongState.New("sandbox %s is %s; only a suspended one can be booted from its disk", c.ID, c.State)
		}
		return s.planResume(ctx, c, req.BootFromDisk, full)
	}
	if req.BootFromDisk {
		return answer(s.request(ctx, req, req.Id, resume))
	}
	return answer(s.quickly(ctx, req, req.Id, lifecycle.Paused, lifecycle.Resume, resume))
}

func (s *scheduler) planResume(ctx context.Context, c *change, fromDisk bool, full []string) (*fleetv1.Ticket, error) {
	if c.State == lifecycle.Running {
		return nothingToDo()
	}
	err := c.apply(ctx, lifecycle.Resume, nil)
	if err != nil || c.PriorState == lifecycle.Paused {
		return c.ticket(err)
	}
	image, err := c.q.ImageGet(ctx, *c.ImageID)
	if err != nil {
		return nil, err
	}
	return c.ticket(s.placeAnew(c, image, fromDisk, full))
}

// placeAnew gives a sandbox its next generation, on a worker that can load an image.
func (s *scheduler) placeAnew(c *change, image db.Image, fromDisk bool, full []string) error {
	n := need{shape: shapeOfRow(c.Sandbox), image: &image, fromDisk: fromDisk}
	if lifecycle.Placed(c.was.State) {
		n.staysOn = c.Worker
	}
	candidates, err := s.fleet.candidates(n)
	if err != nil {
		return err
	}
	if len(full) >= min(len(candidates), maxPlacementTries) {
		return errNoRoom(n.shape)
	}
	best := candidates[slices.IndexFunc(candidates, func(w candidate) bool { return !slices.Contains(full, w.name) })]
	c.Worker, c.Vmm, c.Emulated, c.Generation, c.LoadID, c.FromDisk = best.name, best.vmm, best.emulated, c.Step, &image.ID, fromDisk
	if fromDisk || c.State == lifecycle.RollingBack {
		c.Epoch++
	}
	s.fleet.placed(best.name, n)
	return nil
}

// errUnchecked makes a rollback have its snapshot fetched before it begins.
var errUnchecked = errors.New("the snapshot has not been checked")

func (s *scheduler) RollbackSandbox(ctx context.Context, req *airlockv1.RollbackSandboxRequest) (*airlockv1.Sandbox, error) {
	var before db.Sandbox
	var image db.Image
	var checked bool
	rollBack := func(c *change, full []string) (*fleetv1.Ticket, error) {
		found, err := findSnapshot(ctx, c.q, req.Snapshot)
		checked = checked && found.Image.ID == image.ID
		switch before, image = c.was, found.Image; {
		case err != nil:
			return nil, err
		case shapeOfImage(image) != shapeOfRow(c.Sandbox):
			return nil, apierr.Invalid.New("the snapshot is of %s, and the sandbox is %s; create a new sandbox from it instead", shapeOfImage(image), shapeOfRow(c.Sandbox))
		case c.CaptureID != nil:
			return nil, errBusy
		case image.Digest == "":
			return nil, errNotStored(req.Snapshot)
		case lifecycle.Placed(c.State) && !checked && s.fleet.hears(c.Worker):
			return nil, errUnchecked
		case lifecycle.Placed(c.State):
			c.ImageID = &image.ID
		}
		if err := c.apply(ctx, lifecycle.RollBack, nil); err != nil {
			return nil, err
		}
		return c.ticket(s.placeAnew(c, image, req.BootFromDisk, full))
	}
	row, err := s.request(ctx, req, req.Id, rollBack)
	for errors.Is(err, errUnchecked) {
		// A damaged snapshot must not cost the sandbox its present.
		status, unanswered := s.insist(ctx, stayOf(before), &fleetv1.Order{Action: &fleetv1.Order_Fetch{Fetch: refOf(image)}})
		if err := cmp.Or(unanswered, apierr.FromProblem(status.GetProblem())); err != nil && !ended(status) {
			return nil, err
		}
		checked = true
		row, err = s.request(ctx, req, req.Id, rollBack)
	}
	// Gateways may still know the way to the old VM.
	if err == nil && row.Worker != before.Worker && lifecycle.Placed(before.State) && s.fleet.hears(before.Worker) {
		if _, err = s.clear(stayOf(before), false).await(ctx); err != nil {
			err = apierr.Interrupted.New("sandbox %s is rolled back, but worker %s has not yet ended its old VM; try again with the same idempotency key", row.ID, before.Worker)
		}
	}
	return answer(row, err)
}
