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
	mu      sync.Mutex
	ctx     context.Context
	cancel  context.CancelFunc
	still   bool
	changed time.Time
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
	l.still, l.changed = still, time.Now()
}

func (l *liveness) standsStill() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.still
}

func (l *liveness) giveUp(silentSince time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cancel != nil && !l.still && l.changed.Before(silentSince) {
		l.cancel()
	}
}

// tendUntilEnd asks after the agent while calls are waiting on it, and otherwise
// after the guest's activity.
func (s *sandbox) tendUntilEnd() {
	for pinged := time.Now(); ; {
		select {
		case <-s.machine.Done():
			return
		case <-time.After(minSampleGap):
		}
		switch inCall := s.activity.inCall(); {
		case s.liveness.standsStill():
		case inCall && time.Since(pinged) >= pingInterval:
			pinged = time.Now()
			ctx, cancel := context.WithTimeout(context.Background(), silencePatience)
			if s.machine.AwaitAgent(ctx) != nil && ctx.Err() != nil {
				s.liveness.giveUp(pinged)
			}
			cancel()
		case !inCall && s.activity.sampleDue() && s.control.TryLock():
			if !s.liveness.standsStill() {
				s.sampleActivity()
			}
			s.control.Unlock()
		}
	}
}
