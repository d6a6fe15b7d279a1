package sandboxes

import (
	"context"
	"errors"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// errUnchecked has a rollback's snapshot fetched before the rollback begins.
var errUnchecked = errors.New("the snapshot has not been checked")

// rollbacks returns sandboxes to snapshots.
type rollbacks struct {
	view        *fleet.View
	orders      *fleet.Orders
	transitions *Transitions
	mover       *Mover
}

// rollback is what one call has found out so far.
type rollback struct {
	req     *airlockv1.RollbackSandboxRequest
	sandbox db.Sandbox
	capture db.Capture
	// checked is the id of the capture that the sandbox's worker has fetched.
	checked int64
}

func (r *rollbacks) RollbackSandbox(
	ctx context.Context, req *airlockv1.RollbackSandboxRequest,
) (*airlockv1.Sandbox, error) {
	call := &rollback{req: req}
	suspended := false
	for {
		row, err := r.transitions.request(ctx, req, req.Id, func(c *change, full []string) (*fleetv1.Ticket, error) {
			return c.ticket(call.begin(ctx, c, r.view, full))
		})
		switch {
		case errors.Is(err, errUnchecked):
			err = r.fetch(ctx, call)
		case errors.Is(err, errMustLeave):
			err = r.mover.vacate(AsTenant(ctx, call.sandbox.TenantID), call.sandbox.ID)
			suspended = true
		case suspended:
			return answer(row, apierr.Partly(err))
		default:
			return answer(row, err)
		}
		if err != nil {
			return nil, err
		}
	}
}

// fetch checks the snapshot, since a damaged one must not cost the sandbox its present.
func (r *rollbacks) fetch(ctx context.Context, call *rollback) error {
	order := &fleetv1.Order{Action: &fleetv1.Order_Fetch{Fetch: refOf(call.capture)}}
	status, err := r.orders.SendUntilAnswered(ctx, placementOf(call.sandbox), order)
	if err != nil {
		return err
	}
	if status.Problem != nil && !ended(status) {
		return apierr.FromProblem(status.Problem)
	}
	call.checked = call.capture.ID
	return nil
}

func (call *rollback) begin(ctx context.Context, c *change, view *fleet.View, full []string) error {
	found, err := FindSnapshot(ctx, c.q, call.req.Snapshot)
	if err != nil {
		return err
	}
	call.sandbox = c.was
	call.capture = found.Capture
	n := fleet.Need{Shape: shapeOfRow(c.Sandbox), Capture: &found.Capture, FromDisk: call.req.BootFromDisk}
	saved := ShapeOfCapture(found.Capture)
	if c.PendingCaptureID != nil {
		return errBusy
	}
	if err := c.checkVolumesRollBack(ctx, call.req, found.Capture); err != nil {
		return err
	}
	switch {
	case saved.Template != n.Shape.Template || saved.DiskMiB > n.Shape.DiskMiB:
		return apierr.Invalid.New("the snapshot is of %s, and the sandbox is %s; create a new sandbox from it instead",
			saved, n.Shape)
	case !n.FromDisk && !fitsMemory(saved, n.Shape):
		return apierr.Invalid.New("the snapshot is of %s, and the sandbox is %s; "+
			"create a new sandbox from it instead, or add --boot-from-disk", saved, n.Shape)
	case found.Capture.Digest == "":
		return ErrNotStored(call.req.Snapshot)
	case c.State == lifecycle.Lost:
		return apierr.WrongState.New("sandbox %s is lost, and its VM may still run; "+
			"create a new one from the snapshot, or ask the operator to remove worker %s", c.ID, c.Worker)
	case lifecycle.Placed(c.State) && call.checked != found.Capture.ID:
		return errUnchecked
	case lifecycle.Placed(c.State):
		c.StoredCaptureID = &found.Capture.ID
		n.StaysOn = c.Worker
	}
	if err := c.apply(ctx, lifecycle.RollBack, nil); err != nil {
		return err
	}
	c.Epoch++
	return c.placeAgain(view, n, full)
}
