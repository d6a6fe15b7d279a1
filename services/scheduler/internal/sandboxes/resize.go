package sandboxes

import (
	"cmp"
	"context"
	"errors"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
	"github.com/airlock/airlock/services/scheduler/internal/templates"
)

var (
	// errMustRun has a sandbox woken, since only a guest that runs can write or grow its disk.
	errMustRun = errors.New("the sandbox must run first")
	// errMustGrow has a disk grown before its new size is recorded.
	errMustGrow = errors.New("the disk has not been grown")
)

// resizer changes sandboxes' sizes.
//
// A new size with a restart goes by way of a suspend. So the sandbox can move, and if it does not boot
// at that size, it can still carry on as it was. The size is recorded with the suspend, and whatever
// wakes the sandbox next tries it once: this call, a use of the sandbox, or any scheduler.
type resizer struct {
	db          *database.DB
	view        *fleet.View
	driver      *Driver
	transitions *Transitions
	restarter   *Restarter
	mover       *Mover
}

// resize is what one call has done so far.
type resize struct {
	req     *airlockv1.ResizeSandboxRequest
	sandbox db.Sandbox
	// grown is the placement whose disk has the new size.
	grown fleet.Placement
	// suspended is set once the call has suspended the sandbox.
	suspended bool
	// wokenFrom is the state from which the call has woken it, if it has.
	wokenFrom lifecycle.State
}

func (r *resizer) ResizeSandbox(ctx context.Context, req *airlockv1.ResizeSandboxRequest) (*airlockv1.Sandbox, error) {
	if req.Cpus == nil && req.MemoryMib == nil && req.DiskMib == nil {
		return nil, apierr.Invalid.New("give the CPUs, the memory or the disk that the sandbox is to have")
	}
	call := &resize{req: req}
	// The steps on the way have no idempotency key, which stands for the last alone.
	own := AsTenant(ctx, tenantOf(ctx))
	for range maxResizeSteps {
		row, err := r.restarter.request(ctx, req, req.Id, func(c *change, full []string) (*fleetv1.Ticket, error) {
			return call.plan(ctx, c, r.view, full)
		})
		switch {
		case errors.Is(err, errMustRun):
			call.wokenFrom = cmp.Or(call.wokenFrom, call.sandbox.State)
			_, err = r.transitions.ResumeSandbox(own, &airlockv1.ResumeSandboxRequest{Id: req.Id})
		case errors.Is(err, errMustGrow):
			err = r.grow(ctx, call)
		case errors.Is(err, errMustLeave):
			err = r.suspend(own, call)
		case err == nil:
			return describe(row)
		}
		if err != nil {
			r.undo(own, call)
			return nil, err
		}
	}
	r.undo(own, call)
	return nil, apierr.Unavailable.New("other calls kept waking or suspending sandbox %s; try again", req.Id)
}

// maxResizeSteps bounds the tries at a sandbox that others keep changing.
const maxResizeSteps = 16

// suspend records the wanted size too. It does nothing to a sandbox that no longer runs.
func (r *resizer) suspend(ctx context.Context, call *resize) error {
	_, err := r.transitions.request(ctx, call.req, call.req.Id, func(c *change, _ []string) (*fleetv1.Ticket, error) {
		if c.State != lifecycle.Running {
			return nothingToDo()
		}
		if err := c.beginSuspend(ctx); err != nil {
			return nil, err
		}
		call.suspended = true
		c.WantsResume = true
		c.wantSize(templates.Resize(shapeOfRow(c.Sandbox), call.req))
		return c.ticket(nil)
	})
	return err
}

// undo puts a sandbox back into the state in which a resize that has failed found it.
// If that fails too, the sandbox is still whole, and the caller has the first error.
func (r *resizer) undo(ctx context.Context, call *resize) {
	if ctx.Err() != nil {
		return // The caller has left, and what is recorded is seen through.
	}
	if call.suspended {
		row, err := r.driver.updateAny(ctx, call.sandbox, func(_ context.Context, c *change) error {
			c.wantSize(shape.Shape{})
			return nil
		})
		if err == nil && row.WantsResume {
			_, _ = r.mover.resume(ctx, row).Wait(ctx)
		}
	}
	switch call.wokenFrom {
	case lifecycle.Paused:
		_, _ = r.transitions.PauseSandbox(ctx, &airlockv1.PauseSandboxRequest{Id: call.req.Id})
	case lifecycle.Suspended:
		_, _ = r.transitions.SuspendSandbox(ctx, &airlockv1.SuspendSandboxRequest{Id: call.req.Id})
	default:
	}
}

func owesResize(row db.Sandbox) bool { return row.WantsResume && row.WantedCpus > 0 }

func (c *change) wantSize(size shape.Shape) {
	c.WantedCpus = size.CPUs
	c.WantedMemoryMib = size.MemoryMiB
	c.WantedDiskMib = size.DiskMiB
	c.dirty = true
}

func wantedSize(row db.Sandbox) shape.Shape {
	size := shapeOfRow(row)
	size.CPUs = row.WantedCpus
	size.MemoryMiB = row.WantedMemoryMib
	size.DiskMiB = row.WantedDiskMib
	return size
}

