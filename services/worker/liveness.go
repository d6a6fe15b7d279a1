package worker

import (
	"context"
	"sync"
	"time"
)

const (
	pingInterval = 15 * time.Second
	// silencePatience is far longer than an agent takes even beside a fork bomb.
	silencePatience = 90 * time.Second
)

// liveness releases the calls that wait on a guest whose kernel has hung.
// Timeouts cannot, since it is the guest that keeps them.
type liveness struct {
	mu     sync.Mutex
	ctx    context.Context
	cancel context.CancelFunc
	// standstill is nil while the guest's CPUs run, and is closed when they start again.
	standstill chan struct{}
	changed    time.Time
}

// current ends when the guest is next found silent.
func (l *liveness) current() context.Context {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ctx == nil || l.ctx.Err() != nil {
		l.ctx, l.cancel = context.WithCancel(context.Background())
	}
	return l.ctx
}

// standStill says that the guest's CPUs stop or start, which excuses its silence.
func (l *liveness) standStill(still bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.changed = time.Now()
	switch {
	case still && l.standstill == nil:
		l.standstill = make(chan struct{})
	case !still && l.standstill != nil:
		close(l.standstill)
		l.standstill = nil
	}
}

// endOfStandstill is nil if the guest runs.
func (l *liveness) endOfStandstill() <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.standstill
}

func (l *liveness) giveUp(silentSince time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cancel != nil && l.standstill == nil && l.changed.Before(silentSince) {
		l.cancel()
	}
}

// tendUntilEnd asks after the agent while calls are waiting on it, and otherwise
// after the guest's activity.
func (w *Worker) tendUntilEnd(s *sandbox) {
	for pinged := time.Now(); ; {
		select {
		case <-s.vm.Done():
			return
		case <-time.After(minSampleGap):
		}
		switch inCall, moved := s.activity.inCall(), s.liveness.endOfStandstill(); {
		case moved != nil:
			w.restUntil(s, moved)
		case inCall && time.Since(pinged) >= pingInterval:
			pinged = time.Now()
			ctx, cancel := s.withPatience(context.Background(), silencePatience)
			if s.vm.AwaitAgent(ctx) != nil && ctx.Err() != nil {
				s.liveness.giveUp(pinged)
			}
			cancel()
		case !inCall && s.activity.sampleDue(w.sampleRest()) && s.control.TryLock():
			if s.liveness.endOfStandstill() == nil && s.vm.ThrottledSince().IsZero() {
				s.sampleActivity()
				w.dropCachesIfShort(s)
			}
			s.control.Unlock()
		}
	}
}
