package sandboxes

import (
	"context"
	"errors"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// errBusy has a plan asked again once the sandbox's change or capture is over.
var errBusy = errors.New("the sandbox is busy")

// plan begins a caller's work on a sandbox that is at rest. full lists the workers that
// earlier tries found to have no room. It runs in a transaction, so it must not wait.
type plan func(c *change, full []string) (*fleetv1.Ticket, error)

// nothingToDo is the ticket of a call that finds its sandbox as it wants it.
func nothingToDo() (*fleetv1.Ticket, error) { return new(fleetv1.Ticket), nil }

// ticket is that of the change of state that has just been begun, unless that failed.
func (c *change) ticket(err error) (*fleetv1.Ticket, error) {
	if err != nil {
		return nil, err
	}
	return &fleetv1.Ticket{Step: c.Step}, nil
}

// begin waits for a sandbox to be at rest and applies a plan, once for each idempotency key.
func (t *Transitions) begin(
	ctx context.Context, req proto.Message, id string, p plan,
) (*fleetv1.Ticket, db.Sandbox, error) {
	var full []string
	for waits := 0; ; {
		ticket, c, err := t.tryToBegin(ctx, req, id, p, full)
		switch {
		case err == nil && c == nil: // An earlier call with this key began it.
			row, err := t.db.SandboxGet(ctx, db.SandboxGetParams{ID: id, TenantID: tenantOf(ctx)})
			return ticket, row, err
		case err == nil:
			return ticket, c.Sandbox, nil
		case workerIsFull(err):
			full = append(full, c.Worker)
			continue
		case awaitRoom(ctx, err, waits):
			full = nil
			waits++
			continue
		case errors.Is(err, fleet.ErrNoWorker):
			err = t.view.AwaitWorker(ctx)
		case errors.Is(err, errBusy):
			err = t.awaitTurn(ctx, c.was, deadlineGraceOf(req))
		}
		if err != nil {
			return nil, db.Sandbox{}, err
		}
	}
}

// awaitTurn waits for a sandbox's change or capture to end. Meanwhile it keeps the
// deadline from passing, by moving it grace away, unless that is zero.
func (t *Transitions) awaitTurn(ctx context.Context, row db.Sandbox, grace time.Duration) error {
	drive := t.driver.driveCapture
	if lifecycle.Busy(row.State) {
		drive = t.driver.drive
	}
	job := drive(ctx, row)
	if grace == 0 {
		_, err := job.Wait(ctx)
		return err
	}
	for {
		_, err := t.driver.updateAny(ctx, row, func(_ context.Context, c *change) error {
			c.postponeDeadline(grace)
			return nil
		})
		if err != nil {
			return err
		}
		select {
		case done := <-job:
			return done.Err
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(grace / 3):
		}
	}
}

// tryToBegin is one transaction. The change is nil if the sandbox was never read.
func (t *Transitions) tryToBegin(
	ctx context.Context, req proto.Message, id string, p plan, full []string,
) (ticket *fleetv1.Ticket, c *change, err error) {
	ticket = new(fleetv1.Ticket)
	err = t.db.Once(ctx, req, ticket, func(q *db.Queries) (proto.Message, error) {
		row, err := FindAndLock(ctx, q, id)
		if err != nil {
			return nil, err
		}
		c = newChange(q, row)
		if row.State == lifecycle.Deleting {
			return nil, unusable(row)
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
	return ticket, c, err
}

// request begins a change of state, and returns the sandbox as that left it.
func (t *Transitions) request(ctx context.Context, req proto.Message, id string, p plan) (db.Sandbox, error) {
	for attempt := 1; ; attempt++ {
		ticket, begun, err := t.begin(ctx, req, id, p)
		if err != nil {
			return begun, err
		}
		row, err := t.awaitStep(ctx, begun, ticket.Step)
		// A start whose worker did not answer has left all as it was, and that worker is now chosen last.
		unanswered := begun.LoadingCaptureID != nil && apierr.Unavailable.Has(err) && apierr.Refused(err)
		if !unanswered || attempt == maxStartAttempts || !t.view.HasOpenBesides(row.Worker) {
			return row, err
		}
	}
}

// requestQuickly is request for a pause and its end, which are short enough for round
// trips to count. It begins them in one statement, if the sandbox is as expected.
func (t *Transitions) requestQuickly(
	ctx context.Context, req proto.Message, id string, expected lifecycle.State, event lifecycle.Event, p plan,
) (db.Sandbox, error) {
	if !IsID(id) {
		return db.Sandbox{}, errNoSandbox(id)
	}
	next, _, _ := lifecycle.Next(expected, expected, event)
	step := time.Now().UnixMicro()
	ticket, _ := proto.Marshal(&fleetv1.Ticket{Step: step}) // A number always marshals.
	row, err := t.db.SandboxBegin(ctx, db.SandboxBeginParams{
		ID:             id,
		TenantID:       tenantOf(ctx),
		Was:            expected,
		State:          next,
		Step:           step,
		IdempotencyKey: rpcmeta.Get(ctx, rpcmeta.IdempotencyKey),
		Fingerprint:    rpcmeta.Fingerprint(req),
		Response:       ticket,
	})
	if err != nil {
		return t.request(ctx, req, id, p)
	}
	return t.awaitStep(ctx, db.Sandbox(row), step)
}

// awaitStep waits for a step, which may be over already, and says how it went.
func (t *Transitions) awaitStep(ctx context.Context, row db.Sandbox, step int64) (db.Sandbox, error) {
	if row.Step == step && lifecycle.Busy(row.State) {
		var err error
		if row, err = t.driver.drive(ctx, row).Wait(ctx); err != nil {
			return row, err
		}
	} else if step != 0 && row.Step == step && row.State == lifecycle.Suspended {
		// A repeated call can come between a suspend's record and its VM's end.
		_, _ = t.driver.destroy(ctx, placementOf(row), true).Wait(ctx)
	}
	if step != 0 && slices.Contains(row.FailedSteps, step) {
		t.freeKey(ctx)
		return row, whyStepFailed(row, step)
	}
	if lifecycle.Gone(row.State) && step != 0 {
		return row, apierr.Partly(unusable(row)) // The change was made before the delete came.
	}
	if lifecycle.Gone(row.State) {
		return row, unusable(row)
	}
	return row, nil
}

func whyStepFailed(row db.Sandbox, step int64) error {
	if err := storedError(row.Problem); err != nil && row.ProblemStep == step {
		return err
	}
	if err := unusable(row); err != nil {
		return err
	}
	return apierr.Interrupted.New("the change to sandbox %s failed, and its cause is no longer on record; try again",
		row.ID)
}

// freeKey lets a call that has failed be tried anew. Otherwise it is only told the same again.
func (t *Transitions) freeKey(ctx context.Context) {
	if key := rpcmeta.Get(ctx, rpcmeta.IdempotencyKey); key != "" {
		_ = t.db.IdempotencyKeyFree(ctx, db.IdempotencyKeyFreeParams{TenantID: tenantOf(ctx), Key: key})
	}
}
