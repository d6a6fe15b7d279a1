package worker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/vmm"
)

const (
	// startDeadline covers the first boot of a size on a busy, emulating host.
	startDeadline = 5 * time.Minute
	// controlDeadline bounds one step on a VM that is already there.
	controlDeadline = 30 * time.Second
)

// placement is one stay of a sandbox on a worker.
type placement struct {
	ID         string `json:"id"`
	Generation int64  `json:"generation"`
}

// lease is what the next worker process must know of a sandbox. It is stored
// with the machine, under that record's format number.
type lease struct {
	placement
	Tenant         string      `json:"tenant"`
	Shape          shape.Shape `json:"shape"`
	TemplateDigest string      `json:"template_digest"`
	PoolHit        bool        `json:"pool_hit"`
	// Policy alone changes later, under sandbox.control.
	Policy storedPolicy `json:"policy"`
}

type sandbox struct {
	// lease and machine are fixed once started is closed. The machine is nil if
	// it never ran, or ended while no worker was there.
	lease
	machine       *machine.Machine
	started       chan struct{}
	cancel        context.CancelFunc
	policyVersion atomic.Int64
	calls         atomic.Int32
	liveness      liveness

	// control orders the steps that change a started VM.
	control sync.Mutex

	// These are guarded by worker.mu.
	phase   fleetv1.SandboxStatus_Phase
	failure *airlockv1.Failure
}

// launch brings a sandbox to RUNNING, or leaves nothing of it.
func (w *worker) launch(ctx context.Context, s *sandbox, env map[string]string) {
	defer close(s.started)
	defer s.cancel()
	m, l, err := w.obtain(ctx, s.lease, env)

	w.mu.Lock()
	defer w.mu.Unlock()
	if err != nil {
		slog.Error("a sandbox did not start", "sandbox", s.ID, "error", err)
		w.pools.giveBack(s.Shape.MemoryMiB)
		s.phase, s.failure = fleetv1.SandboxStatus_START_FAILED, &airlockv1.Failure{Reason: rawtext.Encode(err.Error())}
		// A start that our own stopping cut short is left for the next worker.
		if w.life.Err() != nil {
			s.phase = fleetv1.SandboxStatus_STARTING
			return
		}
		w.finish(s)
		return
	}
	s.machine, s.PoolHit = m, l.PoolHit
	if s.phase == fleetv1.SandboxStatus_STARTING {
		s.phase = fleetv1.SandboxStatus_RUNNING
	}
	go w.watch(s)
}

// obtain claims a warm VM, or failing that restores one.
func (w *worker) obtain(ctx context.Context, l lease, env map[string]string) (*machine.Machine, lease, error) {
	identity := machine.Identity{Hostname: l.ID, Epoch: 1, Env: map[string]string{}}
	maps.Copy(identity.Env, w.origins.Templates()[l.Shape.Template].Env)
	maps.Copy(identity.Env, env)
	maps.Copy(identity.Env, placeholders(l.Policy.load()))

	if m := w.pools.take(l.Shape); m != nil {
		l.PoolHit = true
		err := w.handOver(ctx, m, l, identity)
		if err == nil {
			return m, l, nil
		}
		slog.Warn("a pooled VM was unfit", "sandbox", l.ID, "error", err)
	}
	l.PoolHit = false
	m, err := w.origins.Clone(ctx, l.Shape, false)
	if err == nil {
		err = w.handOver(ctx, m, l, identity)
	}
	return m, l, err
}

// handOver makes a clone the sandbox's own, or destroys it.
func (w *worker) handOver(ctx context.Context, m *machine.Machine, l lease, identity machine.Identity) error {
	ctx, cancel := context.WithTimeout(ctx, controlDeadline)
	defer cancel()
	// While the guest is being set up.
	served := make(chan error, 1)
	go func() { served <- w.egress.serve(l.placement, m, l.Policy.load()) }()
	var err error
	if l.PoolHit {
		err = m.VM().Resume(ctx)
	}
	if err == nil {
		err = m.Trust(ctx, w.pools.roots())
	}
	if err == nil {
		err = m.Configure(ctx, identity)
	}
	if err = errors.Join(err, <-served); err == nil {
		err = m.Keep(l)
	}
	if err != nil {
		w.egress.drop(l.ID)
		return errors.Join(err, m.Destroy())
	}
	return nil
}

