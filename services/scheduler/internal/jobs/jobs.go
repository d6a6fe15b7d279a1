// Package jobs runs the scheduler's background work: jobs that outlast the calls
// that ask for them, and chores that repeat. A panic ends only the one that it is in.
package jobs

import (
	"context"
	"log/slog"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/telemetry"
)

// Runner runs work for as long as the scheduler lives.
type Runner struct {
	life    context.Context
	running singleflight.Group
}

// NewRunner makes a Runner whose work ends with life.
func NewRunner(life context.Context) *Runner { return &Runner{life: life} }

// Life ends when the scheduler stops.
func (r *Runner) Life() context.Context { return r.life }

// Job is work in the background that gives a T.
type Job[T any] <-chan singleflight.Result

// Start begins a job, or joins the one that runs under the same key. Of ctx, the
// job takes only the trace.
func Start[T any](ctx context.Context, r *Runner, key string, run func(context.Context) (T, error)) Job[T] {
	return r.running.DoChan(key, func() (_ any, err error) {
		ctx := telemetry.Carry(r.life, ctx)
		defer daemon.Recover(ctx, key, &err)
		return run(ctx)
	})
}

// Wait waits for the job, which goes on if ctx ends first.
func (j Job[T]) Wait(ctx context.Context) (result T, err error) {
	select {
	case done := <-j:
		result, _ = done.Val.(T) // A job that panicked gave nothing.
		return result, done.Err
	case <-ctx.Done():
		return result, ctx.Err()
	}
}

// Every runs a chore now, and again at an interval after each run.
func (r *Runner) Every(interval time.Duration, name string, chore func(context.Context) error) {
	once := func() (err error) {
		defer daemon.Recover(r.life, name, &err)
		return chore(r.life)
	}
	go func() {
		for ; r.life.Err() == nil; daemon.Sleep(r.life, interval) {
			if err := once(); err != nil && r.life.Err() == nil {
				slog.Warn("a chore failed, and will be tried again", "chore", name, "error", err)
			}
		}
	}()
}

// Recovering gives a panic in work as its error, for a goroutine that a call or a job starts.
func Recovering(ctx context.Context, work func() error) func() error {
	return func() (err error) {
		defer daemon.Recover(ctx, "a call's goroutine", &err)
		return work()
	}
}
