package worker

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/telemetry"
)

const (
	// startDeadline covers a restore on a busy, emulating host.
	startDeadline = 5 * time.Minute
	// originDeadline covers a template's download, boot and warm start. It is below the scheduler's own.
	originDeadline = 55 * time.Minute
	// controlDeadline bounds one step on a VM that is already there.
	controlDeadline = 30 * time.Second
)

// Placement is one VM of a sandbox. Each later VM has a greater generation.
type Placement struct {
	ID         string `json:"id"`
	Generation int64  `json:"generation"`
}

// sandboxRecord is what the next worker process must know of a sandbox. It is stored
// with the VM, under the format number of machine.json.
type sandboxRecord struct {
	Placement
	Tenant         string            `json:"tenant"`
	Shape          shape.Shape       `json:"shape"`
	TemplateDigest string            `json:"template_digest"`
	PoolHit        bool              `json:"pool_hit"`
	ForBuild       bool              `json:"for_build"`
	TemplateEnv    map[string]string `json:"template_env"`

	// These alone change later, under sandbox.control.
	Policy storedPolicy `json:"policy"`
	// Env has the sandbox's own variables.
	Env map[string]string `json:"env"`
	// Variables are all that the guest has been given. An earlier release noted only the placeholders.
	Variables map[string]string `json:"variables"`
	// Step is that of the last order to run or pause.
	Step   int64 `json:"step"`
	Paused bool  `json:"paused"`
	// OwedEpoch is set while a pooled guest has yet to be configured, to the epoch that it is to get.
	OwedEpoch int32 `json:"owed_epoch"`
	// Held is as in the order to start, until one to run.
	Held        bool `json:"held"`
	Quarantined bool `json:"quarantined"`
	// SharedTicket is that of the last capture that children could start from before it was stored.
	SharedTicket int64 `json:"shared_ticket"`
	// WarmStart is what is still to be run after a boot, in protobuf's wire format.
	WarmStart []byte         `json:"warm_start"`
	Volumes   []volumeRecord `json:"volumes"`
	// Unsynced is set if its guest had not written out its volumes when it was last paused.
	Unsynced bool `json:"unsynced"`
}

type sandbox struct {
	// The record and the VM are set once started is closed. The VM is nil if it
	// never ran, or ended while no worker was there.
	sandboxRecord
	vm      VM
	started chan struct{}
	// configured is closed once its guest may take calls.
	configured chan struct{}
	// life ends when it is destroyed, or the worker stops.
	life   context.Context
	cancel context.CancelFunc
	// inForce and held are what the egress gateway has been told.
	inForce  atomic.Pointer[fleetv1.Policy]
	held     atomic.Bool
	liveness liveness
	activity activity
	// overcommitted is as its worker is.
	overcommitted bool
	// cancelPageOut is set during one.
	cancelPageOut atomic.Pointer[context.CancelFunc]
	// evictAsked is when the scheduler was first asked to suspend it, for its memory. It is nil if that is not wanted.
	evictAsked atomic.Pointer[time.Time]

	// control orders the steps that change a started VM.
	control stepLock
	// newPolicy is one that waits for control, and policyWaits says that there is one.
	newPolicy   atomic.Pointer[fleetv1.Policy]
	policyWaits daemon.Nudge
	orders      singleflight.Group
	startup     atomic.Pointer[startup]

	// disk is set, under retiring, once the VM has ended and all else of it is gone.
	disk     KeptDisk
	retiring stepLock

	// These are guarded by Worker.mu.
	phase   fleetv1.SandboxStatus_Phase
	failure *airlockv1.Failure
	problem *airlockv1.Problem
	ending  ending
	capture *capture
	// rebooted is set if its VM has ended, or is ending, only to boot again.
	rebooted bool
	// pausedForRestart is as in the last order to pause.
	pausedForRestart bool
	// unknownDisk is to a kept disk what quarantine is to a VM.
	unknownDisk bool
}

// stepLock is a mutex for slow steps. It is a channel, because a test's clock can move
// while goroutines wait on a channel, and not while they wait on a sync.Mutex.
type stepLock chan struct{}

func (l stepLock) Lock()   { l <- struct{}{} }
func (l stepLock) Unlock() { <-l }

func (l stepLock) held() bool { return len(l) > 0 }

func (l stepLock) TryLock() bool {
	select {
	case l <- struct{}{}:
		return true
	default:
		return false
	}
}

// logFailure is silent for a sandbox that has been destroyed meanwhile, or a worker that
// is stopping: that is what cut the step short, and nothing went wrong.
func (s *sandbox) logFailure(ctx context.Context, level slog.Level, what string, err error) {
	if s.life.Err() == nil {
		slog.Log(telemetry.WithSandbox(ctx, s.ID), level, what, "error", err)
	}
}

// ending is why a placement was destroyed.
type ending string

