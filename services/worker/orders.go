package worker

import (
	"context"
	"fmt"
	"maps"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/telemetry"
)

// tombstoneLife is far longer than a message can be delayed.
const tombstoneLife = 10 * time.Minute

type tombstone struct {
	status *fleetv1.SandboxStatus
	at     time.Time
}

// obey carries out an order, which may be late or a repeat.
func (w *Worker) obey(order *fleetv1.Order) *fleetv1.SandboxStatus {
	if !w.awaitHeard() || w.displaced.Load() {
		return nil // It may be meant for another machine.
	}
	if meantFor := order.GetStart().GetIncarnation(); meantFor != "" && meantFor != w.incarnation {
		// The placement may have ended under an earlier run, and only the record knows.
		return &fleetv1.SandboxStatus{Incarnation: w.incarnation}
	}
	ctx, end := telemetry.Phase(telemetry.WithSandbox(telemetry.Continue(w.life, order.Traceparent), order.SandboxId), "worker."+bus.ActionOf(order))
	status := w.carryOut(ctx, order)
	end(apierr.FromProblem(status.Problem))
	if w.leftUnconfigured(order.SandboxId) {
		return nil // No step was taken on it, so the next worker must get the order.
	}
	return status
}

func (w *Worker) carryOut(ctx context.Context, order *fleetv1.Order) *fleetv1.SandboxStatus {
	p := Placement{order.SandboxId, order.Generation}
	if publish := order.GetPublishBase(); publish != nil {
		status := absent(p)
		status.Problem = apierr.ToProblem(w.origins.PublishBase(w.life, publish.StoreId))
		return status
	}
	if order.GetStart() != nil || order.GetDestroy() != nil {
		if hindrance := w.clearEarlier(p, order); hindrance != nil {
			return hindrance
		}
	}
	s := w.lookUp(ctx, p, order)
	if s == nil {
		w.mu.Lock()
		defer w.mu.Unlock()
		if t, ok := w.finished[p]; ok && order.GetDestroy() == nil {
			return t.status
		}
		return absent(p)
	}
	var captured *fleetv1.SandboxStatus_Captured
	var usage *airlockv1.Usage
	var diskMiB int32
	var err, notStarted error
	switch action := order.Action.(type) {
	case *fleetv1.Order_Start_:
		<-s.started
	case *fleetv1.Order_Destroy_:
		w.destroy(s, endingOf(action.Destroy))
	case *fleetv1.Order_Measure_:
		usage = s.measure()
	case *fleetv1.Order_Quarantine_:
		err = w.quarantine(s)
	case *fleetv1.Order_SetPolicy:
		w.setPolicy(s, action.SetPolicy, order.Env)
	case *fleetv1.Order_Run_:
		err = s.join(order, func() error { return w.run(s, order.Step) })
		notStarted = s.awaitStartup(order.Step)
	case *fleetv1.Order_Stop_:
		w.stop(s, order.Step)
	case *fleetv1.Order_Grow_:
		diskMiB, err = w.joinGrowth(s, action.Grow.GetDiskMib())
	case *fleetv1.Order_GrowVolumes_:
		err = w.growVolumes(s, action.GrowVolumes.GetVolumes())
	case *fleetv1.Order_Pause_:
		err = s.join(order, func() error { return w.pause(s, order.Step, action.Pause) })
	case *fleetv1.Order_Capture_:
		captured, err = w.capture(ctx, s, action.Capture)
	case *fleetv1.Order_Fetch:
		err = s.join(order, func() error {
			<-s.started
			return w.snapshots.Fetch(s.life, s.Placement, s.vm, action.Fetch.GetDigest())
		})
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	status := s.status()
	status.Shared = order.GetCapture() != nil && captured == nil && err == nil
	status.DiskMib = diskMiB
	if notStarted != nil {
		status.StartProblem = apierr.ToProblem(notStarted)
	}
	if status.Captured, status.Usage = captured, usage; err != nil {
		status.Problem = apierr.ToProblem(err)
	}
	return status
}

func endingOf(order *fleetv1.Order_Destroy) ending {
	switch {
	case order.GetQuarantined():
		return discarded
	case order.GetSuspended():
		return suspended
	default:
		return deleted
	}
}

// measure gives nil where there is no VM.
func (s *sandbox) measure() *airlockv1.Usage {
	select {
	case <-s.started:
	default:
		return nil
	}
	if s.vm == nil {
		return nil
	}
	u, err := s.vm.Usage()
	if err != nil {
		return nil
	}
	usage := &airlockv1.Usage{
		CpuTime: durationpb.New(u.CPU), MemoryBytes: u.MemoryBytes, DiskBytes: u.DiskBytes, UnsavedDiskBytes: u.UnsavedBytes,
	}
	if stall := s.vm.Stall(); stall != nil {
		usage.Stall = &airlockv1.Stall{Duration: durationpb.New(time.Since(stall.Since)), Reason: rawtext.Encode(stall.Why)}
	}
	return usage
}

// join gives the repeats of a slow order the outcome of the first. Only the last
// of them is still being waited for.
func (s *sandbox) join(order *fleetv1.Order, act func() error) error {
	_, err, _ := s.orders.Do(fmt.Sprintf("%T %d %s", order.Action, order.Step, order.GetFetch().GetDigest()), func() (any, error) { return nil, act() })
	return err
}

// joinGrowth is join for an order to grow.
func (w *Worker) joinGrowth(s *sandbox, mib int32) (int32, error) {
	grown, err, _ := s.orders.Do(fmt.Sprint("grow ", mib), func() (any, error) { return w.grow(s, mib) })
	return grown.(int32), err
}

// clearEarlier destroys the generation that a start replaces. While any earlier one
// is there, it gives the answer to the order.
func (w *Worker) clearEarlier(p Placement, order *fleetv1.Order) *fleetv1.SandboxStatus {
	earlier := func() *sandbox {
		w.mu.Lock()
		defer w.mu.Unlock()
		if s := w.sandboxes[p.ID]; s != nil && s.Generation < p.Generation {
			return s
		}
		return nil
	}
	start := order.GetStart()
	if s := earlier(); s != nil && s.Generation == start.GetReplaces() && s.Generation != start.GetKeptDisk() {
		w.destroy(s, replaced)
	}
	s, status := earlier(), absent(p)
	switch {
	case s == nil:
		return nil
	case w.phaseOf(s) != fleetv1.SandboxStatus_QUARANTINED:
		status.Phase = fleetv1.SandboxStatus_STOPPING
		w.reportNow.Send() // The scheduler then has it destroyed, or quarantined.
	case order.GetStart() != nil:
		status.Phase, status.Problem = fleetv1.SandboxStatus_START_FAILED, apierr.ToProblem(apierr.WrongState.New(
			"worker %s has a VM of sandbox %s that the record does not know; the operator must adopt or discard it", w.config.Name, p.ID))
	}
	return status
}

func absent(p Placement) *fleetv1.SandboxStatus {
	return &fleetv1.SandboxStatus{SandboxId: p.ID, Generation: p.Generation, Phase: fleetv1.SandboxStatus_ABSENT}
}

// lookUp finds the placement's sandbox, and begins it if the order says to.
func (w *Worker) lookUp(ctx context.Context, p Placement, order *fleetv1.Order) *sandbox {
	w.mu.Lock()
	defer w.mu.Unlock()
	if s := w.ended[p]; s != nil {
		return s
	}
	if s := w.sandboxes[p.ID]; s != nil {
		if s.Placement != p {
			return nil
		}
		return s
	}
	if _, over := w.finished[p]; over {
		return nil
	}
	if order.GetDestroy() != nil {
		// The order to start it may still be on its way.
		w.finished[p] = tombstone{absent(p), time.Now()}
	}
	start := order.GetStart()
	if start == nil {
		return nil
	}
	s := w.newSandbox(fleetv1.SandboxStatus_STARTING)
	s.sandboxRecord = sandboxRecord{
		Placement: p, Tenant: start.Tenant, Shape: shape.FromProto(start.Shape),
		Policy: storePolicy(start.Policy), Env: start.Env, Step: order.Step, Held: start.Held, ForBuild: start.ForBuild,
		Volumes: recordVolumes(start.Volumes),
	}
	s.inForce.Store(start.Policy)
	s.held.Store(start.Held)
	w.sandboxes[p.ID] = s
	w.pools.reserve(s.Shape.MemoryMiB)
	go w.launch(telemetry.WithSandbox(telemetry.Carry(s.life, ctx), p.ID), s, s.sandboxRecord, start)
	return s
}

// finish replaces a sandbox by its tombstone. The caller holds w.mu.
func (w *Worker) finish(s *sandbox) {
	s.cancel()
	if w.sandboxes[s.ID] == s {
		delete(w.sandboxes, s.ID)
	}
	delete(w.ended, s.Placement)
	w.finished[s.Placement] = tombstone{s.status(), time.Now()}
}

func (w *Worker) forgetOldTombstones() {
	w.mu.Lock()
	defer w.mu.Unlock()
	maps.DeleteFunc(w.finished, func(_ Placement, t tombstone) bool { return time.Since(t.at) > tombstoneLife })
}

// status needs Worker.mu.
func (s *sandbox) status() *fleetv1.SandboxStatus {
	return &fleetv1.SandboxStatus{
		SandboxId: s.ID, Generation: s.Generation, Phase: s.phase, PolicyVersion: s.inForce.Load().GetVersion(),
		Held: s.held.Load(), Leased: s.inForce.Load().GetLeased(), PoolHit: s.PoolHit, TemplateDigest: s.TemplateDigest, Failure: s.failure, Problem: s.problem,
		Lost:    s.phase == fleetv1.SandboxStatus_FAILED && s.vm == nil,
		HasDisk: s.phase == fleetv1.SandboxStatus_FAILED, Rebooted: s.rebooted,
	}
}
