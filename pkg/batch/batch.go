// Package batch sends the entries of a log in batches, and holds them while
// their store is away. An entry that can never be stored is counted and dropped.
package batch

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/telemetry"
)

const (
	queueBytes   = 64 << 20
	sandboxBytes = 8 << 20
	// entryOverhead is about what an entry takes in memory beyond its size on the wire.
	entryOverhead = 384

	batchEntries  = 1000
	batchBytes    = limits.RequestBytes / 4
	batchDelay    = 50 * time.Millisecond
	storeDeadline = 10 * time.Second
)

var countDropped = telemetry.Counter("airlock.log.dropped", "log", "Log entries that could never be stored")

// Config describes a log.
type Config[T proto.Message] struct {
	// Name labels the log in metrics and warnings.
	Name string
	// Store may get an entry again after it has failed. With apierr.Invalid it says
	// that one of the entries can never be stored.
	Store func(context.Context, []T) error
	// Owner says whose share of the queue an entry takes, as in budget.Budget.Account.
	Owner func(T) (tenant, sandbox string)
	// Done, if set, gets the entries that have been stored or dropped.
	Done func([]T)
}

// Queue holds the entries that are not yet stored.
type Queue[T proto.Message] struct {
	config Config[T]
	budget *budget.Budget
	wake   daemon.Nudge

	mu      sync.Mutex
	waiting []T
}

// New makes a queue.
func New[T proto.Message](config Config[T]) *Queue[T] {
	// Prometheus sees no rise in a series that starts above zero.
	countDropped(config.Name, 0)
	shares := budget.Limits{Name: config.Name + "_log", Total: queueBytes, Sandbox: sandboxBytes}
	return &Queue[T]{config: config, budget: budget.New(shares), wake: daemon.NewNudge()}
}

func costOf(entry proto.Message) int64 { return int64(proto.Size(entry)) + entryOverhead }

// Add never waits. It reports whether there was room. The entry must not change afterwards.
func (q *Queue[T]) Add(entry T) bool {
	if q.budget.Account(q.config.Owner(entry)).Take(costOf(entry)) != nil {
		return false
	}
	q.mu.Lock()
	defer q.mu.Unlock()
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
			slog.Warn("log entries were not stored, and are kept", "log", q.config.Name, "error", err)
			last = !daemon.Sleep(ctx, time.Second)
			q.wake.Send()
		}
	}
}

// flush sends the entries that were waiting when it began.
func (q *Queue[T]) flush(ctx context.Context) error {
	q.mu.Lock()
	waiting := q.waiting
	q.mu.Unlock()
	for len(waiting) > 0 {
		n := batchLength(waiting)
		if err := q.send(ctx, waiting[:n:n]); err != nil {
			return err
		}
		waiting = waiting[n:]
	}
	return nil
}

// batchLength is how many of the first entries fit in a batch. It is at least one.
func batchLength[T proto.Message](entries []T) int {
	size := 0
	for n, entry := range entries {
		size += proto.Size(entry)
		if n == batchEntries || n > 0 && size > batchBytes {
			return n
		}
	}
	return len(entries)
}

// send stores the entries at the head of the queue. It halves a batch that can never
// be stored until it has found the entries to blame.
func (q *Queue[T]) send(ctx context.Context, batch []T) error {
	attempt, cancel := context.WithTimeout(ctx, storeDeadline)
	err := q.config.Store(attempt, batch)
	cancel()
	switch {
	case err == nil:
	case !isPermanent(err, batch):
		return err
	case len(batch) > 1:
		half := len(batch) / 2
		if err := q.send(ctx, batch[:half:half]); err != nil {
			return err
		}
		return q.send(ctx, batch[half:])
	default:
		tenant, sandbox := q.config.Owner(batch[0])
		countDropped(q.config.Name, 1)
		slog.Warn("a log entry can never be stored, and was dropped",
			"log", q.config.Name, "tenant", tenant, "sandbox", sandbox, "error", err)
	}
	q.remove(batch)
	return nil
}

func isPermanent[T proto.Message](err error, batch []T) bool {
	if kind, ours := apierr.KindOf(err); ours {
		return kind == apierr.Invalid || kind == apierr.TooLarge
	}
	// gRPC itself gives this code for a message over the limit.
	if status.Code(err) == codes.ResourceExhausted {
		return true
	}
	return slices.ContainsFunc(batch, func(entry T) bool {
		_, err := proto.Marshal(entry)
		return err != nil
	})
}

// remove takes a batch off the head of the queue.
func (q *Queue[T]) remove(batch []T) {
	for _, entry := range batch {
		q.budget.Account(q.config.Owner(entry)).Release(costOf(entry))
	}
	if q.config.Done != nil {
		q.config.Done(batch)
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	clear(q.waiting[:len(batch)])
	q.waiting = q.waiting[len(batch):]
}