const (
	deleted   ending = "it was deleted"
	suspended ending = "it was suspended"
	replaced  ending = "it was rolled back or moved"
	discarded ending = "the operator discarded it"
)

func (w *Worker) newSandbox(phase fleetv1.SandboxStatus_Phase) *sandbox {
	s := &sandbox{started: make(chan struct{}), control: make(stepLock, 1), retiring: make(stepLock, 1), phase: phase}
	s.overcommitted = w.config.realMemoryBytes() > 0
	s.configured = make(chan struct{})
	s.policyWaits = make(daemon.Nudge, 1)
	s.life, s.cancel = context.WithCancel(w.life)
	s.activity.touch()
	return s
}

// beforeAnyOrder runs a new or adopted sandbox's first step in the background, under s.control.
func (s *sandbox) beforeAnyOrder(step func()) {
	if s.OwedEpoch == 0 {
		close(s.configured)
	}
	s.control.Lock()
	go func() {
		defer s.control.Unlock()
		step()
	}()
}

// destroy removes a sandbox. One in quarantine can only be discarded, and no other can.
func (w *Worker) destroy(s *sandbox, why ending) {
	w.mu.Lock()
	if s.ending == "" && s.inQuarantine() != (why == discarded) {
		w.mu.Unlock()
		return
	}
	if s.ending == "" {
		s.phase, s.ending = fleetv1.SandboxStatus_STOPPING, why
	}
	w.mu.Unlock()
	s.cancel()
	<-s.started
	if err := w.removeAllOf(s); err != nil {
		slog.Error("a sandbox was not cleaned up", "sandbox", s.ID, "error", err)
		return // It stays STOPPING, and the order comes again.
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.sandboxes[s.ID] == s || w.ended[s.Placement] == s {
		s.phase = fleetv1.SandboxStatus_ABSENT // Its failure stays, for the calls that it cut.
		w.finish(s)
	}
	if why == discarded {
		w.beatNow.Send()
	}
}

// removedDisk stands for the disk of a sandbox that has been destroyed.
type removedDisk struct{}

func (removedDisk) Remove() error { return nil }

func (w *Worker) removeAllOf(s *sandbox) error {
	s.retiring.Lock()
	defer s.retiring.Unlock()
	if s.disk != nil {
		return s.disk.Remove()
	}
	w.egress.drop(s.Placement)
	if s.vm == nil {
		return nil
	}
	if err := s.vm.Destroy(); err != nil {
		return err
	}
	s.disk = removedDisk{}
	w.pools.giveBack(s.Shape.MemoryMiB)
	return nil
}

// inQuarantine needs Worker.mu.
func (s *sandbox) inQuarantine() bool {
	return s.phase == fleetv1.SandboxStatus_QUARANTINED || s.phase == fleetv1.SandboxStatus_FAILED && s.unknownDisk
}

func (w *Worker) phaseOf(s *sandbox) fleetv1.SandboxStatus_Phase {
	w.mu.Lock()
	defer w.mu.Unlock()
	return s.phase
}

// shift changes a sandbox's phase, unless it has just ended.
func (w *Worker) shift(s *sandbox, from, to fleetv1.SandboxStatus_Phase) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if s.phase == from {
		s.phase = to
	}
	if from == fleetv1.SandboxStatus_QUARANTINED || to == fleetv1.SandboxStatus_QUARANTINED {
		w.beatNow.Send()
	}
}

// adopt takes over the sandboxes of the worker process before this one.
func (w *Worker) adopt() error {
	recovered, err := w.host.Recover()
	if err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, r := range recovered {
		s := w.newSandbox(fleetv1.SandboxStatus_RUNNING)
		s.vm = r.VM
		close(s.started)
		if err := json.Unmarshal(r.Owner, &s.sandboxRecord); err != nil {
			return fmt.Errorf("read a sandbox's record: %w", err)
		}
		if s.vm == nil {
			s.disk = r.Disk
			s.phase = fleetv1.SandboxStatus_FAILED
			s.failure = &airlockv1.Failure{Reason: "the VM ended while its worker was not running"}
			w.ended[s.Placement] = s
			continue
		}
		w.sandboxes[s.ID] = s
		if s.Paused {
			s.phase = fleetv1.SandboxStatus_PAUSED
		}
		if s.Quarantined {
			s.phase = fleetv1.SandboxStatus_QUARANTINED
		}
		w.pools.reserve(s.Shape.MemoryMiB)
		w.snapshots.Serve(s.Placement, s.vm)
		s.vm.ChargeRepliesTo(w.arriving.Account(s.Tenant, s.ID))
		w.egress.want(s.Placement, s.vm, s.Policy.load(), s.Held, !r.NewNetwork)
		s.inForce.Store(s.Policy.load())
		s.held.Store(s.Held)
		s.beforeAnyOrder(func() {
			w.alignWithRecord(s)
			w.finishClaim(s.life, s)
		})
		go w.watch(s)
	}
	return nil
}
