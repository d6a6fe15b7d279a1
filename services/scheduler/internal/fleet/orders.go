package fleet

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/telemetry"
)

const (
	// OrderDeadline is above the worker's own deadlines.
	OrderDeadline = time.Hour
	// resendInterval is how long an order may go unanswered before it is repeated.
	resendInterval = 2 * time.Second
	// resendDelay spaces the repeats of an order that failed, or found its worker busy.
	resendDelay = 100 * time.Millisecond
)

// Placement is one VM of a sandbox, on one worker.
type Placement struct {
	SandboxID, Worker string
	Generation        int64
}

// Orders sends orders to workers.
type Orders struct {
	bus  bus.SchedulerSide
	view *View
}

// NewOrders makes an Orders.
func NewOrders(b bus.SchedulerSide, view *View) *Orders { return &Orders{bus: b, view: view} }

// SendUntilAnswered repeats an order until the worker answers that it is through with it.
// It fails with apierr.Unavailable once the worker has been away for longer than a restart
// takes, and at once with apierr.TooLarge if the bus can never carry the order.
func (o *Orders) SendUntilAnswered(
	ctx context.Context, to Placement, order *fleetv1.Order,
) (_ *fleetv1.SandboxStatus, err error) {
	ctx, end := telemetry.Phase(ctx, "nats."+bus.ActionOf(order))
	defer func() { end(err) }()
	order.SandboxId = to.SandboxID
	order.Generation = to.Generation
	order.Traceparent = telemetry.Parent(ctx)
	ctx, cancel := context.WithTimeout(ctx, OrderDeadline)
	defer cancel()

	for lastSeen := time.Now(); ctx.Err() == nil; {
		status, err := o.send(ctx, to.Worker, order)
		if err == nil && !inProgress(status) {
			return status, nil
		}
		if errors.Is(err, bus.ErrUnsendable) {
			return nil, apierr.TooLarge.New("the order for worker %s was not sent (%v); "+
				"use fewer variables or rules, or ask the operator to raise that limit", to.Worker, err)
		}
		if errors.Is(err, bus.ErrNobody) {
			o.view.with(to.Worker, func(m *member) { m.missed = true })
		} else if o.view.SilentFor(to.Worker) <= silence {
			lastSeen = time.Now()
		}
		if time.Since(lastSeen) > workerPatience {
			break
		}
		// After a timeout the order goes again at once, or its answer would be late.
		if !errors.Is(err, context.DeadlineExceeded) {
			daemon.Sleep(ctx, resendDelay)
		}
	}
	return nil, apierr.Unavailable.New("worker %s did not answer; try again", to.Worker)
}

// send waits for an uneven time, so that work of a fixed length cannot always end between two tries.
func (o *Orders) send(ctx context.Context, worker string, order *fleetv1.Order) (*fleetv1.SandboxStatus, error) {
	ctx, cancel := context.WithTimeout(ctx, resendInterval+rand.N(resendInterval/2))
	defer cancel()
	return o.bus.Order(ctx, worker, order)
}

func inProgress(status *fleetv1.SandboxStatus) bool {
	return status.Phase == fleetv1.SandboxStatus_STARTING || status.Phase == fleetv1.SandboxStatus_STOPPING
}
