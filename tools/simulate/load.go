package main

import (
	"context"
	"crypto/rand"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/metadata"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/rpcmeta"
)

// callers is how many creates are in progress when they go as fast as they can.
const callers = 32

// load calls the scheduler as a gateway would.
type load struct {
	scheduler airlockv1.SandboxServiceClient
}

type tally struct {
	mu           sync.Mutex
	began, ended time.Time
	latencies    []time.Duration
	failed       int
	problem      error
}

func (t *tally) perSecond() float64 {
	return float64(len(t.latencies)) / t.ended.Sub(t.began).Seconds()
}

func (t *tally) quantile(q float64) time.Duration {
	if slices.Sort(t.latencies); len(t.latencies) == 0 {
		return 0
	}
	return t.latencies[int(q*float64(len(t.latencies)))].Round(10 * time.Microsecond)
}

// create is timed from when it was due, so a stall counts against all that it delays.
func (l load) create(ctx context.Context, t *tally, due time.Time) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	ctx = metadata.AppendToOutgoingContext(ctx, rpcmeta.Tenant, "default", rpcmeta.IdempotencyKey, rand.Text())
	_, err := l.scheduler.CreateSandbox(ctx, &airlockv1.CreateSandboxRequest{})
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ended = time.Now(); err != nil {
		t.failed, t.problem = t.failed+1, err
	} else {
		t.latencies = append(t.latencies, t.ended.Sub(due))
	}
}

func (l load) paced(ctx context.Context, rate int, length time.Duration) *tally {
	t := &tally{began: time.Now()}
	var calls sync.WaitGroup
	for after := time.Duration(0); after < length; after += max(1, time.Second/time.Duration(rate)) {
		if due := t.began.Add(after); daemon.Sleep(ctx, time.Until(due)) {
			calls.Go(func() { l.create(ctx, t, due) })
		}
	}
	calls.Wait()
	return t
}

func (l load) flatOut(ctx context.Context, more func(begun int) bool) *tally {
	t := &tally{began: time.Now()}
	var begun atomic.Int64
	var calls sync.WaitGroup
	for range callers {
		calls.Go(func() {
			for ctx.Err() == nil && more(int(begun.Add(1))) {
				l.create(ctx, t, time.Now())
			}
		})
	}
	calls.Wait()
	return t
}
