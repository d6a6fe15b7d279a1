package simulation

import (
	"context"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/bus"
)

// link is a machine's connection to the bus. It is guarded by fleet.mu.
type link struct {
	// cannotSend and cannotReceive count the partitions in force.
	cannotSend, cannotReceive int
}

// weather is how badly the bus behaves.
type weather struct {
	// These are the chances for each message.
	loss, repeat, delay float64
}

var (
	perfectBus = weather{}
	usualBus   = weather{loss: 0.02, repeat: 0.03, delay: 0.03}
	stormyBus  = weather{loss: 0.25, repeat: 0.3, delay: 0.3}
)

// longestDelay is above every timeout of an order, and the time that a restart takes.
const longestDelay = 15 * time.Second

// endpoint is one process on the bus. It is a bus.SchedulerSide and a bus.WorkerSide.
type endpoint struct {
	fleet *fleet
	link  *link

	// These are guarded by fleet.mu.
	dead       bool
	onOrder    func(*fleetv1.Order) *fleetv1.SandboxStatus
	onRollCall func()
	onReport   func(*fleetv1.Report) *fleetv1.ReportReply
	onBeat     func(*fleetv1.Report)
}

// carry takes a message to whoever to gives when it arrives, which may be a later process.
// It calls deliver up to twice.
func (e *endpoint) carry(to func() *endpoint, deliver func(receiver *endpoint)) {
	f := e.fleet
	f.mu.Lock()
	defer f.mu.Unlock()
	if e.dead || e.link.cannotSend > 0 {
		return
	}
	if f.chance.Float64() < f.weather.loss {
		f.tally["messages lost"]++
		return
	}
	copies := 1
	if f.chance.Float64() < f.weather.repeat {
		f.tally["messages repeated"]++
		copies++
	}
	for range copies {
		delay := time.Duration(1+f.chance.IntN(3)) * time.Millisecond
		if f.chance.Float64() < f.weather.delay {
			f.tally["messages delayed"]++
			delay = time.Duration(f.chance.Int64N(int64(longestDelay))).Truncate(time.Millisecond)
		}
		time.AfterFunc(delay, func() {
			f.mu.Lock()
			receiver := to()
			reachable := receiver != nil && !receiver.dead && receiver.link.cannotReceive == 0
			f.mu.Unlock()
			if reachable {
				deliver(receiver)
			}
		})
	}
}

// request is a round trip. Each side gets a copy, as over a real wire.
func request[Req, Reply proto.Message](
	ctx context.Context, from *endpoint, to func() *endpoint, req Req, handle func(*endpoint, Req) Reply,
) (none Reply, _ error) {
	from.fleet.mu.Lock()
	nobody := to() == nil
	from.fleet.mu.Unlock()
	if nobody {
		return none, bus.ErrNobody
	}
	sent := proto.CloneOf(req)
	replies := make(chan Reply, 1)
	from.carry(to, func(receiver *endpoint) {
		reply := handle(receiver, proto.CloneOf(sent))
		if !reply.ProtoReflect().IsValid() {
			return
		}
		receiver.carry(func() *endpoint { return from }, func(*endpoint) {
			select {
			case replies <- proto.CloneOf(reply):
			default:
			}
		})
	})
	select {
	case reply := <-replies:
		return reply, nil
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

func (e *endpoint) Order(ctx context.Context, name string, order *fleetv1.Order) (*fleetv1.SandboxStatus, error) {
	return request(ctx, e, e.fleet.host(name).listener, order,
		func(to *endpoint, order *fleetv1.Order) *fleetv1.SandboxStatus {
			return to.onOrder(order)
		})
}

func (e *endpoint) Report(ctx context.Context, report *fleetv1.Report) (*fleetv1.ReportReply, error) {
	anyScheduler := func() *endpoint {
		for _, i := range e.fleet.chance.Perm(len(e.fleet.schedulers)) {
			if to := e.fleet.schedulers[i].listener(); to != nil {
				return to
			}
		}
		return nil
	}
	return request(ctx, e, anyScheduler, report, func(to *endpoint, report *fleetv1.Report) *fleetv1.ReportReply {
		return to.onReport(report)
	})
}

func (e *endpoint) Beat(beat *fleetv1.Report) {
	for _, s := range e.fleet.schedulers {
		e.carry(s.listener, func(to *endpoint) { to.onBeat(proto.CloneOf(beat)) })
	}
}

func (e *endpoint) RollCall() {
	for _, h := range e.fleet.hosts {
		e.carry(h.listener, func(to *endpoint) { to.onRollCall() })
	}
}

func (e *endpoint) Ping(timeout time.Duration) error {
	if locked(e.fleet, func() bool { return e.link.cannotSend+e.link.cannotReceive > 0 }) {
		time.Sleep(timeout)
		return errCut
	}
	return nil
}

func (e *endpoint) OnOrder(_ string, handle func(*fleetv1.Order) *fleetv1.SandboxStatus) error {
	e.fleet.with(func() { e.onOrder = handle })
	return nil
}

func (e *endpoint) OnRollCall(handle func()) error {
	e.fleet.with(func() { e.onRollCall = handle })
	return nil
}

func (e *endpoint) OnReport(handle func(*fleetv1.Report) *fleetv1.ReportReply) error {
	e.fleet.with(func() { e.onReport = handle })
	return nil
}

func (e *endpoint) OnBeat(handle func(*fleetv1.Report)) error {
	e.fleet.with(func() { e.onBeat = handle })
	return nil
}
