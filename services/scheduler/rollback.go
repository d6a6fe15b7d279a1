package scheduler

import (
	"cmp"
	"context"
	"errors"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

var (
	// errUnchecked makes a rollback have its snapshot fetched before it begins.
	errUnchecked = errors.New("the snapshot has not been checked")
	// errMustLeave makes it suspend the sandbox first, so that there are never two VMs.
	errMustLeave = errors.New("the sandbox's worker cannot load the snapshot")
)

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
		case c.State == lifecycle.Lost:
			return nil, apierr.WrongState.New("sandbox %s is lost, and its VM may still run; create a new one from the snapshot, or ask the operator to remove worker %s", c.ID, c.Worker)
		case lifecycle.Placed(c.State) && !checked:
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
	for errors.Is(err, errUnchecked) || errors.Is(err, errMustLeave) {
		if errors.Is(err, errMustLeave) {
			if err := s.putAway(asTenant(ctx, before.TenantID), before.ID); err != nil {
				return nil, err
			}
			row, err = s.request(ctx, req, req.Id, rollBack)
			continue
		}
		// A damaged snapshot must not cost the sandbox its present.
		status, unanswered := s.insist(ctx, stayOf(before), &fleetv1.Order{Action: &fleetv1.Order_Fetch{Fetch: refOf(image)}})
		if err := cmp.Or(unanswered, apierr.FromProblem(status.GetProblem())); err != nil && !ended(status) {
			return nil, err
		}
		checked = true
		row, err = s.request(ctx, req, req.Id, rollBack)
	}
	return answer(row, err)
}
