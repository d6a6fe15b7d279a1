package scheduler

import (
	"context"
	"errors"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// retryAfter spaces the tries at a suspend that no caller asked for.
const retryAfter = time.Minute

// unasked begins a change or a checkpoint, if the sandbox is still as it was seen.
func (s *scheduler) unasked(ctx context.Context, row db.Sandbox, edit func(context.Context, *change) error) {
	s.once(ctx, "unasked", stayOf(row), row.Step, func(ctx context.Context) (db.Sandbox, error) {
		row, err := s.update(ctx, row, edit)
		if err == nil {
			s.carryOn(ctx, row)
		} else if errors.Is(err, errBusy) {
			err = nil
		}
		return row, err
	})
}

// carryOn starts the work that a row calls for.
func (s *scheduler) carryOn(ctx context.Context, row db.Sandbox) {
	if lifecycle.Busy(row.State) {
		s.drive(ctx, row)
	}
	if row.CaptureID != nil && row.State != lifecycle.Suspending {
		s.driveCapture(ctx, row)
	}
}

// applyRules acts on the idle rules and the checkpoint interval of a sandbox at rest.
// It returns how soon one of them may next be due.
func (s *scheduler) applyRules(ctx context.Context, row db.SandboxListForWorkerRow, status *fleetv1.SandboxStatus) time.Duration {
	seen := db.Sandbox{ID: row.ID, TenantID: row.TenantID, State: row.State, Worker: row.Worker, Generation: row.Generation, Step: row.Step}
	idleFor := func(millis int64) bool { return millis > 0 && status.IdleMillis >= millis }
	due := func(last time.Time) bool { return time.Since(last).Milliseconds() >= row.CheckpointMillis }
	switch {
	case idleFor(row.IdleSuspendMillis) && (row.ProblemTime == nil || time.Since(*row.ProblemTime) > retryAfter):
		s.unasked(ctx, seen, func(ctx context.Context, c *change) error {
			c.IfIdleMillis = row.IdleSuspendMillis
			return c.beginSuspend(ctx)
		})
	case idleFor(row.IdlePauseMillis) && row.State == lifecycle.Running:
		s.unasked(ctx, seen, func(ctx context.Context, c *change) error {
			c.IfIdleMillis = row.IdlePauseMillis
			return c.apply(ctx, lifecycle.Pause, nil)
		})
	// One checkpoint serves for the whole of a pause.
	case row.CheckpointMillis > 0 && due(row.CheckpointTime) && row.CheckpointStep != row.Step:
		s.unasked(ctx, seen, func(ctx context.Context, c *change) error {
			if c.CaptureID != nil || !due(c.CheckpointTime) {
				return errBusy
			}
			if c.CheckpointTime = time.Now(); c.State == lifecycle.Paused {
				c.CheckpointStep = c.Step
			}
			_, err := c.beginSnapshot(ctx, db.SnapshotKindCheckpoint, nil)
			return err
		})
	}
	soonest := int64(time.Hour / time.Millisecond)
	if row.IdleSuspendMillis > 0 {
		soonest = min(soonest, row.IdleSuspendMillis-status.IdleMillis)
	}
	if row.IdlePauseMillis > 0 && row.State == lifecycle.Running {
		soonest = min(soonest, row.IdlePauseMillis-status.IdleMillis)
	}
	if row.CheckpointMillis > 0 && row.CheckpointStep != row.Step {
		soonest = min(soonest, row.CheckpointMillis-time.Since(row.CheckpointTime).Milliseconds())
	}
	return time.Duration(soonest) * time.Millisecond
}
