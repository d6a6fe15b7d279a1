package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/testenv"
)

// workerSandboxes is each worker's capacity, in sandboxes of the default size.
const workerSandboxes = 2000

// worker obeys at once, and reports through the real worker's own loop.
type worker struct {
	name string

	mu        sync.Mutex
	sandboxes map[string]placed
}

type placed struct{ generation, policyVersion int64 }

// joinWorkers returns once the scheduler has answered each.
func joinWorkers(ctx context.Context, fleet *testenv.Fleet, count int) ([]*worker, error) {
	var workers []*worker
	heard := make(chan struct{}, count)
	for i := range count {
		w := &worker{name: fmt.Sprint("simulated-", i), sandboxes: map[string]placed{}}
		identity, err := fleet.Authority.Identity(mtls.Worker, w.name, 24*time.Hour)
		if err != nil {
			return nil, err
		}
		b, err := bus.Connect(fleet.NATSURL, identity)
		if err != nil {
			return nil, err
		}
		context.AfterFunc(ctx, b.Close)
		first := sync.OnceFunc(func() { heard <- struct{}{} })
		r := bus.Reporter{ReportNow: daemon.NewNudge(), Describe: w.describe, Obey: func(*fleetv1.ReportReply, time.Time) { first() }}
		if err := errors.Join(b.OnOrder(w.name, w.obey), b.OnRollCall(r.ReportNow.Send)); err != nil {
			return nil, err
		}
		go r.Run(ctx, b)
		workers = append(workers, w)
	}
	for range count {
		select {
		case <-heard:
		case <-time.After(time.Minute):
			return nil, errors.New("the scheduler did not answer the workers")
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return workers, nil
}

func (p placed) status(id string) *fleetv1.SandboxStatus {
	return &fleetv1.SandboxStatus{SandboxId: id, Generation: p.generation, PolicyVersion: p.policyVersion, Phase: fleetv1.SandboxStatus_RUNNING}
}

func (w *worker) obey(order *fleetv1.Order) *fleetv1.SandboxStatus {
	w.mu.Lock()
	defer w.mu.Unlock()
	if start := order.GetStart(); start != nil {
		w.sandboxes[order.SandboxId] = placed{order.Generation, start.Policy.GetVersion()}
	} else if order.GetDestroy() != nil {
		delete(w.sandboxes, order.SandboxId)
	}
	if p, held := w.sandboxes[order.SandboxId]; held {
		return p.status(order.SandboxId)
	}
	return &fleetv1.SandboxStatus{SandboxId: order.SandboxId, Generation: order.Generation, Phase: fleetv1.SandboxStatus_ABSENT}
}

func (w *worker) describe(whole bool) *fleetv1.Report {
	size := shape.Default
	r := &fleetv1.Report{
		Worker: w.name, Address: w.name + ".test:7703", Vmm: "simulated", HostUptimeSeconds: math.MaxInt32,
		Capacity: &fleetv1.Report_Capacity{
			Cpus: workerSandboxes * size.CPUs, MemoryMib: workerSandboxes * size.MemoryMiB, Sandboxes: workerSandboxes, DiskMib: size.DiskMiB,
		},
		Templates: []string{size.Template}, Origins: []*fleetv1.Shape{size.Proto()}, Pools: []*fleetv1.Report_Pool{{Shape: size.Proto(), Ready: 4}},
	}
	if !whole {
		return r
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for id, p := range w.sandboxes {
		r.Sandboxes = append(r.Sandboxes, p.status(id))
	}
	return r
}
