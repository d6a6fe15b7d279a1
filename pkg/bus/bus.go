// Package bus carries the messages between schedulers and workers over NATS.
// It promises nothing: any message may be lost, repeated or late.
package bus

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"time"

	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/fleetv1"
)

// ReportInterval is how often a worker reports when nothing changes.
const ReportInterval = 2 * time.Second

const (
	orderPrefix     = "airlock.order."
	reportPrefix    = "airlock.report."
	rollCallSubject = "airlock.rollcall"
)

// WorkerName is the form of a worker's name, which becomes part of a subject.
var WorkerName = regexp.MustCompile(`^[A-Za-z0-9_-]{1,63}$`)

// ErrNobody means that the message reached no one, and so had no effect.
var ErrNobody = nats.ErrNoResponders

// Bus is a connection that heals itself.
type Bus struct{ conn *nats.Conn }

// Connect starts to connect, and keeps at it in the background.
func Connect(url, name string) (*Bus, error) {
	conn, err := nats.Connect(url, nats.Name(name),
		nats.RetryOnFailedConnect(true), nats.MaxReconnects(-1), nats.ReconnectWait(200*time.Millisecond),
		nats.ReconnectBufSize(-1), // A message that waited out an outage would only mislead.
	)
	if err != nil {
		return nil, fmt.Errorf("connect to NATS: %w", err)
	}
	return &Bus{conn}, nil
}

// Close ends the connection.
func (b *Bus) Close() { b.conn.Close() }

func (b *Bus) request(ctx context.Context, subject string, req, reply proto.Message) error {
	data, err := proto.Marshal(req)
	if err != nil {
		return err
	}
	msg, err := b.conn.RequestWithContext(ctx, subject, data)
	if errors.Is(err, nats.ErrReconnectBufExceeded) {
		err = fmt.Errorf("NATS is unreachable: %w", ErrNobody)
	}
	if err != nil {
		return err
	}
	return proto.Unmarshal(msg.Data, reply)
}

func respond(msg *nats.Msg, reply proto.Message) {
	data, err := proto.Marshal(reply)
	if err == nil {
		err = msg.Respond(data)
	}
	if err != nil {
		slog.Warn("an answer was not sent", "subject", msg.Subject, "error", err)
	}
}

// Order sends an order to a worker, and waits for its answer.
func (b *Bus) Order(ctx context.Context, worker string, order *fleetv1.Order) (*fleetv1.SandboxStatus, error) {
	status := new(fleetv1.SandboxStatus)
	return status, b.request(ctx, orderPrefix+worker, order, status)
}

// OnOrder calls handle, concurrently, for each order to the worker.
func (b *Bus) OnOrder(worker string, handle func(*fleetv1.Order) *fleetv1.SandboxStatus) error {
	_, err := b.conn.Subscribe(orderPrefix+worker, func(msg *nats.Msg) {
		order := new(fleetv1.Order)
		if proto.Unmarshal(msg.Data, order) == nil {
			go func() { respond(msg, handle(order)) }()
		}
	})
	return err
}

// Report sends a worker's report to all schedulers, and returns the first answer.
func (b *Bus) Report(ctx context.Context, report *fleetv1.Report) (*fleetv1.ReportReply, error) {
	reply := new(fleetv1.ReportReply)
	return reply, b.request(ctx, reportPrefix+report.Worker, report, reply)
}

// OnReport calls handle, concurrently, for each report. A nil reply is not sent.
func (b *Bus) OnReport(handle func(*fleetv1.Report) *fleetv1.ReportReply) error {
	_, err := b.conn.Subscribe(reportPrefix+"*", func(msg *nats.Msg) {
		report := new(fleetv1.Report)
		if proto.Unmarshal(msg.Data, report) != nil || msg.Subject != reportPrefix+report.Worker {
			return
		}
		go func() {
			if reply := handle(report); reply != nil {
				respond(msg, reply)
			}
		}()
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
