// Package lease is a worker's leave to let sandboxes act that could be recovered
// elsewhere. The scheduler recovers none until the last lease that it gave has ended.
package lease

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// Lease has lapsed until it is extended. It goes by the wall clock, which unlike
// timers goes on while a machine stands still.
type Lease struct {
	until atomic.Int64

	mu    sync.Mutex
	term  context.Context
	end   context.CancelFunc
	timer *time.Timer
}

// Until is when it lapses.
func (l *Lease) Until() time.Time { return time.Unix(0, l.until.Load()) }

// Valid reports whether it holds now.
func (l *Lease) Valid() bool { return time.Now().Before(l.Until()) }

// Extend never shortens it.
func (l *Lease) Extend(until time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !until.After(l.Until()) {
		return
	}
	l.settle()
	l.until.Store(until.UnixNano())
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
		l.timer.Reset(min(time.Until(l.Until()), time.Second))
	} else {
		l.timer.Stop()
		l.end()
	}
}
