package sandboxes

import (
	"context"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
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
		row, err := d.driver.updateAny(listing, seen, func(ctx context.Context, c *change) error {
			return c.expire(ctx, now)
		})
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
		return c.deleteAtDeadline(ctx)
	case c.State == lifecycle.Suspended:
		c.ExpireTime = nil
		c.WantsResume = false
		c.dirty = true
	case (c.State == lifecycle.Running || c.State == lifecycle.Paused) && c.PendingCaptureID == nil:
		c.DiskOnly = c.ExpireDiskOnly
		return c.beginSuspend(ctx)
	}
	return nil
}

// maxDeadlineGrace is how far a deadline is kept from a call that waits to change it.
const maxDeadlineGrace = time.Minute

// deadlineGraceOf is zero for a request that leaves the deadline alone.
func deadlineGraceOf(req proto.Message) time.Duration {
	switch req := req.(type) {
	case *airlockv1.SuspendSandboxRequest:
		if req.ClearDeadline {
			return maxDeadlineGrace
		}
	case *airlockv1.ResumeSandboxRequest:
		if req.MinTtl != nil {
			return min(max(req.MinTtl.AsDuration(), time.Second), maxDeadlineGrace)
		}
	}
	return 0
}

// postponeDeadline leaves a deadline, if there is one, at least grace away.
func (c *change) postponeDeadline(grace time.Duration) {
	if earliest := time.Now().Add(grace); c.ExpireTime != nil && c.ExpireTime.Before(earliest) {
		c.ExpireTime = &earliest
		c.dirty = true
	}
}

// holdDeadline keeps the deadline from passing during the change that has just been begun.
// The trigger settle_deadline puts it back if that fails.
func (c *change) holdDeadline() {
	c.HeldExpireTime = c.ExpireTime
	c.ExpireTime = nil
}

// extendDeadline leaves the deadline at least ttl away: from now, or from the end of
// the resume that has just been begun.
func (c *change) extendDeadline(ttl time.Duration) {
	earliest := time.Now().Add(ttl)
	switch {
	case c.State == lifecycle.Resuming:
		c.holdDeadline()
		c.MinTtlMillis = ttl.Milliseconds()
	case c.ExpireTime == nil || c.ExpireTime.Before(earliest):
		c.ExpireTime = &earliest
	default:
		return
	}
	// No backup knows a VM that is yet to start, so only one that exists needs telling.
	if c.LoadingCaptureID == nil {
		c.PolicyVersion = nextPolicyVersion(c.PolicyVersion)
	}
	c.dirty = true
}

// announceDeadline tells a sandbox's worker, in the background, that its deadline has changed.
func (e *Enforcer) announceDeadline(ctx context.Context, tenant, id string) {
	e.driver.runOnce(ctx, "deadline", fleet.Placement{SandboxID: id}, 0, func(ctx context.Context) (db.Sandbox, error) {
		return db.Sandbox{}, e.Enforce(ctx, tenant, id)
	})
}
