package machine

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/vmm"
)

// These are percentages of the memory that a host's VMs may hold.
const (
	// Above throttleAt no guest runs, and the largest are paged out until it is back at unthrottleAt.
	throttleAt   = 90
	unthrottleAt = 80
	// Below calmBelow, guests cannot reach the limit within calmInterval.
	calmBelow = 50
)

const (
	guardInterval = 20 * time.Millisecond
	calmInterval  = 100 * time.Millisecond
	// pageOutsAtOnce keeps one slow machine from holding up the relief.
	pageOutsAtOnce = 2
	// passOverFor is how long a machine that could not be paged out is left alone.
	passOverFor = 10 * time.Second
	// squeezeAfter is how long a VMM may take to pause.
	squeezeAfter = 200 * time.Millisecond
	// sacrificeAfter is how long the throttle lasts before it ends a VM that is nobody's yet.
	sacrificeAfter = 2 * time.Second
)

var errMemoryFull = apierr.NoCapacity.New("the worker's memory filled up while the VM started; try again, or use less of it")

func (h *Host) throttled() bool { return h.throttledSince.Load() != nil }

// ThrottledSince is when the host stopped every guest for want of memory. It is zero while they may run.
func (m *Machine) ThrottledSince() time.Time {
	if since := m.host.throttledSince.Load(); since != nil {
		return *since
	}
	return time.Time{}
}

// GuardMemory keeps the private memory of the host's VMs within limit, until ctx ends.
// It needs neither their owners nor their guests, and no service. Guests that it has stopped by then stay so.
func (h *Host) GuardMemory(ctx context.Context, limit int64) {
	var pagingOut atomic.Int32
	for wait := guardInterval; daemon.Sleep(ctx, wait); {
		bytes, machines := h.PrivateBytes(), h.started()
		if bytes == 0 && h.throttled() && len(machines) > 0 {
			continue // The kernel's count could not be read.
		}
		used := 100 * bytes / limit
		lasted := h.setThrottled(used > throttleAt || h.throttled() && used > unthrottleAt)
		for _, m := range machines {
			m.squeeze(lasted > squeezeAfter && m.mayBeRunning.Load())
			m.followThrottle()
		}
		if h.throttled() && pagingOut.Load() < pageOutsAtOnce {
			began := pageOutLargest(machines, &pagingOut)
			if !began && pagingOut.Load() == 0 && lasted > sacrificeAfter {
				endLargestUnkept(machines)
			}
		}
		wait = guardInterval
		if used < calmBelow {
			wait = calmInterval
		}
	}
}

// setThrottled says how long the throttle has lasted.
func (h *Host) setThrottled(throttled bool) time.Duration {
	since := h.throttledSince.Load()
	switch {
	case throttled && since != nil:
		return time.Since(*since)
	case throttled:
		slog.Warn("guests stand still until some of their memory is on disk")
		h.throttledSince.Store(new(time.Now()))
	case since != nil:
		slog.Info("guests run again", "after", time.Since(*since))
		h.throttledSince.Store(nil)
	}
	return 0
}

// started lists the machines that have had a VMM.
func (h *Host) started() []*Machine {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Values(h.machines)), func(m *Machine) bool { return !m.attached.Load() })
}

// largest gives the machine with the most private memory, of those that qualify, or nil.
func largest(machines []*Machine, qualifies func(*Machine) bool) (found *Machine) {
	var most int64
	for _, m := range machines {
		if !qualifies(m) {
			continue
		}
		if bytes := m.spec.Cgroup.PrivateBytes(); bytes > most {
			found, most = m, bytes
		}
	}
	return found
}

// pageOutLargest does not wait. It reports whether there was a machine to page out.
func pageOutLargest(machines []*Machine, underWay *atomic.Int32) bool {
	m := largest(machines, func(m *Machine) bool {
		failed := m.pageOutFailed.Load()
		free := !m.mayBeRunning.Load() && len(m.turn) == 0
		return free && m.kept.Load() && !m.pagedOut.Load() && (failed == nil || time.Since(*failed) > passOverFor)
	})
	if m == nil || !m.tryTurn() {
		return m != nil
	}
	underWay.Add(1)
	go func() {
		defer underWay.Add(-1)
		defer m.endTurn()
		switch err := m.pageOut(context.Background()); {
		case errors.Is(err, vmm.ErrNotPaused):
			m.mayBeRunning.Store(true) // It has just been adopted.
		case err != nil && !errors.Is(err, errEnded):
			slog.Error("a guest was not paged out", "machine", m.name, "error", err)
			m.pageOutFailed.Store(new(time.Now()))
		}
	}()
	return true
}

// endLargestUnkept is for a VM that is starting, or in a pool. Such a one cannot be paged out, and has nobody's work yet.
func endLargestUnkept(machines []*Machine) {
	ending := func(m *Machine) bool { return m.life.Err() != nil && !m.Ended() }
	if m := largest(machines, func(m *Machine) bool { return !m.kept.Load() }); m != nil && !slices.ContainsFunc(machines, ending) {
		m.Fail(errMemoryFull)
	}
}
