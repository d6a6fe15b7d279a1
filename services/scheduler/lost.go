package scheduler

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

const (
	defaultLostAfter = 2 * time.Minute
	// minLostAfter leaves room for a few reports within each lease.
	minLostAfter = 4 * bus.BeatInterval
	// deafAfter is the longest that a look may take, or lie behind the last, for us
	// to count as having listened throughout.
	deafAfter = 5 * time.Second
)

// watch finds the workers that are lost. It counts no time in which this scheduler
// could not have heard them.
type watch struct {
	*scheduler
	listeningSince, looked time.Time
}

func (w *watch) look(ctx context.Context) error {
	reading, cancel := context.WithTimeout(ctx, deafAfter)
	defer cancel()
	rows, err := w.db.WorkerListLoads(reading)
	w.fleet.learn(rows...)
	deaf := w.bus.Ping(deafAfter) != nil || err != nil
	if deaf || time.Since(w.looked) > deafAfter {
		w.listeningSince = time.Now()
	}
	if w.looked = time.Now(); time.Since(w.listeningSince) < w.lostAfter {
		return err
	}
	w.fleet.forget(w.lostAfter)
	for _, row := range rows {
		if row.Overdue && w.fleet.silentFor(row.Name) >= w.lostAfter && (!row.Lost || row.UsedSandboxes > 0) {
			w.work.DoChan("lose "+row.Name, func() (any, error) {
				if err := w.lose(ctx, row.Name); err != nil && ctx.Err() == nil {
					slog.Warn("a lost worker's sandboxes were not seen to", "worker", row.Name, "error", err)
				}
				// What is left waits for room, or for the worker.
				return daemon.Sleep(ctx, w.lostAfter/8), nil
			})
		}
	}
	return nil
}

// lose gives a worker up, unless it has reported meanwhile, and sees to its sandboxes.
func (s *scheduler) lose(ctx context.Context, worker string) error {
	listing, cancel := context.WithTimeout(ctx, queryDeadline)
	defer cancel()
	changed, err := s.db.WorkerLose(listing, worker)
	if err != nil {
		return err
	}
	if changed > 0 {
		slog.Error("a worker is lost", "worker", worker)
	}
	rows, err := s.db.SandboxListStranded(listing, worker)
	for i := 0; i < len(rows) && err == nil; i++ {
		_, err = s.update(ctx, rows[i], s.strand)
	}
	return err
}

// strand holds the worker's row, so that no report of its gets a lease meanwhile.
func (s *scheduler) strand(ctx context.Context, c *change) error {
	w, err := c.q.WorkerLock(ctx, c.Worker)
	if err != nil || !w.Lost {
		return err
	}
	why := apierr.SandboxEnded.New("worker %s, which had sandbox %s, is lost", c.Worker, c.ID)
	switch {
	case c.State == lifecycle.Deleting:
		return c.apply(ctx, lifecycle.Finish, nil)
	case c.State == lifecycle.RollingBack && replacesVM(c.Sandbox) && !w.Removed:
		return nil // Its old VM may still run. It is rolled back when the worker returns.
	case c.State == lifecycle.Resuming && c.LoadID != nil, c.State == lifecycle.RollingBack:
		return c.apply(ctx, lifecycle.GiveUp, why) // If its VM has started, that is held.
	case c.CheckpointMillis > 0 && c.ImageID != nil && c.LoadID == nil:
		// With nowhere to go, it may as well wait for its worker and lose nothing.
		image, err := c.q.ImageGet(ctx, *c.ImageID)
		if err != nil || w.Removed || s.claimRoom(ctx, c, image) == nil {
			return cmp.Or(err, c.recover(ctx))
		}
	}
	if c.LoadID != nil {
		c.ImageID = nil // Which VM it has, and whether that is under the lease, is not known.
	}
	if c.State != lifecycle.Lost {
		err = c.apply(ctx, lifecycle.Lose, why)
	}
	if w.Removed && err == nil {
		c.FailureReason = fmt.Sprintf("its worker %s was lost, and has been removed", c.Worker)
		return c.apply(ctx, lifecycle.Die, nil)
	}
	return err
}

// recover puts a sandbox whose VM is gone at its last checkpoint, from which it
// runs again if it did before.
func (c *change) recover(ctx context.Context) error {
	image, err := c.q.ImageGet(ctx, *c.ImageID)
	if err != nil {
		return err
	}
	c.RecoveredFrom, c.Epoch = &image.CreateTime, c.Epoch+1
	c.WantsResume = c.WantsResume || c.State == lifecycle.Running || c.State == lifecycle.Lost && c.PriorState == lifecycle.Running
	return c.apply(ctx, lifecycle.Recover, apierr.SandboxEnded.New("the VM of sandbox %s was lost; it is back at its last checkpoint", c.ID))
}
