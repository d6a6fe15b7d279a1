package bus

import (
	"context"
	"regexp"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/mtls"
)

// BeatInterval is how often a worker says that it is there.
const BeatInterval = 2 * time.Second

const (
	orderPrefix     = "airlock.order."
	reportPrefix    = "airlock.report."
	beatPrefix      = "airlock.beat."
	rollCallSubject = "airlock.rollcall"
)

// WorkerName is the form of a worker's name, which becomes part of a subject.
var WorkerName = regexp.MustCompile(`^[A-Za-z0-9_-]{1,63}$`)

func inbox(role mtls.Role, name string) string { return "airlock.inbox." + string(role) + "." + name }

// WorkerSubjects are all that a worker needs, beside leave to answer its orders.
func WorkerSubjects(name string) (publish, subscribe []string) {
	return []string{reportPrefix + name, beatPrefix + name}, []string{orderPrefix + name, rollCallSubject, inbox(mtls.Worker, name) + ".>"}
}

// Order sends an order to a worker, and waits for its answer.
func (b *Bus) Order(ctx context.Context, worker string, order *fleetv1.Order) (*fleetv1.SandboxStatus, error) {
	status := new(fleetv1.SandboxStatus)
	return status, b.request(ctx, orderPrefix+worker, order, status)
}

// OnOrder calls handle, concurrently, for each order to the worker. A nil reply is not sent.
func (b *Bus) OnOrder(worker string, handle func(*fleetv1.Order) *fleetv1.SandboxStatus) error {
	_, err := b.conn.Subscribe(orderPrefix+worker, func(msg *nats.Msg) {
		if order := new(fleetv1.Order); proto.Unmarshal(msg.Data, order) == nil {
			respond(msg, func() *fleetv1.SandboxStatus { return handle(order) })
		}
	})
	return err
}

// Report sends a worker's report to one scheduler.
func (b *Bus) Report(ctx context.Context, report *fleetv1.Report) (*fleetv1.ReportReply, error) {
	reply := new(fleetv1.ReportReply)
	return reply, b.request(ctx, reportPrefix+report.Worker, report, reply)
}

// ownReport refuses one that a worker has sent in another's name.
func ownReport(msg *nats.Msg, prefix string) (*fleetv1.Report, bool) {
	report := new(fleetv1.Report)
	return report, proto.Unmarshal(msg.Data, report) == nil && msg.Subject == prefix+report.Worker && WorkerName.MatchString(report.Worker)
}

// OnReport calls handle, concurrently, for this scheduler's share of the reports.
// A nil reply is not sent.
func (b *Bus) OnReport(handle func(*fleetv1.Report) *fleetv1.ReportReply) error {
	_, err := b.conn.QueueSubscribe(reportPrefix+"*", "schedulers", func(msg *nats.Msg) {
		// Or a worker could have us publish where it may not.
		if report, ok := ownReport(msg, reportPrefix); ok && strings.HasPrefix(msg.Reply, inbox(mtls.Worker, report.Worker)+".") {
			respond(msg, func() *fleetv1.ReportReply { return handle(report) })
		}
	})
	return err
}

// Beat sends a heartbeat to all schedulers. If it is lost, another soon follows.
func (b *Bus) Beat(beat *fleetv1.Report) {
	if data, err := proto.Marshal(beat); err == nil {
		_ = b.conn.Publish(beatPrefix+beat.Worker, data)
	}
}

// OnBeat calls handle for each heartbeat, in order.
func (b *Bus) OnBeat(handle func(*fleetv1.Report)) error {
	_, err := b.conn.Subscribe(beatPrefix+"*", func(msg *nats.Msg) {
		defer daemon.Recover(context.Background(), msg.Subject, nil)
		if beat, ok := ownReport(msg, beatPrefix); ok {
			handle(beat)
		}
	})
	return err
}

// RollCall asks all workers to report now. If it is lost they soon do anyway.
func (b *Bus) RollCall() { _ = b.conn.Publish(rollCallSubject, nil) }

// OnRollCall calls handle for each roll call.
func (b *Bus) OnRollCall(handle func()) error {
	_, err := b.conn.Subscribe(rollCallSubject, func(*nats.Msg) { handle() })
	return err
}

// ActionOf names what an order is for.
func ActionOf(order *fleetv1.Order) string {
	m := order.ProtoReflect()
	if field := m.WhichOneof(m.Descriptor().Oneofs().ByName("action")); field != nil {
		return string(field.Name())
	}
	return "unknown"
}
