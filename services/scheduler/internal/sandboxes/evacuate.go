package sandboxes

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/jobs"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// Evacuate is MoveAll for a worker that is about to stop, and so keeps no sandbox
// for want of room elsewhere. ResumeWaiting starts those that ran.
func (m *Mover) Evacuate(ctx context.Context, worker string) error {
	rows, err := m.db.SandboxListForWorker(ctx, worker)
	if err != nil {
		return err
	}
	var group errgroup.Group
	group.SetLimit(maxVacating)
	for _, row := range rows {
		group.Go(jobs.Recovering(ctx, func() error { return m.evacuate(AsTenant(ctx, row.TenantID), worker, row.ID) }))
	}
	unmoved := group.Wait()
	disks, err := m.storeDisks(ctx, worker)
	if len(disks) > 0 {
		err = apierr.FromProblem(disks[0].Problem)
	}
	return errors.Join(unmoved, err)
}

func (m *Mover) evacuate(ctx context.Context, from, id string) error {
	req := &airlockv1.SuspendSandboxRequest{Id: id}
	_, err := m.transitions.request(ctx, req, id, func(c *change, _ []string) (*fleetv1.Ticket, error) {
		if c.Worker != from || !lifecycle.Placed(c.State) {
			return nothingToDo()
		}
		c.WantsResume = c.State == lifecycle.Running
		return c.ticket(c.beginSuspend(ctx))
	})
	if apierr.NoSandbox.Has(err) {
		return nil
	}
	return err
}
