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

func (l *liveness) giveUp() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cancel != nil {
		l.cancel()
	}
}

// pingUntilEnd asks after the agent while calls are waiting on it.
func (s *sandbox) pingUntilEnd() {
	for {
		select {
		case <-s.machine.Done():
			return
		case <-time.After(pingInterval):
		}
		if s.calls.Load() == 0 {
			continue
		}
		ctx, cancel := context.WithTimeout(context.Background(), silencePatience)
		if s.machine.AwaitAgent(ctx) != nil && ctx.Err() != nil {
			s.liveness.giveUp()
		}
		cancel()
	}
}
