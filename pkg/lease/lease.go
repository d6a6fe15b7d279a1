// Package lease is a worker's leave to let sandboxes act that could be recovered
// elsewhere. The scheduler recovers none until the last lease that it gave has ended.
package lease

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Now is the time since this host's boot. Unlike the wall clock it is never set
// back, and unlike timers it goes on while the host sleeps.
func Now() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // Every kernel that we run on has it.
	return time.Duration(now.Nano())
}

// Lease has lapsed until it is extended. Its times are those of Now.
type Lease struct {
	// Clock, if set before the first use, takes the place of Now.
	Clock func() time.Duration

	until atomic.Int64

	mu    sync.Mutex
	term  context.Context
	end   context.CancelFunc
	timer *time.Timer
}

func (l *Lease) now() time.Duration {
	if l.Clock != nil {
		return l.Clock()
	}
	return Now()
}

// Until is when it lapses.
func (l *Lease) Until() time.Duration { return time.Duration(l.until.Load()) }

// Valid reports whether it holds now.
func (l *Lease) Valid() bool { return l.now() < l.Until() }

// Extend never shortens it.
func (l *Lease) Extend(until time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if until <= l.Until() {
		return
	}
	l.settle()
	l.until.Store(int64(until))
	if l.term.Err() != nil && l.Valid() {
		l.term, l.end = context.WithCancel(context.Background())
	}
	l.settle()
}

// Term ends when the lease next lapses, and has ended if it does not hold.
func (l *Lease) Term() context.Context {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.settle()
	return l.term
}

// settle ends the term if that is due, and otherwise sees to it for later.
func (l *Lease) settle() {
	if l.term == nil {
		l.term, l.end = context.WithCancel(context.Background())
		l.timer = time.AfterFunc(time.Hour, func() { l.Term() })
	}
	if l.Valid() {
		l.timer.Reset(min(l.Until()-l.now(), time.Second))
	} else {
		l.timer.Stop()
		l.end()
	}
}