// watch reports a VM that ends by itself.
func (w *worker) watch(s *sandbox) {
	s.pingUntilEnd()
	w.mu.Lock()
	if s.phase == fleetv1.SandboxStatus_STOPPING {
		w.mu.Unlock()
		return
	}
	s.phase, s.failure = fleetv1.SandboxStatus_FAILED, &airlockv1.Failure{Reason: s.machine.Reason(), Console: s.machine.Console()}
	w.mu.Unlock()
	slog.Warn("a sandbox failed", "sandbox", s.ID, "reason", s.machine.Reason())
	// The scheduler records the failure and orders the remains destroyed. So by
	// the time that a waiting caller is let go, the record agrees with its error.
	w.reportUp.Send()
	daemon.Sleep(w.life, time.Second)
	w.egress.drop(s.ID)
	if err := s.machine.Destroy(); err != nil {
		slog.Error("a failed sandbox was not cleaned up", "sandbox", s.ID, "error", err)
	}
}

// destroy removes a sandbox, in whatever phase.
func (w *worker) destroy(s *sandbox) {
	w.mu.Lock()
	s.phase = fleetv1.SandboxStatus_STOPPING
	w.mu.Unlock()
	s.cancel()
	<-s.started
	w.egress.drop(s.ID)
	if s.machine != nil {
		if err := s.machine.Destroy(); err != nil {
			slog.Error("a sandbox was not cleaned up", "sandbox", s.ID, "error", err)
			return // It stays STOPPING, and the order comes again.
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.sandboxes[s.ID] == s {
		if s.machine != nil {
			w.pools.giveBack(s.Shape.MemoryMiB)
		}
		s.phase = fleetv1.SandboxStatus_ABSENT // Its failure stays, for the calls that it cut.
		w.finish(s)
	}
}

// quarantine pauses a VM that the record does not know. It may be someone's work.
func (w *worker) quarantine(s *sandbox) {
	w.step(s, fleetv1.SandboxStatus_RUNNING, fleetv1.SandboxStatus_QUARANTINED, vmm.VM.Pause)
}

// readmit undoes quarantine.
func (w *worker) readmit(s *sandbox) {
	w.step(s, fleetv1.SandboxStatus_QUARANTINED, fleetv1.SandboxStatus_RUNNING, vmm.VM.Resume)
}

// step takes a sandbox from one phase to another, if it is in the first.
func (w *worker) step(s *sandbox, from, to fleetv1.SandboxStatus_Phase, act func(vmm.VM, context.Context) error) {
	s.control.Lock()
	defer s.control.Unlock()
	if w.phaseOf(s) != from {
		return
	}
	ctx, cancel := context.WithTimeout(w.life, controlDeadline)
	defer cancel()
	if err := act(s.machine.VM(), ctx); err != nil {
		slog.Error("a VM did not obey", "sandbox", s.ID, "wanted", to, "error", err)
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if s.phase == from {
		s.phase = to
	}
}

func (w *worker) phaseOf(s *sandbox) fleetv1.SandboxStatus_Phase {
	w.mu.Lock()
	defer w.mu.Unlock()
	return s.phase
}

// adopt takes over the sandboxes of the worker process before this one.
func (w *worker) adopt() error {
	recovered, err := w.host.Recover()
	if err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, r := range recovered {
		s := &sandbox{machine: r.Machine, started: make(chan struct{}), cancel: func() {}, phase: fleetv1.SandboxStatus_RUNNING}
		close(s.started)
		if err := json.Unmarshal(r.Owner, &s.lease); err != nil {
			return fmt.Errorf("read a sandbox's record: %w", err)
		}
		w.sandboxes[s.ID] = s
		if s.machine == nil {
			s.phase, s.failure = fleetv1.SandboxStatus_FAILED, &airlockv1.Failure{Reason: "the VM ended while its worker was not running"}
			continue
		}
		w.pools.reserve(s.Shape.MemoryMiB)
		w.egress.want(s.placement, s.machine, s.Policy.load())
		s.policyVersion.Store(s.Policy.load().Version)
		go w.watch(s)
		// It may have been quarantined. If it still should be, the order will come.
		go w.step(s, fleetv1.SandboxStatus_RUNNING, fleetv1.SandboxStatus_RUNNING, vmm.VM.Resume)
	}
	return nil
}
