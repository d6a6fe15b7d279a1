package scheduler

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/singleflight"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

const (
	// orderDeadline is above the worker's own deadline for a start.
	orderDeadline = 6 * time.Minute
	// resendInterval is how long an order may go unanswered before it is repeated.
	resendInterval = 2 * time.Second

	reasonNoAnswer = "its worker did not answer"
)

// stay is a sandbox's placement on a worker.
type stay struct {
	id, worker string
	generation int64
}

func stayOf(row db.Sandbox) stay { return stay{row.ID, row.Worker, row.Generation} }

func (p stay) order() *fleetv1.Order {
	return &fleetv1.Order{SandboxId: p.id, Generation: p.generation}
}

// once runs a job in the background, unless it is running already.
func (s *scheduler) once(job string, p stay, run func(context.Context) (db.Sandbox, error)) <-chan singleflight.Result {
	return s.work.DoChan(fmt.Sprint(job, p), func() (any, error) {
		row, err := run(s.life)
		if err != nil && s.life.Err() == nil {
			slog.Warn("a step failed, and will be tried again", "step", job, "sandbox", p.id, "error", err)
		}
		return row, err
	})
}

// await waits for a job, which goes on if the caller leaves.
func await(ctx context.Context, job <-chan singleflight.Result) (db.Sandbox, error) {
	select {
	case result := <-job:
		return result.Val.(db.Sandbox), result.Err
	case <-ctx.Done():
		return db.Sandbox{}, ctx.Err()
	}
}

// insist repeats an order until the worker answers that it is through with it,
// or has been away for longer than a restart takes.
func (s *scheduler) insist(ctx context.Context, worker string, order *fleetv1.Order, busy fleetv1.SandboxStatus_Phase) (*fleetv1.SandboxStatus, error) {
	ctx, cancel := context.WithTimeout(ctx, orderDeadline)
	defer cancel()
	for lastSeen := time.Now(); ; {
		attempt, cancel := context.WithTimeout(ctx, resendInterval)
		status, err := s.bus.Order(attempt, worker, order)
		cancel()
		switch {
		case err == nil && status.Phase != busy:
			return status, nil
		case !errors.Is(err, bus.ErrNobody) && s.fleet.hears(worker):
			lastSeen = time.Now()
		case time.Since(lastSeen) > workerPatience:
			return nil, errors.Join(errors.New(reasonNoAnswer), err)
		}
		// After a timeout the order goes again at once, or its answer would be late.
		if !errors.Is(err, context.DeadlineExceeded) {
			daemon.Sleep(ctx, 100*time.Millisecond)
		}
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
	}
}

// startSandbox takes a row out of the state creating, and returns it as it then is.
func (s *scheduler) startSandbox(row db.Sandbox) <-chan singleflight.Result {
	p := stayOf(row)
	return s.once("start", p, func(ctx context.Context) (db.Sandbox, error) {
		start := &fleetv1.Order_Start{Tenant: row.TenantID, Shape: shape.Shape{Template: row.Template, CPUs: row.Cpus, MemoryMiB: row.MemoryMib, DiskMiB: row.DiskMib}.Proto()}
		if err := json.Unmarshal(row.Env, &start.Env); err != nil {
			return row, err
		}
		var err error
		if start.Policy, err = s.policyOf(ctx, row); err != nil {
			return row, err
		}
		order := p.order()
		order.Action = &fleetv1.Order_Start_{Start: start}
		status, unanswered := s.insist(ctx, p.worker, order, fleetv1.SandboxStatus_STARTING)

		ctx, cancel := context.WithTimeout(ctx, queryDeadline)
		defer cancel()
		switch status.GetPhase() {
		case fleetv1.SandboxStatus_RUNNING:
			running, err := s.db.SandboxMarkRunning(ctx, db.SandboxMarkRunningParams{ID: p.id, Generation: p.generation, PoolHit: status.PoolHit, TemplateDigest: status.TemplateDigest})
			if !errors.Is(err, pgx.ErrNoRows) {
				return running, err
			}
		case fleetv1.SandboxStatus_FAILED:
			err = s.markFailed(ctx, p, status)
		default:
			// Giving up is safe even if the VM does start: a deleted row has it destroyed.
			reason := cmp.Or(status.GetFailure().GetReason(), "its worker dropped it")
			if unanswered != nil {
				reason = reasonNoAnswer
			}
			err = s.db.SandboxAbandon(ctx, db.SandboxAbandonParams{ID: p.id, Generation: p.generation, Reason: storable(reason)})
		}
		if err != nil {
			return row, err
		}
		return s.db.SandboxGet(ctx, db.SandboxGetParams{ID: p.id, TenantID: row.TenantID})
	})
}

// storable removes what Postgres's text cannot hold.
func storable(text string) string { return strings.ReplaceAll(text, "\x00", "?") }

func (s *scheduler) markFailed(ctx context.Context, p stay, status *fleetv1.SandboxStatus) error {
	reason := cmp.Or(status.GetFailure().GetReason(), "its VM is gone: the stack or its host was stopped")
	return s.db.SandboxMarkFailed(ctx, db.SandboxMarkFailedParams{
		ID: p.id, Generation: p.generation, Reason: storable(reason), Console: storable(status.GetFailure().GetConsole()),
	})
}

// destroySandbox clears a placement off its worker, and finishes its deletion if
// one is under way.
func (s *scheduler) destroySandbox(p stay) <-chan singleflight.Result {
	return s.once("destroy", p, func(ctx context.Context) (db.Sandbox, error) {
		order := p.order()
		order.Action = &fleetv1.Order_Destroy_{Destroy: &fleetv1.Order_Destroy{}}
		if _, err := s.insist(ctx, p.worker, order, fleetv1.SandboxStatus_STOPPING); err != nil {
			return db.Sandbox{}, apierr.Interrupted.New("worker %s did not answer; sandbox %s will be deleted when it does", p.worker, p.id)
		}
		ctx, cancel := context.WithTimeout(ctx, queryDeadline)
		defer cancel()
		return db.Sandbox{}, s.db.SandboxMarkDeleted(ctx, db.SandboxMarkDeletedParams{ID: p.id, Generation: p.generation})
	})
}

// confirm asks again about a running sandbox that a report did not show as
// such, since the report may be older than the row.
func (s *scheduler) confirm(p stay) {
	s.once("confirm", p, func(ctx context.Context) (db.Sandbox, error) {
		ctx, cancel := context.WithTimeout(ctx, queryDeadline)
		defer cancel()
		order := p.order()
		order.Action = &fleetv1.Order_Confirm_{Confirm: &fleetv1.Order_Confirm{}}
		status, err := s.bus.Order(ctx, p.worker, order)
		if err != nil || status.Phase != fleetv1.SandboxStatus_FAILED && status.Phase != fleetv1.SandboxStatus_ABSENT {
			return db.Sandbox{}, err
		}
		if err = s.markFailed(ctx, p, status); err == nil {
			s.destroySandbox(p)
		}
		return db.Sandbox{}, err
	})
}

func (s *scheduler) quarantine(p stay) {
	s.once("quarantine", p, func(ctx context.Context) (db.Sandbox, error) {
		slog.Error("a worker runs a sandbox that the record does not know; pausing it", "sandbox", p.id, "worker", p.worker)
		ctx, cancel := context.WithTimeout(ctx, queryDeadline)
		defer cancel()
		order := p.order()
		order.Action = &fleetv1.Order_Quarantine_{Quarantine: &fleetv1.Order_Quarantine{}}
		_, err := s.bus.Order(ctx, p.worker, order)
		return db.Sandbox{}, err
	})
}
