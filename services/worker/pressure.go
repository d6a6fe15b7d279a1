package worker

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/daemon"
)

// These are percentages of the memory that a worker really has. Guests that outgrow
// what is done here meet machine.Host.GuardMemory, which waits for no scheduler.
const (
	// Above shortAt, idle guests are asked for their caches.
	shortAt = 60
	// Above pressedAt it takes nothing new, and has sandboxes suspended until it is back at relievedAt.
	pressedAt  = 75
	relievedAt = 70
)

const (
	// pressureInterval gives the pools time to go first, and spaces the reports.
	pressureInterval = 500 * time.Millisecond
	// evictPatience is how long a sandbox that is not being suspended keeps others from being asked for.
	evictPatience = 30 * time.Second
	// throttlePatience is how long a suspend that is to free memory waits for its guest to run again and sync.
	throttlePatience = 2 * time.Minute
	// Those that hold less than leastEvictedBytes, as one that is paged out may, come last.
	leastEvictedBytes = 4 << 20
)

// watchMemory runs on a worker that overcommits.
func (w *Worker) watchMemory() {
	for daemon.Sleep(w.life, pressureInterval) {
		used := w.host.PrivateBytes()
		above := func(percent int64) int64 { return used - w.config.realMemoryBytes()*percent/100 }
		w.short.Store(above(shortAt) > 0)
		was := w.pressed.Load()
		pressed := above(pressedAt) > 0 || was && above(relievedAt) > 0
		if pressed != was {
			w.setPressed(pressed)
		}
		if was && pressed {
			w.chooseEvictions(above(relievedAt))
			w.reportNow.Send()
		}
	}
}

func (w *Worker) setPressed(pressed bool) {
	w.pressed.Store(pressed)
	slog.Warn("the pressure on the worker's memory changed", "nearly_full", pressed)
	w.beatNow.Send()
	// With all of it taken, every warm VM gives way.
	if pressed {
		w.pools.reserve(w.config.Capacity.MemoryMib)
	} else {
		w.pools.giveBack(w.config.Capacity.MemoryMib)
		for _, s := range w.liveSandboxes() {
			s.evictAsked.Store(nil)
		}
	}
}

// evictable is a sandbox whose memory could be had back.
type evictable struct {
	*sandbox
	// leaving is set if its suspend is under way.
	leaving bool
	idle    time.Duration
	bytes   int64
}

// chooseEvictions marks those that have been idle longest, and of the busy ones the largest, until they hold so much.
func (w *Worker) chooseEvictions(bytes int64) {
	all := w.evictables()
	slices.SortFunc(all, func(a, b evictable) int {
		return cmp.Or(cmp.Compare(b.idle, a.idle), cmp.Compare(b.bytes, a.bytes))
	})
	for _, e := range all {
		if bytes <= 0 {
			e.evictAsked.Store(nil)
			continue
		}
		e.evictAsked.CompareAndSwap(nil, new(time.Now()))
		// It may be one that cannot be suspended.
		if e.leaving || time.Since(*e.evictAsked.Load()) < evictPatience {
			bytes -= e.bytes
		}
	}
}

func (w *Worker) liveSandboxes() []*sandbox {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Collect(maps.Values(w.sandboxes))
}

// evictables leaves out builds, which a suspend would fail.
func (w *Worker) evictables() (all []evictable) {
	for _, s := range w.liveSandboxes() {
		phase := w.phaseOf(s)
		paused := phase == fleetv1.SandboxStatus_PAUSED
		if !paused && phase != fleetv1.SandboxStatus_RUNNING || s.ForBuild {
			continue
		}
		idle := s.activity.idle(paused)
		usage, err := s.vm.Usage()
		leaving := s.evictAsked.Load() != nil && paused && (s.control.held() || w.isBeingCaptured(s))
		switch {
		case err != nil:
			continue
		case leaving:
			idle = math.MaxInt64 // The pause of its suspend has counted as use.
		case usage.MemoryBytes < leastEvictedBytes:
			idle = -1
		}
		all = append(all, evictable{s, leaving, idle, usage.MemoryBytes})
	}
	return all
}

// dropCachesIfShort asks an idle guest for its clean cache, once each time that it has been busy. It needs s.control.
func (w *Worker) dropCachesIfShort(s *sandbox) {
	if w.short.Load() && s.activity.newlyIdle() {
		ctx, cancel := context.WithTimeout(s.life, syncDeadline)
		defer cancel()
		_ = s.vm.DropCaches(ctx) // One that gives nothing is suspended the sooner.
	}
}

// withPatience is context.WithTimeout for a wait on the VM. Time in which the host has stopped
// all guests does not count, or a guest would lose unwritten data for its neighbours' sake.
func (s *sandbox) withPatience(parent context.Context, patience time.Duration) (context.Context, context.CancelFunc) {
	const step = 250 * time.Millisecond
	if !s.overcommitted {
		return context.WithTimeout(parent, patience)
	}
	ctx, cancel := context.WithCancelCause(parent)
	go func() {
		for patience > 0 && daemon.Sleep(ctx, step) {
			since := s.vm.ThrottledSince()
			// Its own suspend may be all that can end the throttle, and that keeps its memory.
			awaited := s.evictAsked.Load() != nil && time.Since(since) > throttlePatience
			if since.IsZero() || awaited {
				patience -= step
			}
		}
		cancel(context.DeadlineExceeded)
	}()
	return ctx, func() { cancel(nil) }
}
