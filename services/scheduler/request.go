package scheduler

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// A plan returns one of these to be asked again after a wait.
var (
	errBusy     = errors.New("the sandbox is busy")
	errNoWorker = errors.New("no worker has been heard")
)

// plan begins a caller's work on a sandbox that is at rest. full lists the workers
// that earlier tries found to have no room. It runs in a transaction, so it must not wait.
type plan func(c *change, full []string) (*fleetv1.Ticket, error)

// asTenant is for work that no call of the tenant's is behind, or that outlasts one.
func asTenant(ctx context.Context, tenant string) context.Context {
	return metadata.NewIncomingContext(ctx, metadata.Pairs(rpcmeta.Tenant, tenant))
}

// begin waits for a sandbox to be at rest and applies a plan, once per idempotency key.
func (s *scheduler) begin(ctx context.Context, req proto.Message, id string, p plan) (*fleetv1.Ticket, db.Sandbox, error) {
	var full []string
	for waits := 0; ; {
		ticket := new(fleetv1.Ticket)
		var c *change
		err := s.mutate(ctx, req, ticket, func(q *db.Queries) (proto.Message, error) {
			row, err := findAndLock(ctx, q, id)
			if c = newChange(q, row); err != nil || row.State == lifecycle.Deleting {
				return nil, cmp.Or(err, unusable(row))
			}
			if lifecycle.Busy(row.State) {
				return nil, errBusy
			}
			made, err := p(c, full)
			if err != nil {
				return nil, err
			}
			return made, c.save(ctx)
		})
		switch {
		case err == nil && c == nil:
			row, err := s.db.SandboxGet(ctx, db.SandboxGetParams{ID: id, TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant)})
			return ticket, row, err
		case err == nil:
			return ticket, c.Sandbox, nil
		case violates(err, "worker_capacity"):
			full, err = append(full, c.Worker), nil
		case awaitRoom(ctx, err, waits):
			full, waits, err = nil, waits+1, nil
		case errors.Is(err, errNoWorker):
			err = s.fleet.awaitWorker(ctx)
		case errors.Is(err, errBusy) && lifecycle.Busy(c.was.State):
			_, err = s.drive(ctx, c.was).await(ctx)
		case errors.Is(err, errBusy):
			_, err = s.driveCapture(ctx, c.was).await(ctx)
		}
		if err != nil {
			return nil, db.Sandbox{}, err
		}
	}
}

// request begins a change of state, and returns the sandbox as that left it.
func (s *scheduler) request(ctx context.Context, req proto.Message, id string, p plan) (db.Sandbox, error) {
	ticket, row, err := s.begin(ctx, req, id, p)
	if err != nil {
		return row, err
	}
	return s.outcome(ctx, row, ticket.Step)
}

// quickly is request for a pause and its end, which are short enough for round
// trips to count. It begins them in one statement, if the sandbox is as expected.
func (s *scheduler) quickly(ctx context.Context, req proto.Message, id string, expected lifecycle.State, event lifecycle.Event, p plan) (db.Sandbox, error) {
	next, _, _ := lifecycle.Next(expected, expected, event)
	step := time.Now().UnixMicro()
	ticket, _ := proto.Marshal(&fleetv1.Ticket{Step: step}) // A number always marshals.
	if idForm.MatchString(id) {
		row, err := s.db.SandboxBegin(ctx, db.SandboxBeginParams{
			ID: id, TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant), Was: expected, State: next, Step: step,
			IdempotencyKey: rpcmeta.Get(ctx, rpcmeta.IdempotencyKey), Fingerprint: rpcmeta.Fingerprint(req), Response: ticket,
		})
		if err == nil {
			return s.outcome(ctx, db.Sandbox(row), step)
		}
	}
	return s.request(ctx, req, id, p)
}

// outcome waits for a step, which may be over already.
func (s *scheduler) outcome(ctx context.Context, row db.Sandbox, step int64) (_ db.Sandbox, err error) {
	if row.Step == step && lifecycle.Busy(row.State) {
		if row, err = s.drive(ctx, row).await(ctx); err != nil {
			return row, err
		}
	} else if step != 0 && row.Step == step && row.State == lifecycle.Suspended {
		// A repeated call can come between a suspend's record and its VM's end.
		_, _ = s.clear(ctx, stayOf(row), true).await(ctx)
	}
	if step != 0 && slices.Contains(row.FailedSteps, step) {
		s.freeKey(ctx)
		if problem := decodeProblem(row.Problem); problem != nil && row.ProblemStep == step {
			return row, apierr.FromProblem(problem)
		}
		return row, cmp.Or(unusable(row), apierr.Interrupted.New("the change to sandbox %s failed, and its cause is no longer on record; try again", row.ID))
	}
	if lifecycle.Gone(row.State) {
		return row, unusable(row)
	}
	return row, nil
}

// freeKey lets a call that has failed be tried anew. Otherwise it is only told the same again.
func (s *scheduler) freeKey(ctx context.Context) {
	if key := rpcmeta.Get(ctx, rpcmeta.IdempotencyKey); key != "" {
		_ = s.db.IdempotencyKeyFree(ctx, db.IdempotencyKeyFreeParams{TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant), Key: key})
	}
}

// unusable says why a sandbox that has ended takes no call.
func unusable(row db.Sandbox) error {
	switch row.State {
	case lifecycle.Deleted:
		return errNoSandbox(row.ID)
	case lifecycle.Deleting:
		return apierr.NotRunning.New("sandbox %s is being deleted", row.ID)
	case lifecycle.Lost:
		return apierr.NotRunning.New("sandbox %s is lost: its worker %s has long been silent; it works again if that returns", row.ID, row.Worker)
	case lifecycle.Failed:
		return apierr.NotRunning.New("sandbox %s has failed: %s; `airlock get %[1]s` shows its console", row.ID, row.FailureReason)
	}
	return nil
}
