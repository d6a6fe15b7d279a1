package controlplane

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/testenv"
)

const workerName = "scripted"

// worker obeys every order at once, unless a test has put a hold on it.
type worker struct {
	// onlyBeats stops its reports, each of which has a scheduler read all of its sandboxes.
	onlyBeats    atomic.Bool
	policyOrders atomic.Int32

	mu    sync.Mutex
	vms   map[string]*vm
	holds map[string]*hold
}

type vm struct {
	status   *fleetv1.SandboxStatus
	step     int64
	fromDisk bool
	policy   *fleetv1.Policy
}

// hold keeps one kind of order for one sandbox waiting.
type hold struct {
	reached, released chan struct{}
	noteReached       func()
	failure           error
}

func startWorker(t *testing.T, f *testenv.Fleet) *worker {
	w := &worker{vms: map[string]*vm{}, holds: map[string]*hold{}}
	identity := must(f.Authority.Identity(mtls.Worker, workerName, time.Hour))(t)
	nats := must(bus.Connect(f.NATSURL, identity))(t)
	t.Cleanup(nats.Close)
	check(t, nats.OnOrder(workerName, w.obey))
	go func() {
		for daemon.Sleep(t.Context(), 100*time.Millisecond) {
			report := w.report()
			nats.Beat(report)
			if !w.onlyBeats.Load() {
				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				_, _ = nats.Report(ctx, report) // The next one repeats it.
				cancel()
			}
		}
	}()
	return w
}

func (w *worker) report() *fleetv1.Report {
	const plenty = 1 << 24
	report := &fleetv1.Report{
		Worker:            workerName,
		Address:           "127.0.0.1:1",
		Templates:         []string{"base"},
		Capacity:          &fleetv1.Report_Capacity{Cpus: plenty, MemoryMib: plenty, Sandboxes: plenty, DiskMib: plenty},
		HostUptimeSeconds: plenty,
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, v := range w.vms {
		report.Sandboxes = append(report.Sandboxes, proto.CloneOf(v.status))
	}
	return report
}

// hold takes an action as bus.ActionOf names it.
func (w *worker) hold(sandbox, action string) *hold {
	h := &hold{reached: make(chan struct{}), released: make(chan struct{})}
	h.noteReached = sync.OnceFunc(func() { close(h.reached) })
	w.mu.Lock()
	defer w.mu.Unlock()
	w.holds[sandbox+action] = h
	return h
}

// release lets the order be obeyed, or if failure is set, answered with that.
func (h *hold) release(failure error) {
	h.failure = failure
	close(h.released)
}

func (w *worker) dropHolds() {
	w.mu.Lock()
	defer w.mu.Unlock()
	clear(w.holds)
}

func (w *worker) awaitRelease(order *fleetv1.Order) error {
	w.mu.Lock()
	h := w.holds[order.SandboxId+bus.ActionOf(order)]
	w.mu.Unlock()
	if h == nil {
		return nil
	}
	h.noteReached()
	<-h.released
	return h.failure
}

func (w *worker) obey(order *fleetv1.Order) *fleetv1.SandboxStatus {
	failure := w.awaitRelease(order)
	w.mu.Lock()
	defer w.mu.Unlock()
	v := w.vms[order.SandboxId]
	known := v != nil && v.status.Generation == order.Generation
	start := order.GetStart()
	switch {
	case start != nil && failure != nil:
		return &fleetv1.SandboxStatus{Phase: fleetv1.SandboxStatus_START_FAILED, Problem: apierr.ToProblem(failure)}
	case start != nil && !known:
		v = &vm{fromDisk: start.FromDisk, policy: start.Policy, status: &fleetv1.SandboxStatus{
			SandboxId:     order.SandboxId,
			Generation:    order.Generation,
			Phase:         fleetv1.SandboxStatus_RUNNING,
			PolicyVersion: start.Policy.Version,
		}}
		w.vms[order.SandboxId] = v
	case !known:
		return &fleetv1.SandboxStatus{Phase: fleetv1.SandboxStatus_ABSENT}
	case order.GetDestroy() != nil:
		delete(w.vms, order.SandboxId)
		return &fleetv1.SandboxStatus{Phase: fleetv1.SandboxStatus_ABSENT}
	case order.GetSetPolicy() != nil:
		w.policyOrders.Add(1)
	}
	return v.obey(order, failure)
}

func (v *vm) obey(order *fleetv1.Order, failure error) *fleetv1.SandboxStatus {
	v.step = max(v.step, order.Step)
	switch {
	case failure != nil:
	case order.GetPause() != nil && order.Step == v.step:
		v.status.Phase = fleetv1.SandboxStatus_PAUSED
	case order.GetRun() != nil && order.Step == v.step:
		v.status.Phase = fleetv1.SandboxStatus_RUNNING
	case order.GetSetPolicy().GetVersion() > v.policy.Version:
		v.policy = order.GetSetPolicy()
		v.status.PolicyVersion = v.policy.Version
	}
	status := proto.CloneOf(v.status)
	if failure != nil {
		status.Problem = apierr.ToProblem(failure)
	} else if order.GetCapture() != nil {
		status.Captured = &fleetv1.SandboxStatus_Captured{Ref: &snapshotv1.Ref{Digest: strings.Repeat("a", 64)}}
	}
	return status
}

// vm is what the worker has been told of a sandbox's present VM.
func (w *worker) vm(sandbox string) vm {
	w.mu.Lock()
	defer w.mu.Unlock()
	return *w.vms[sandbox]
}

// reportIdle has a sandbox's present VM seem long unused.
func (w *worker) reportIdle(sandbox string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.vms[sandbox].status.IdleMillis = (24 * time.Hour).Milliseconds()
}
