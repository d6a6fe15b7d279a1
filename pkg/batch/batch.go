// Package batch sends the entries of a log in batches, and holds them while
// their store is away.
package batch

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/daemon"
)

const (
	maxWaiting   = 50_000
	batchEntries = 1000
	batchDelay   = 50 * time.Millisecond
)

// Queue holds the entries that are not yet stored.
type Queue[T any] struct {
	store func(context.Context, []T) error
	wake  daemon.Nudge

	mu      sync.Mutex
	waiting []T
}

// New makes a queue. store may get an entry again after it has failed.
func New[T any](store func(context.Context, []T) error) *Queue[T] {
	return &Queue[T]{store: store, wake: daemon.NewNudge()}
}

// Add never waits. It reports whether there was room.
func (q *Queue[T]) Add(entry T) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.waiting) >= maxWaiting {
		return false
	}
	q.waiting = append(q.waiting, entry)
	q.wake.Send()
	return true
}

// Run ends with ctx, after a last try.
func (q *Queue[T]) Run(ctx context.Context) {
	for last := false; !last; {
		select {
		case <-q.wake:
			daemon.Sleep(ctx, batchDelay)
		case <-ctx.Done():
		}
		last = ctx.Err() != nil
		if err := q.flush(context.WithoutCancel(ctx)); err != nil {
			slog.Warn("log entries were not stored, and are kept", "error", err)
			last = !daemon.Sleep(ctx, time.Second)
			q.wake.Send()
		}
	}
}

func (q *Queue[T]) flush(ctx context.Context) error {
	for full := true; full; {
		q.mu.Lock()
		batch := q.waiting[:min(len(q.waiting), batchEntries)]
		q.mu.Unlock()
		if len(batch) == 0 {
			return nil
		}
		ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
		err := q.store(ctx, batch)
		if cancel(); err != nil {
			return err
		}
		q.mu.Lock()
		clear(q.waiting[:len(batch)])
		q.waiting, full = q.waiting[len(batch):], len(batch) == batchEntries
		q.mu.Unlock()
	}
	return nil
}
