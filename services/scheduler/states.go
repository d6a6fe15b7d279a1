package scheduler

import (
	"context"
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

// stayAsleep is that for a sandbox that a move or a recovery may be about to resume.
func (c *change) stayAsleep() (*fleetv1.Ticket, error) {
	c.WantsResume, c.dirty = false, c.WantsResume
	return nothingToDo()
}

func (c *change) ticket(err error) (*fleetv1.Ticket, error) {
	return &fleetv1.Ticket{Step: c.Step}, err
}

func (s *scheduler) PauseSandbox(ctx context.Context, req *airlockv1.PauseSandboxRequest) (*airlockv1.Sandbox, error) {
	return answer(s.quickly(ctx, req, req.Id, lifecycle.Running, lifecycle.Pause, func(c *change, _ []string) (*fleetv1.Ticket, error) {
		if c.State == lifecycle.Paused || c.State == lifecycle.Suspended {
			return c.stayAsleep()
		}
		return c.ticket(c.apply(ctx, lifecycle.Pause, nil))
	}))
}

func (s *scheduler) SuspendSandbox(ctx context.Context, req *airlockv1.SuspendSandboxRequest) (*airlockv1.Sandbox, error) {
	return answer(s.request(ctx, req, req.Id, func(c *change, _ []string) (*fleetv1.Ticket, error) {
		if c.State == lifecycle.Suspended {
			return c.stayAsleep()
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
	if n.staysOn != "" && best.name != n.staysOn {
		return errMustLeave
	}
	c.Worker, c.Vmm, c.Emulated, c.LoadID, c.FromDisk = best.name, best.vmm, best.emulated, &image.ID, fromDisk
	c.setGeneration(c.Step)
	if fromDisk || c.State == lifecycle.RollingBack {
		c.Epoch++
	}
	s.fleet.placed(best.name, n)
	return nil
}
