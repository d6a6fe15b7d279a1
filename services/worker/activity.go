package worker

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/api/agentv1"
)

const (
	// A guest is busy if between two samples it used this share of a core, or moved
	// this many bytes. Servers that only wait stay below both.
	busyCPU   = 0.01
	busyBytes = 512
	// Samples come more rarely as the last call recedes.
	minSampleGap, maxSampleGap = time.Second, 15 * time.Second
)

// activity knows the calls in progress, and since when a sandbox has been idle.
type activity struct {
	mu sync.Mutex
	// calls has when each began, and a channel that is closed at its end.
	calls              map[chan struct{}]time.Time
	lastCall, lastBusy time.Time
	sampled, foundIdle time.Time
	counters           *agentv1.GetActivityResponse
}

func (a *activity) touch() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.lastCall, a.lastBusy = time.Now(), time.Now()
}

// begin counts a call, and returns how many there are.
func (a *activity) begin() (calls int, end func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.calls == nil {
		a.calls = map[chan struct{}]time.Time{}
	}
	ended := make(chan struct{})
	a.calls[ended] = time.Now()
	return len(a.calls), func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.calls, ended)
		close(ended)
		a.lastCall, a.lastBusy = time.Now(), time.Now()
	}
}

func (a *activity) inCall() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return len(a.calls) > 0
}

// awaitYoungCalls waits until each call has ended or reached an age. So a short
// command that races a pause is not left waiting for a resume.
func (a *activity) awaitYoungCalls(age time.Duration) {
	a.mu.Lock()
	calls := maps.Clone(a.calls)
	a.mu.Unlock()
	for ended, began := range calls {
		select {
		case <-ended:
		case <-time.After(age - time.Since(began)):
		}
	}
}

// idle counts, of a running guest, only the time that samples have covered.
func (a *activity) idle(paused bool) time.Duration {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case len(a.calls) > 0:
		return 0
	case paused:
		return time.Since(a.lastBusy)
	default:
		return max(0, a.sampled.Sub(a.lastBusy))
	}
}

// newlyIdle is true once for each stretch in which the samples have found the guest idle.
func (a *activity) newlyIdle() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.sampled.After(a.lastBusy) || a.foundIdle.After(a.lastBusy) {
		return false
	}
	a.foundIdle = a.sampled
	return true
}

// sampleDue leaves a guest alone for so long after a call or a sample.
func (a *activity) sampleDue(rest time.Duration) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	gap := min(max(time.Since(a.lastCall)/4, minSampleGap, rest), maxSampleGap)
	return time.Since(a.lastCall) >= rest && time.Since(a.sampled) >= gap
}

// sampleRest is long where no rule is near. A sample wakes its guest, and those of
// a burst's first sandboxes would take the CPU from its last.
func (w *Worker) sampleRest() time.Duration {
	const restsPerRule = 20
	if w.short.Load() {
		return 0 // Who has been idle longest may matter at any moment.
	}
	return min(time.Duration(w.shortestIdle.Load())*time.Millisecond/restsPerRule, maxSampleGap)
}

// note takes a guest that gave no counters for busy.
func (a *activity) note(counters *agentv1.GetActivityResponse) {
	a.mu.Lock()
	defer a.mu.Unlock()
	now := time.Now()
	window := min(max(now.Sub(a.sampled), minSampleGap), maxSampleGap)
	cpu := time.Duration(counters.GetCpuMicros()-a.counters.GetCpuMicros()) * time.Microsecond
	// A count that fell has lost a cgroup, which is activity too.
	if counters == nil || cpu < 0 || cpu.Seconds() >= busyCPU*window.Seconds() || counters.NetworkBytes-a.counters.GetNetworkBytes() >= busyBytes {
		a.lastBusy = now
	}
	a.sampled, a.counters = now, counters
}

// sampleActivity needs s.control, which keeps the guest running meanwhile.
func (s *sandbox) sampleActivity() {
	ctx, cancel := context.WithTimeout(s.life, 2*time.Second)
	defer cancel()
	counters, _ := agentv1.NewAgentServiceClient(s.vm.Agent()).GetActivity(ctx, &agentv1.GetActivityRequest{})
	s.activity.note(counters)
}
