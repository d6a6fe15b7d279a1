package sandboxes

import (
	"context"
	"errors"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// suspendRetry spaces the tries at a suspend that no caller asked for.
const suspendRetry = time.Minute

// evictRetry is shorter, since a whole worker may be standing still.
const evictRetry = 5 * time.Second

// idleRules pauses, suspends and checkpoints sandboxes when their settings, or their workers, say so.
type idleRules struct{ driver *Driver }

// apply acts on a sandbox at rest. It returns how soon a rule may next be due.
func (r idleRules) apply(
	ctx context.Context, row db.SandboxListForWorkerRow, status *fleetv1.SandboxStatus,
) time.Duration {
	idleFor := func(millis int64) bool { return millis > 0 && status.IdleMillis >= millis }
	checkpointDue := func(last time.Time) bool { return time.Since(last).Milliseconds() >= row.CheckpointMillis }
	// One checkpoint serves for the whole of a pause.
	takesCheckpoints := row.CheckpointMillis > 0 && row.CheckpointStep != row.Step
	sinceProblem := func(d time.Duration) bool { return row.ProblemTime == nil || time.Since(*row.ProblemTime) > d }
	switch {
	case status.Evict && sinceProblem(evictRetry):
		r.begin(ctx, row, func(ctx context.Context, c *change) error { return c.beginSuspend(ctx) })
	case idleFor(row.IdleSuspendMillis) && sinceProblem(suspendRetry):
		r.begin(ctx, row, func(ctx context.Context, c *change) error {
			c.IfIdleMillis = row.IdleSuspendMillis
			return c.beginSuspend(ctx)
		})
	case idleFor(row.IdlePauseMillis) && row.State == lifecycle.Running:
		r.begin(ctx, row, func(ctx context.Context, c *change) error {
			c.IfIdleMillis = row.IdlePauseMillis
			return c.apply(ctx, lifecycle.Pause, nil)
		})
	case takesCheckpoints && checkpointDue(row.CheckpointTime):
		r.begin(ctx, row, func(ctx context.Context, c *change) error {
			if c.PendingCaptureID != nil || !checkpointDue(c.CheckpointTime) {
				return errBusy
			}
			// A writer's delete waits for a checkpoint, which its guest can draw out.
			if writesVolumes(c.Sandbox) && !c.ExpireSuspends && c.ExpireTime != nil && time.Now().After(*c.ExpireTime) {
				return errBusy
			}
			return c.beginCheckpoint(ctx)
		})
	}

	soonest := time.Hour.Milliseconds()
	if row.IdleSuspendMillis > 0 {
		soonest = min(soonest, row.IdleSuspendMillis-status.IdleMillis)
	}
	if row.IdlePauseMillis > 0 && row.State == lifecycle.Running {
		soonest = min(soonest, row.IdlePauseMillis-status.IdleMillis)
	}
	if takesCheckpoints {
		soonest = min(soonest, row.CheckpointMillis-time.Since(row.CheckpointTime).Milliseconds())
	}
	return time.Duration(soonest) * time.Millisecond
}

// begin starts a change or a checkpoint, if the sandbox is still as it was seen.
func (r idleRules) begin(ctx context.Context, row db.SandboxListForWorkerRow, e edit) {
	seen := db.Sandbox{
		ID:         row.ID,
		TenantID:   row.TenantID,
		State:      row.State,
		Worker:     row.Worker,
		Generation: row.Generation,
		Step:       row.Step,
	}
	r.driver.runOnce(ctx, "idle rule", placementOf(seen), seen.Step, func(ctx context.Context) (db.Sandbox, error) {
		after, err := r.driver.update(ctx, seen, e)
		if errors.Is(err, errBusy) {
			return after, nil
		}
		if err != nil {
			return after, err
		}
		r.driver.continueWork(ctx, after)
		return after, nil
	})
}

func (c *change) beginCheckpoint(ctx context.Context) error {
	c.CheckpointTime = time.Now()
	if c.State == lifecycle.Paused {
		c.CheckpointStep = c.Step
	}
	_, err := c.beginSnapshot(ctx, db.SnapshotKindCheckpoint, nil)
	return err
}

func shortestIdleRule(rows []db.SandboxListForWorkerRow) time.Duration {
	shortest := time.Hour.Milliseconds()
	for _, row := range rows {
		for _, millis := range []int64{row.IdlePauseMillis, row.IdleSuspendMillis} {
			if millis > 0 {
				shortest = min(shortest, millis)
			}
		}
	}
	return time.Duration(shortest) * time.Millisecond
}
