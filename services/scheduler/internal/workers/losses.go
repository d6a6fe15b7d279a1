package workers

import (
	"context"
	"log/slog"
	"time"

	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/jobs"
	"github.com/airlock/airlock/services/scheduler/internal/sandboxes"
)

// Losses finds the workers that are lost. It counts no time in which this scheduler
// could not have heard them.
type Losses struct {
	DB        *database.DB
	View      *fleet.View
	Bus       bus.SchedulerSide
	Jobs      *jobs.Runner
	Recovery  *sandboxes.Recovery
	LostAfter time.Duration

	listeningSince, lastCheck time.Time
}

// Check also refreshes the view's loads. Calls must not overlap.
func (l *Losses) Check(ctx context.Context) error {
	reading, cancel := context.WithTimeout(ctx, fleet.MaxListeningGap)
	defer cancel()
	rows, err := l.DB.WorkerListLoads(reading, l.View.Unrecorded())
	l.View.NoteLoads(rows...)
	busErr := l.Bus.Ping(fleet.MaxListeningGap)
	if err != nil || busErr != nil || time.Since(l.lastCheck) > fleet.MaxListeningGap {
		l.listeningSince = time.Now()
	}
	l.lastCheck = time.Now()
	if time.Since(l.listeningSince) < l.LostAfter {
		return err
	}

	l.View.Forget(l.LostAfter)
	for _, row := range rows {
		silent := row.Overdue && l.View.SilentFor(row.Name) >= l.LostAfter
		if (silent || row.Removed) && (!row.Lost || row.UsedSandboxes > 0) {
			l.startGivingUp(ctx, row.Name)
		}
	}
	return nil
}

func (l *Losses) startGivingUp(ctx context.Context, worker string) {
	jobs.Start(ctx, l.Jobs, "lose "+worker, func(ctx context.Context) (struct{}, error) {
		if err := l.giveUp(ctx, worker); err != nil && ctx.Err() == nil {
			slog.Warn("a lost worker's sandboxes were not seen to", "worker", worker, "error", err)
		}
		// What is left waits for room or for the worker, so the next try is not due at once.
		daemon.Sleep(ctx, l.LostAfter/8)
		return struct{}{}, nil
	})
}

// giveUp marks a worker lost, unless it has reported meanwhile, and sees to its sandboxes.
func (l *Losses) giveUp(ctx context.Context, worker string) error {
	marking, cancel := context.WithTimeout(ctx, database.QueryDeadline)
	defer cancel()
	changed, err := l.DB.WorkerLose(marking, worker)
	if err != nil {
		return err
	}
	if changed > 0 {
		slog.Error("a worker is lost", "worker", worker)
	}
	return l.Recovery.RecoverAll(ctx, worker)
}
