package sandboxes

import (
	"context"
	"time"

	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// Deadlines deletes or suspends the sandboxes whose time has come. A deadline that passed
// while the record was away may have been about to be moved, or may be a backup's, so it is held over.
type Deadlines struct {
	db       *database.DB
	driver   *Driver
	holdOver time.Duration
	// readingSince is the start of the present run of checks with no gap, and lastRead the end of the last check.
	readingSince, lastRead time.Time
}

// Expire is one check. Calls must not overlap.
func (d *Deadlines) Expire(ctx context.Context) error {
	now := time.Now()
	if now.Sub(d.lastRead) > fleet.MaxListeningGap {
		d.readingSince = now
	}
	p := db.SandboxListExpiredParams{Now: now, FailedBefore: now.Add(-suspendRetry)}
	if now.Sub(d.readingSince) < d.holdOver {
		p.After = d.readingSince
	}
	listing, cancel := context.WithTimeout(ctx, database.QueryDeadline)
	defer cancel()
	due, err := d.db.SandboxListExpired(listing, p)
	if err != nil || time.Since(now) > fleet.MaxListeningGap {
		return err
	}
	defer func() { d.lastRead = time.Now() }()

	// One sandbox that cannot be changed must not keep the others from expiring.
	var failures error
	for _, sandbox := range due {
		seen := db.Sandbox{ID: sandbox.ID, TenantID: sandbox.TenantID}
		row, err := d.driver.updateAny(listing, seen, func(ctx context.Context, c *change) error { return c.expire(ctx, now) })
		if err != nil {
			failures = err
			continue
		}
		d.driver.continueWork(ctx, row)
	}
	return failures
}

func (c *change) expire(ctx context.Context, now time.Time) error {
	switch {
	case c.ExpireTime == nil || c.ExpireTime.After(now) || lifecycle.Gone(c.State):
	case !c.ExpireSuspends:
		return c.apply(ctx, lifecycle.Delete, nil)
	case c.State == lifecycle.Suspended:
		c.ExpireTime = nil
		c.WantsResume = false
		c.dirty = true
	case (c.State == lifecycle.Running || c.State == lifecycle.Paused) && c.PendingCaptureID == nil:
		return c.beginSuspend(ctx)
	}
	return nil
}
