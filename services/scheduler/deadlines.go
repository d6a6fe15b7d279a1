package scheduler

import (
	"context"
	"time"

	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// deadlines acts on them. One that passed while the record was away may have been
// about to be moved, or may be a backup's, so it is held over for lostAfter.
type deadlines struct {
	*scheduler
	readingSince, read time.Time
}

// expire deletes or suspends the sandboxes whose deadline has come.
func (s *deadlines) expire(ctx context.Context) error {
	now, after := time.Now(), time.Time{}
	if now.Sub(s.read) > deafAfter {
		s.readingSince = now
	}
	if now.Sub(s.readingSince) < s.lostAfter {
		after = s.readingSince
	}
	listing, cancel := context.WithTimeout(ctx, queryDeadline)
	defer cancel()
	due, err := s.db.SandboxListExpired(listing, db.SandboxListExpiredParams{Now: now, After: after, FailedBefore: now.Add(-retryAfter)})
	if err != nil || time.Since(now) > deafAfter {
		return err
	}
	defer func() { s.read = time.Now() }()
	for i := 0; i < len(due) && err == nil; i++ {
		var row db.Sandbox
		row, err = s.updateAny(ctx, db.Sandbox{ID: due[i].ID, TenantID: due[i].TenantID}, func(ctx context.Context, c *change) error {
			switch {
			case c.ExpireTime == nil || c.ExpireTime.After(now) || lifecycle.Gone(c.State):
			case !c.ExpireSuspends:
				return c.apply(ctx, lifecycle.Delete, nil)
			case c.State == lifecycle.Suspended:
				c.ExpireTime, c.WantsResume, c.dirty = nil, false, true
			case (c.State == lifecycle.Running || c.State == lifecycle.Paused) && c.CaptureID == nil:
				return c.beginSuspend(ctx)
			}
			return nil
		})
		if err == nil {
			s.carryOn(ctx, row)
		}
	}
	return err
}
