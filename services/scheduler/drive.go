package scheduler

import (
	"cmp"
	"context"
	"encoding/json"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// drive sees a busy sandbox's change through, and gives the row as it then is.
func (s *scheduler) drive(ctx context.Context, row db.Sandbox) job {
	return s.once(ctx, "drive", stayOf(row), row.Step, func(ctx context.Context) (db.Sandbox, error) {
		switch {
		case row.State == lifecycle.Deleting:
			return s.driveDelete(ctx, row)
		case row.State == lifecycle.Suspending:
			return s.driveSuspend(ctx, row)
		case row.State == lifecycle.Pausing, row.State == lifecycle.Resuming && row.PriorState == lifecycle.Paused:
			status, err := s.insist(ctx, stayOf(row), holdOrder(row))
			return s.conclude(ctx, row, status, err, s.finish)
		default:
			return s.driveStart(ctx, row)
		}
	})
}

// holdOrder has a VM run or stand still, as the record wants.
func holdOrder(row db.Sandbox) *fleetv1.Order {
	if row.State == lifecycle.Running || row.State == lifecycle.Resuming {
		return &fleetv1.Order{Step: row.Step, Action: &fleetv1.Order_Run_{Run: &fleetv1.Order_Run{}}}
	}
	// Only a caller who asked for a pause would notice the sync.
	pause := &fleetv1.Order_Pause{IfIdleMillis: row.IfIdleMillis, Sync: row.State == lifecycle.Suspending || row.IfIdleMillis > 0}
	return &fleetv1.Order{Step: row.Step, Action: &fleetv1.Order_Pause_{Pause: pause}}
}

func ended(status *fleetv1.SandboxStatus) bool {
	return status != nil && (status.Phase == fleetv1.SandboxStatus_FAILED || status.Phase == fleetv1.SandboxStatus_ABSENT || status.Phase == fleetv1.SandboxStatus_START_FAILED)
}

// conclude finishes a change to a VM that was there, or gives it up, by the worker's answer.
func (s *scheduler) conclude(ctx context.Context, row db.Sandbox, status *fleetv1.SandboxStatus, why error, finish func(context.Context, db.Sandbox) (db.Sandbox, error)) (db.Sandbox, error) {
	// A VM that ends once its snapshot is stored has lost nothing.
	if ended(status) && status.Captured == nil {
		return s.noteEnd(ctx, row, status)
	}
	if why = cmp.Or(why, apierr.FromProblem(status.GetProblem())); why == nil {
		return finish(ctx, row)
	}
	if row.IfIdleMillis > 0 && apierr.WrongState.Has(why) {
		why = nil // It was used just in time.
	}
	row, err := s.update(ctx, row, func(ctx context.Context, c *change) error { return c.apply(ctx, lifecycle.GiveUp, why) })
	// So that it is as it was when its caller hears. Failing that, a report leads here.
	if err == nil && status != nil && (row.State == lifecycle.Running || row.State == lifecycle.Paused) {
		_, _ = s.confirm(ctx, row).await(ctx)
	}
	return row, err
}

func agrees(state lifecycle.State, status *fleetv1.SandboxStatus) bool {
	return state == lifecycle.Running && status.GetPhase() == fleetv1.SandboxStatus_RUNNING && !status.Held ||
		state == lifecycle.Paused && status.GetPhase() == fleetv1.SandboxStatus_PAUSED
}

// confirm brings a VM in line with a row that is running or paused.
func (s *scheduler) confirm(ctx context.Context, row db.Sandbox) job {
	return s.once(ctx, "confirm", stayOf(row), row.Step, func(ctx context.Context) (db.Sandbox, error) {
		status, err := s.insist(ctx, stayOf(row), holdOrder(row))
		if ended(status) {
			return s.noteEnd(ctx, row, status)
		}
		if err = cmp.Or(err, apierr.FromProblem(status.GetProblem())); err != nil || agrees(row.State, status) {
			return row, err
		}
		// The worker has had a later step. If the record has not, it is from a backup.
		return s.update(ctx, row, func(_ context.Context, c *change) error {
			c.nextStep()
			return nil
		})
	})
}

// noteEnd records that a VM is gone. If that was not the guest's own doing, and it
// asked for checkpoints, it goes back to its last.
func (s *scheduler) noteEnd(ctx context.Context, row db.Sandbox, status *fleetv1.SandboxStatus) (db.Sandbox, error) {
	reason := cmp.Or(status.GetFailure().GetReason(), "its VM is gone: its worker or host was lost, or it was ended by `airlock down --force`")
	lost := status.GetPhase() != fleetv1.SandboxStatus_FAILED || status.Lost
	after, err := s.update(ctx, row, func(ctx context.Context, c *change) error {
		if !lost || c.CheckpointMillis == 0 || c.ImageID == nil {
			c.FailureReason, c.FailureConsole = reason, status.GetFailure().GetConsole()
			return c.apply(ctx, lifecycle.Die, nil)
		}
		return c.recover(ctx)
	})
	if err == nil && !lifecycle.Placed(after.State) {
		s.clear(ctx, stayOf(row), after.State == lifecycle.Suspended)
	}
	return after, err
}

func (s *scheduler) driveDelete(ctx context.Context, row db.Sandbox) (db.Sandbox, error) {
	if _, err := s.clear(ctx, stayOf(row), false).await(ctx); err != nil {
		return row, apierr.Interrupted.New("worker %s did not answer; sandbox %s will be deleted when it does", row.Worker, row.ID)
	}
	return s.update(ctx, row, func(ctx context.Context, c *change) error { return c.apply(ctx, lifecycle.Finish, nil) })
}

// driveSuspend destroys the VM only once the record has its snapshot.
func (s *scheduler) driveSuspend(ctx context.Context, row db.Sandbox) (db.Sandbox, error) {
	status, why := s.insist(ctx, stayOf(row), holdOrder(row))
	if why == nil && status.Problem == nil && !ended(status) {
		order, err := s.captureOrder(ctx, row)
		if err != nil {
			return row, err
		}
		status, why = s.insist(ctx, stayOf(row), order)
	}
	commit := func(ctx context.Context, c *change) error {
		if c.ImageID = c.CaptureID; c.ExpireSuspends && c.ExpireTime != nil && c.ExpireTime.Before(time.Now()) {
			c.ExpireTime, c.WantsResume = nil, false
		}
		s.fleet.cached(c.Worker, status.Captured.GetRef().GetDigest())
		if err := c.storeCapture(ctx, status.Captured); err != nil {
			return err
		}
		return c.apply(ctx, lifecycle.Finish, nil)
	}
	after, err := s.conclude(ctx, row, status, why, func(ctx context.Context, row db.Sandbox) (db.Sandbox, error) { return s.update(ctx, row, commit) })
	if err == nil && after.State == lifecycle.Suspended {
		_, _ = s.clear(ctx, stayOf(row), true).await(ctx) // Failing that, a report leads here.
	}
	return after, err
}

// replacesVM reports whether a rollback may have begun while its sandbox had a VM.
func replacesVM(row db.Sandbox) bool { return row.ImageID != nil && *row.ImageID == *row.LoadID }

// driveStart starts a VM, from the template or from a snapshot.
func (s *scheduler) driveStart(ctx context.Context, row db.Sandbox) (db.Sandbox, error) {
	start := &fleetv1.Order_Start{Tenant: row.TenantID, Shape: shapeOfRow(row).Proto(), FromDisk: row.FromDisk, Epoch: row.Epoch}
	start.Held = row.LoadID != nil
	if n := len(row.PastGenerations); n > 0 {
		start.Replaces = row.PastGenerations[n-1]
	}
	err := json.Unmarshal(row.Env, &start.Env)
	if err == nil {
		start.Policy, err = s.policyOf(ctx, row)
	}
	if err == nil {
		start.ForBuild, err = s.isForBuild(ctx, row)
	}
	var image db.Image
	if err == nil && row.LoadID != nil {
		image, err = s.image(ctx, *row.LoadID)
		start.Snapshot = refOf(image)
	} else if err == nil && row.TemplateDigest != "" {
		start.Template, _, err = loadTemplate(ctx, s.db, row.TemplateDigest)
	}
	if apierr.NoTemplate.Has(err) {
		return s.update(ctx, row, func(ctx context.Context, c *change) error { return c.apply(ctx, lifecycle.GiveUp, err) })
	}
	if err != nil {
		return row, err
	}
	status, why := s.insist(ctx, stayOf(row), &fleetv1.Order{Step: row.Step, Action: &fleetv1.Order_Start_{Start: start}})
	switch phase := status.GetPhase(); {
	case phase == fleetv1.SandboxStatus_RUNNING && row.LoadID == nil:
		countCreates(map[bool]string{false: "miss", true: "hit"}[status.PoolHit], 1)
		row.PoolHit, row.TemplateDigest = status.PoolHit, status.TemplateDigest
		return s.finish(ctx, row)
	case phase == fleetv1.SandboxStatus_RUNNING, phase == fleetv1.SandboxStatus_PAUSED:
		after, err := s.update(ctx, row, func(ctx context.Context, c *change) error {
			c.PoolHit, c.CheckpointTime, c.FailureReason, c.FailureConsole = status.PoolHit, time.Now(), "", ""
			// A worker knows only the template of the origin, and not one that was made of a snapshot.
			if c.State != lifecycle.Creating || c.TemplateDigest == "" {
				c.TemplateDigest = cmp.Or(image.TemplateDigest, status.TemplateDigest)
			}
			if c.ImageID = nil; c.fencedBy(status) {
				c.ImageID = c.LoadID
			}
			c.clearProblem()
			return c.apply(ctx, lifecycle.Finish, nil)
		})
		if err == nil && start.Held && after.State == lifecycle.Running {
			_, _ = s.confirm(ctx, after).await(ctx) // Failing that, a report leads here.
		}
		return after, err
	case status == nil && row.State == lifecycle.RollingBack && replacesVM(row):
		// Giving up would let it resume elsewhere, while its old VM may still run.
		return row, apierr.Interrupted.New("worker %s did not answer; sandbox %s will be rolled back when it does", row.Worker, row.ID)
	case phase == fleetv1.SandboxStatus_FAILED && row.State == lifecycle.Creating:
		return s.noteEnd(ctx, row, status)
	}
	left := "its snapshot is kept (try again, or as a last resort boot it from its disk)"
	if row.State == lifecycle.Creating {
		left = "nothing of it is left"
	}
	why = cmp.Or(why, apierr.FromProblem(status.GetProblem()),
		apierr.StartFailed.New("the sandbox did not start, and %s: %s", left, cmp.Or(status.GetFailure().GetReason(), "its worker dropped it")))
	// Giving up is safe even if the VM does start: it is blank or held, and the record has it destroyed.
	return s.update(ctx, row, func(ctx context.Context, c *change) error {
		if c.State == lifecycle.RollingBack && replacesVM(c.Sandbox) {
			why = apierr.Partly(why)
		}
		return c.apply(ctx, lifecycle.GiveUp, why)
	})
}
