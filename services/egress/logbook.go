package egress

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/daemon"
)

const (
	// maxWaiting is what is held while the scheduler is away. Traffic goes on regardless.
	maxWaiting   = 50_000
	batchEntries = 1000
	batchDelay   = 50 * time.Millisecond
)

// logbook sends all sandboxes' entries to the scheduler, in batches.
type logbook struct {
	store fleetv1.EgressLogServiceClient
	wake  daemon.Nudge

	mu      sync.Mutex
	waiting []*fleetv1.AppendLogRequest_Entry
}

func newLogbook(store fleetv1.EgressLogServiceClient) *logbook {
	return &logbook{store: store, wake: daemon.NewNudge()}
}

func (b *logbook) add(e *fleetv1.AppendLogRequest_Entry) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.waiting) >= maxWaiting {
		return false
	}
	b.waiting = append(b.waiting, e)
	b.wake.Send()
	return true
}

// run ends with ctx, after a last try.
func (b *logbook) run(ctx context.Context) {
	for ctx.Err() == nil {
		select {
		case <-b.wake:
			daemon.Sleep(ctx, batchDelay)
		case <-ctx.Done():
		}
		if err := b.flush(context.WithoutCancel(ctx)); err != nil {
			slog.Warn("log entries were not stored, and are kept", "error", err)
			daemon.Sleep(ctx, time.Second)
			b.wake.Send()
		}
	}
}

func (b *logbook) flush(ctx context.Context) error {
	for {
		b.mu.Lock()
		batch := b.waiting[:min(len(b.waiting), batchEntries)]
		b.mu.Unlock()
		if len(batch) == 0 {
			return nil
		}
		ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
		_, err := b.store.AppendLog(ctx, &fleetv1.AppendLogRequest{Entries: batch})
		if cancel(); err != nil {
			return err
		}
		b.mu.Lock()
		clear(b.waiting[:len(batch)])
		b.waiting = b.waiting[len(batch):]
		more := len(b.waiting) >= batchEntries
		b.mu.Unlock()
		if !more {
			return nil
		}
	}
}
