package egress

import (
	"context"
	"errors"
	"maps"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

const (
	// maxPending is for a tenant. Requests that arrive together may pass it by a few.
	maxPending = 1000
	// askPatience is how long one call waits. The gateway then calls again.
	askPatience  = 20 * time.Second
	pollInterval = 100 * time.Millisecond
)

var approvalID = regexp.MustCompile(`^ask-[a-z0-9]{1,32}$`)

// Asks takes egress gateways' requests for approval, and tells them the decisions.
type Asks struct {
	fleetv1.UnsafeAskServiceServer
	db *database.DB
	// life ends when the scheduler stops.
	life context.Context

	mu      sync.Mutex
	waiting map[string]chan airlockv1.Approval_State
	polling bool
}

// NewAsks makes an Asks that works until life ends.
func NewAsks(life context.Context, d *database.DB) *Asks {
	return &Asks{db: d, life: life, waiting: map[string]chan airlockv1.Approval_State{}}
}

// Ask implements the egress gateways' call.
func (a *Asks) Ask(ctx context.Context, req *fleetv1.AskRequest) (*fleetv1.AskResponse, error) {
	id := req.Approval.GetId()
	worker := mtls.NameOf(mtls.Peer(ctx))
	if err := a.record(ctx, worker, req); err != nil {
		return nil, err
	}
	stored, err := a.db.ApprovalGetState(ctx, db.ApprovalGetStateParams{ID: id, Worker: worker})
	if err != nil {
		return nil, err
	}
	state := stateOf(stored)
	if state == airlockv1.Approval_PENDING {
		state = a.await(ctx, id)
	}
	return &fleetv1.AskResponse{State: state}, nil
}

// record works out the rule itself, so that what is approved for good is what was shown.
func (a *Asks) record(ctx context.Context, worker string, req *fleetv1.AskRequest) error {
	asked := req.Approval
	t, ok := targetOf(asked.GetHost(), asked.GetPort())
	text := asked.GetProtocol() + asked.GetMethod() + asked.GetPath()
	if !ok || !approvalID.MatchString(asked.Id) || len(text) > limits.ApprovalBytes || outbound.Printable(text) != text {
		return apierr.Invalid.New("the request cannot be shown for approval")
	}
	rule, err := policy.ParseRule(policy.RuleFor(t))
	if err != nil {
		return apierr.Invalid.New("%v", err)
	}
	asker, err := a.db.ApprovalAsker(ctx, db.ApprovalAskerParams{
		ApprovalID: asked.Id, SandboxID: asked.SandboxId, Worker: worker, Generation: req.Generation,
	})
	switch {
	case errors.Is(err, pgx.ErrNoRows):
		return apierr.Forbidden.New("the sandbox does not ask, or does not run on this worker")
	case err != nil:
		return err
	case asker.Pending >= maxPending:
		return apierr.LimitReached.New("the tenant has %d requests waiting for approval", maxPending)
	}
	return a.db.ApprovalInsert(ctx, db.ApprovalInsertParams{
		ID:          asked.Id,
		TenantID:    asker.TenantID,
		SandboxID:   asked.SandboxId,
		Worker:      worker,
		Protocol:    asked.Protocol,
		Host:        t.Host(),
		Port:        asked.Port,
		Method:      asked.Method,
		Path:        asked.Path,
		Rule:        rule.String(),
		WaitSeconds: min(float64(req.WaitMillis)/1000, limits.ApprovalWait.Seconds()),
	})
}

// await gives PENDING if there is no decision in time.
func (a *Asks) await(ctx context.Context, id string) airlockv1.Approval_State {
	decided := make(chan airlockv1.Approval_State, 1)
	a.mu.Lock()
	a.waiting[id] = decided
	if !a.polling {
		a.polling = true
		go a.poll()
	}
	a.mu.Unlock()
	defer func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		if a.waiting[id] == decided {
			delete(a.waiting, id)
		}
	}()
	select {
	case state := <-decided:
		return state
	case <-time.After(askPatience):
	case <-ctx.Done():
	case <-a.life.Done():
	}
	return airlockv1.Approval_PENDING
}

// poll makes one query for all that wait here, since any scheduler may have recorded a decision.
func (a *Asks) poll() {
	for daemon.Sleep(a.life, pollInterval) {
		a.mu.Lock()
		waiting := maps.Clone(a.waiting)
		a.polling = len(waiting) > 0
		a.mu.Unlock()
		if len(waiting) == 0 {
			return
		}
		ctx, cancel := context.WithTimeout(a.life, database.QueryDeadline)
		rows, _ := a.db.ApprovalListDecided(ctx, slices.Collect(maps.Keys(waiting))) // The next round tries again.
		cancel()
		for _, row := range rows {
			select {
			case waiting[row.ID] <- stateOf(row.State):
			default:
			}
		}
	}
}

// Withdraw implements the egress gateways' call.
func (a *Asks) Withdraw(ctx context.Context, req *fleetv1.WithdrawRequest) (*fleetv1.WithdrawResponse, error) {
	which := db.ApprovalWithdrawParams{ID: req.Id, Worker: mtls.NameOf(mtls.Peer(ctx))}
	return new(fleetv1.WithdrawResponse), a.db.ApprovalWithdraw(ctx, which)
}