func (call *resize) plan(ctx context.Context, c *change, view *fleet.View, full []string) (*fleetv1.Ticket, error) {
	call.sandbox = c.was
	was := shapeOfRow(c.Sandbox)
	size := templates.Resize(was, call.req)
	switch {
	case size.DiskMiB < was.DiskMiB:
		return nil, errShrink(was)
	case call.suspended && size == was: // Another has seen it through.
		return nothingToDo()
	case call.suspended && lifecycle.Placed(c.State):
		return nil, apierr.StartFailed.New("sandbox %s did not start at that size, and carries on as it was", c.ID)
	case call.req.Restart && size == was:
		return c.ticket(c.beginRestart(ctx, view, size, full))
	case size == was:
		return nothingToDo()
	case !call.req.Restart && !fitsMemory(was, size):
		return nil, apierr.WrongState.New(
			"CPUs and memory cannot change while sandbox %s runs; add --restart (restart in the API)", c.ID)
	case c.State == lifecycle.Lost, c.State == lifecycle.Failed && !call.req.Restart:
		return nil, unusable(c.Sandbox)
	}
	if size.DiskMiB > was.DiskMiB {
		if err := c.q.VersionCheckQuota(ctx, c.TenantID); err != nil {
			return nil, err
		}
	}
	if !call.req.Restart {
		return call.planGrowth(c, view, size)
	}
	if !lifecycle.Placed(c.State) {
		c.Restarts = 0
		return c.ticket(c.beginRestart(ctx, view, size, full))
	}
	if err := c.checkQuota(ctx, size); err != nil {
		return nil, err
	}
	if err := c.checkRoomFor(ctx, view, size); err != nil {
		return nil, err
	}
	if c.State != lifecycle.Running {
		return nil, errMustRun
	}
	return nil, errMustLeave
}

func errShrink(was shape.Shape) error {
	return apierr.Invalid.New("a disk can only grow, and this one has %d MiB", was.DiskMiB)
}

// fitsMemory reports whether memory that was saved at one size can be restored at another.
func fitsMemory(saved, size shape.Shape) bool {
	return saved.CPUs == size.CPUs && saved.MemoryMiB == size.MemoryMiB
}

func (call *resize) planGrowth(c *change, view *fleet.View, size shape.Shape) (*fleetv1.Ticket, error) {
	if call.grown == placementOf(c.Sandbox) {
		c.setSize(size)
		return nothingToDo()
	}
	if beat, _ := view.LastBeat(c.Worker); lifecycle.Placed(c.State) && beat != nil && beat.Capacity.GetDiskMib() < size.DiskMiB {
		return nil, apierr.NoCapacity.New("worker %s has room for a disk of %d MiB; ask for less, "+
			"or add --restart, which can move the sandbox", c.Worker, beat.Capacity.GetDiskMib())
	}
	if c.State != lifecycle.Running {
		return nil, errMustRun
	}
	return nil, errMustGrow
}

// grow comes before the record, so that the record never promises more than the guest has.
func (r *resizer) grow(ctx context.Context, call *resize) error {
	row, want := call.sandbox, call.req.GetDiskMib()
	order := &fleetv1.Order{Action: &fleetv1.Order_Grow_{Grow: &fleetv1.Order_Grow{DiskMib: want}}}
	status, err := r.driver.send(ctx, row, order)
	switch {
	case err != nil:
		return err
	case status.DiskMib >= want:
		call.grown = placementOf(row)
	case agrees(lifecycle.Running, status):
		return apierr.WrongState.New("worker %s runs a release that cannot grow a disk", row.Worker)
	default:
		_, err = r.driver.align(ctx, row).Wait(ctx) // The VM is not as the record had it.
	}
	return err
}

func (c *change) setSize(size shape.Shape) {
	c.Cpus = size.CPUs
	c.MemoryMib = size.MemoryMiB
	c.DiskMib = size.DiskMiB
	c.dirty = true
}

// checkQuota is for a sandbox that is to have another size. One that keeps its own is left to the trigger.
func (c *change) checkQuota(ctx context.Context, size shape.Shape) error {
	if fitsMemory(shapeOfRow(c.Sandbox), size) {
		return nil
	}
	return c.q.SandboxCheckQuota(ctx, db.SandboxCheckQuotaParams{
		ID: c.ID, TenantID: c.TenantID, Cpus: size.CPUs, MemoryMib: size.MemoryMiB,
	})
}

// checkRoomFor fails unless the sandbox's worker, or another, seems to have room for it at a size.
func (c *change) checkRoomFor(ctx context.Context, view *fleet.View, size shape.Shape) error {
	w, err := c.q.WorkerGet(ctx, c.Worker)
	if err != nil {
		return err
	}
	n := fleet.Need{Shape: size, Capture: new(db.Capture), FromDisk: true, Grows: size.DiskMiB > c.DiskMib}
	candidates, err := view.Candidates(n)
	if err != nil {
		return err
	}
	fitsHere := w.UsedCpus-c.Cpus+size.CPUs <= w.Cpus && w.UsedMemoryMib-c.MemoryMib+size.MemoryMiB <= w.MemoryMib
	for _, candidate := range candidates {
		if candidate.HasRoom || candidate.Name == w.Name && fitsHere {
			return nil
		}
	}
	return fleet.ErrNoRoom(size)
}
