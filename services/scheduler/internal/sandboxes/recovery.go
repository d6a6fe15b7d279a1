package sandboxes

import (
	"context"
	"fmt"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// Recovery sees to the sandboxes of workers that are lost.
type Recovery struct {
	db   *database.DB
	view *fleet.View
}

// RecoverAll recovers each of a lost worker's sandboxes elsewhere, or marks it lost.
func (r *Recovery) RecoverAll(ctx context.Context, worker string) error {
	listing, cancel := context.WithTimeout(ctx, database.QueryDeadline)
	defer cancel()
	rows, err := r.db.SandboxListStranded(listing, worker)
	if err != nil {
		return err
	}
	for _, row := range rows {
		if _, err := (records{r.db}).update(ctx, row, r.recoverOne); err != nil {
			return err
		}
	}
	return nil
}

// recoverOne locks the worker's row, so that none of its reports gets a lease meanwhile.
func (r *Recovery) recoverOne(ctx context.Context, c *change) error {
	w, err := c.q.WorkerLock(ctx, c.Worker)
	if err != nil || !w.Lost {
		return err
	}
	// One that was removed by force may still have a lease, and its sandboxes are only lost until that has ended.
	if w.Removed {
		over, err := c.q.WorkerIsOverdue(ctx, c.Worker)
		if err != nil {
			return err
		}
		if !over {
			return c.loseIfAtRest(ctx)
		}
	}
	why := c.errWorkerLost()
	loading := c.LoadingCaptureID != nil
	switch {
	case c.State == lifecycle.Deleting && c.PendingCaptureID != nil && !w.Removed:
		return nil // Its volumes are committed when the worker returns.
	case c.State == lifecycle.Deleting:
		return c.apply(ctx, lifecycle.Finish, nil)
	case replacesVM(c.Sandbox) && !w.Removed:
		return nil // Its old VM may still run. It is rolled back when the worker returns.
	case startsAgain(c.Sandbox), c.State == lifecycle.RollingBack:
		return c.apply(ctx, lifecycle.GiveUp, why) // If its VM has started, that is held.
	case c.CheckpointMillis > 0 && c.StoredCaptureID != nil && !loading:
		capture, err := c.q.CaptureGet(ctx, *c.StoredCaptureID)
		if err != nil {
			return err
		}
		// With nowhere to go, it may as well wait for its worker and lose nothing.
		if w.Removed || c.claimRoom(ctx, r.view, capture) == nil {
			return c.recoverFromCheckpoint(ctx)
		}
	}
	if loading {
		c.StoredCaptureID = nil // Which VM it has, and whether that is under the lease, is not known.
	}
	if c.State != lifecycle.Lost {
		if err := c.apply(ctx, lifecycle.Lose, why); err != nil {
			return err
		}
	}
	if !w.Removed {
		return nil
	}
	c.FailureReason = fmt.Sprintf("its worker %s was lost, and has been removed", c.Worker)
	return c.apply(ctx, lifecycle.Die, nil)
}

func (c *change) errWorkerLost() error {
	return apierr.SandboxEnded.New("worker %s, which had sandbox %s, is lost", c.Worker, c.ID)
}

func (c *change) loseIfAtRest(ctx context.Context) error {
	if c.State != lifecycle.Running && c.State != lifecycle.Paused {
		return nil
	}
	return c.apply(ctx, lifecycle.Lose, c.errWorkerLost())
}

// recoverFromCheckpoint suspends a sandbox whose VM is gone at its last checkpoint,
// from which it runs again if it did before.
func (c *change) recoverFromCheckpoint(ctx context.Context) error {
	capture, err := c.q.CaptureGet(ctx, *c.StoredCaptureID)
	if err != nil {
		return err
	}
	c.RecoveredFrom = &capture.CreateTime
	c.Epoch++
	if c.State == lifecycle.Running || c.State == lifecycle.Restarting ||
		c.State == lifecycle.Lost && c.PriorState == lifecycle.Running {
		c.WantsResume = true
	}
	why := apierr.SandboxEnded.New("the VM of sandbox %s was lost; it is back at its last checkpoint", c.ID)
	return c.apply(ctx, lifecycle.Recover, why)
}
