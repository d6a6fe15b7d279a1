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
	// throttlePatience is how long a step that needs its guest waits for that to run again.
	throttlePatience = 2 * time.Minute
)

// watchMemory runs on a worker that overcommits.
func (w *Worker) watchMemory() {
	for daemon.Sleep(w.life, pressureInterval) {
		used := w.host.PrivateBytes()
		above := func(percent int64) int64 { return used - w.config.MemoryBytes*percent/100 }
		w.short.Store(above(shortAt) > 0)
		was := w.pressed.Load()
		pressed := above(pressedAt) > 0 || was && above(relievedAt) > 0
		if pressed != was {
			w.setPressed(pressed)
		}
		if was {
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
	}
}

// evictable is a sandbox whose memory could be had back.
type evictable struct {
	*sandbox
	idle  time.Duration
	bytes int64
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
		if time.Since(*e.evictAsked.Load()) < evictPatience {
			bytes -= e.bytes
		}
	}
}

// evictables leaves out builds, which a suspend would fail.
func (w *Worker) evictables() (all []evictable) {
	w.mu.Lock()
	sandboxes := slices.Collect(maps.Values(w.sandboxes))
	w.mu.Unlock()
	for _, s := range sandboxes {
		phase := w.phaseOf(s)
		paused := phase == fleetv1.SandboxStatus_PAUSED
		if !paused && phase != fleetv1.SandboxStatus_RUNNING || s.ForBuild {
			continue
		}
		idle := s.activity.idle(paused)
		if paused && s.evictAsked.Load() != nil {
			idle = math.MaxInt64 // The pause of its suspend has counted as use.
		}
		if usage, err := s.vm.Usage(); err == nil {
			all = append(all, evictable{s, idle, usage.MemoryBytes})
		}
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

// awaitCPUs comes before a wait for the guest that is too short to outlast the host's throttle.
func (s *sandbox) awaitCPUs() {
	if over := s.vm.Throttle(); over != nil {
		select {
		case <-over:
		case <-s.life.Done():
		case <-s.vm.Done():
		case <-time.After(throttlePatience):
		}
	}
}
