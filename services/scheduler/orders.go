package scheduler

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/telemetry"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

const (
	// orderDeadline is above the worker's own deadlines.
	orderDeadline = time.Hour
	// resendInterval is how long an order may go unanswered before it is repeated.
	resendInterval = 2 * time.Second
)

// stay is a sandbox's placement on a worker.
type stay struct {
	id, worker string
	generation int64
}

func stayOf(row db.Sandbox) stay { return stay{row.ID, row.Worker, row.Generation} }

// job is work in the background, which gives a row.
type job <-chan singleflight.Result

// once runs a job, unless it is running already. Of ctx it takes only the trace.
func (s *scheduler) once(ctx context.Context, name string, p stay, step int64, run func(context.Context) (db.Sandbox, error)) job {
	return s.work.DoChan(fmt.Sprint(name, p, step), func() (any, error) {
		ctx := telemetry.WithSandbox(telemetry.Carry(s.life, ctx), p.id)
		row, err := run(ctx)
		if err != nil && s.life.Err() == nil {
			slog.WarnContext(ctx, "a step failed, and will be tried again", "step", name, "error", err)
		}
		return row, err
	})
}

// await waits for a job, which goes on if the caller leaves.
func (j job) await(ctx context.Context) (db.Sandbox, error) {
	select {
	case result := <-j:
		return result.Val.(db.Sandbox), result.Err
	case <-ctx.Done():
		return db.Sandbox{}, ctx.Err()
	}
}

// insist repeats an order until the worker answers that it is through with it,
// or has been away for longer than a restart takes.
func (s *scheduler) insist(ctx context.Context, p stay, order *fleetv1.Order) (_ *fleetv1.SandboxStatus, err error) {
	ctx, end := telemetry.Phase(ctx, "nats."+bus.ActionOf(order))
	defer func() { end(err) }()
	order.SandboxId, order.Generation, order.Traceparent = p.id, p.generation, telemetry.Parent(ctx)
	busy := []fleetv1.SandboxStatus_Phase{fleetv1.SandboxStatus_STARTING, fleetv1.SandboxStatus_STOPPING}
	ctx, cancel := context.WithTimeout(ctx, orderDeadline)
	defer cancel()
	for lastSeen := time.Now(); ctx.Err() == nil; {
		// Unevenly, so that work of a fixed length cannot always end between two tries.
		attempt, cancel := context.WithTimeout(ctx, resendInterval+rand.N(resendInterval/2))
		status, err := s.bus.Order(attempt, p.worker, order)
		cancel()
		if err == nil && !slices.Contains(busy, status.Phase) {
			return status, nil
		}
		if errors.Is(err, bus.ErrNobody) {
			s.fleet.missed(p.worker)
		}
		if !errors.Is(err, bus.ErrNobody) && s.fleet.hears(p.worker) {
			lastSeen = time.Now()
		} else if time.Since(lastSeen) > workerPatience {
			break
		}
		// After a timeout the order goes again at once, or its answer would be late.
		if !errors.Is(err, context.DeadlineExceeded) {
			daemon.Sleep(ctx, 100*time.Millisecond)
		}
	}
	return nil, apierr.Unavailable.New("worker %s did not answer; try again", p.worker)
}

// clear removes a placement from its worker.
func (s *scheduler) clear(ctx context.Context, p stay, suspended bool) job {
	return s.once(ctx, "clear", p, 0, func(ctx context.Context) (db.Sandbox, error) {
		_, err := s.insist(ctx, p, &fleetv1.Order{Action: &fleetv1.Order_Destroy_{Destroy: &fleetv1.Order_Destroy{Suspended: suspended}}})
		return db.Sandbox{}, err
	})
}

func (s *scheduler) quarantine(ctx context.Context, p stay) {
	s.once(ctx, "quarantine", p, 0, func(ctx context.Context) (db.Sandbox, error) {
		slog.ErrorContext(ctx, "a worker has a VM that the record does not know; it is paused, and `airlock worker ls` lists it", "worker", p.worker)
		_, err := s.insist(ctx, p, &fleetv1.Order{Action: &fleetv1.Order_Quarantine_{Quarantine: &fleetv1.Order_Quarantine{}}})
		return db.Sandbox{}, err
	})
}
