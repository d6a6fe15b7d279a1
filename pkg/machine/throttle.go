package machine

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/airlock/airlock/pkg/daemon"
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
	// pageOutRetry is how long a machine that could not be paged out is passed over.
	pageOutRetry = 10 * time.Second
)

// throttle is a time in which the host lets no guest run.
type throttle struct {
	since time.Time
	over  chan struct{}
}

func (h *Host) throttled() bool { return h.throttle.Load() != nil }

// Throttle is nil unless the host holds the guest's CPUs for want of memory. It is closed when that is over.
func (m *Machine) Throttle() <-chan struct{} {
	if t := m.host.throttle.Load(); t != nil {
		return t.over
	}
	return nil
}

// GuardMemory keeps the private memory of the host's VMs within limit, until ctx ends.
// It needs neither their owners nor their guests, and no service. Guests that it has stopped by then stay so.
func (h *Host) GuardMemory(ctx context.Context, limit int64) {
	var pagingOut atomic.Int32
	for wait := guardInterval; daemon.Sleep(ctx, wait); {
		used := 100 * h.PrivateBytes() / limit
		h.setThrottled(used > throttleAt || h.throttled() && used > unthrottleAt)
		machines := h.started()
		for _, m := range machines {
			m.followThrottle()
		}
		if h.throttled() && pagingOut.Load() < pageOutsAtOnce {
			h.pageOutLargest(machines, &pagingOut)
		}
		wait = guardInterval
		if used < calmBelow {
			wait = calmInterval
		}
	}
}

func (h *Host) setThrottled(throttled bool) {
	present := h.throttle.Load()
	switch {
	case throttled && present == nil:
		slog.Warn("guests stand still until some of their memory is on disk")
		h.throttle.Store(&throttle{since: time.Now(), over: make(chan struct{})})
	case !throttled && present != nil:
		slog.Info("guests run again", "after", time.Since(present.since))
		h.throttle.Store(nil)
		close(present.over)
	}
}

// started lists the machines that have had a VMM.
func (h *Host) started() []*Machine {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Values(h.machines)), func(m *Machine) bool { return !m.attached.Load() })
}

// pageOutLargest does not wait.
func (h *Host) pageOutLargest(machines []*Machine, underWay *atomic.Int32) {
	var largest *Machine
	var most int64
	for _, m := range machines {
		busy := m.running.Load() || len(m.turn) > 0
		if busy || !m.kept.Load() || m.pagedOut.Load() || time.Now().Before(m.retryPageOut()) {
			continue
		}
		if bytes := m.spec.Cgroup.PrivateBytes(); bytes > most {
			largest, most = m, bytes
		}
	}
	if largest == nil || !largest.tryTurn() {
		return
	}
	underWay.Add(1)
	go func() {
		defer underWay.Add(-1)
		defer largest.endTurn()
		if err := largest.pageOut(context.Background()); err != nil && !errors.Is(err, errEnded) {
			slog.Error("a guest was not paged out", "machine", largest.name, "error", err)
			largest.pageOutFailed.Store(new(time.Now()))
		}
	}()
}

func (m *Machine) retryPageOut() time.Time {
	if failed := m.pageOutFailed.Load(); failed != nil {
		return failed.Add(pageOutRetry)
	}
	return time.Time{}
}
