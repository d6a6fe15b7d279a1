package bus

import (
	"context"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
)

// SchedulerSide is what a scheduler needs of the bus. Bus documents the methods.
type SchedulerSide interface {
	Order(ctx context.Context, worker string, order *fleetv1.Order) (*fleetv1.SandboxStatus, error)
	OnReport(handle func(*fleetv1.Report) *fleetv1.ReportReply) error
	OnBeat(handle func(*fleetv1.Report)) error
	RollCall()
	Ping(timeout time.Duration) error
}

// WorkerSide is what a worker needs of the bus. Bus documents the methods.
type WorkerSide interface {
	OnOrder(worker string, handle func(*fleetv1.Order) *fleetv1.SandboxStatus) error
	OnRollCall(handle func()) error
	Report(ctx context.Context, report *fleetv1.Report) (*fleetv1.ReportReply, error)
	Beat(beat *fleetv1.Report)
}
