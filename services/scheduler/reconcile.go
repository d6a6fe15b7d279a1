package scheduler

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// ownCreateSeconds is how long a create is left to its caller's scheduler.
const ownCreateSeconds = 3

// recheck is how soon a worker reports again while a change is under way.
const recheck = 10 * time.Second

// staleStart is within the time for which a worker remembers a placement that is over.
// A start that is older is not ordered again, since its generation may have been used.
const staleStart = 9 * time.Minute

// findings are what a report has shown.
type findings struct {
	// next is how soon another is wanted.
	next time.Duration
	// staleCopy is set if a lease would let a VM act that another may have replaced.
	staleCopy bool
}

// reconcile starts whatever brings a worker and the record together. Rows are
// written before orders go out and read after the report was made, so a reported
// sandbox without a row is truly unknown.
func (s *scheduler) reconcile(ctx context.Context, report *fleetv1.Report) (found findings, err error) {
	reported := make(map[stay]*fleetv1.SandboxStatus, len(report.Sandboxes))
	for _, status := range report.Sandboxes {
		reported[stay{status.SandboxId, report.Worker, status.Generation}] = status
	}
	rows, err := s.db.SandboxListForWorker(ctx, report.Worker)
	found.next = time.Hour
	for i := 0; i < len(rows) && err == nil; i++ {
		p := stay{rows[i].ID, rows[i].Worker, rows[i].Generation}
		var next time.Duration
		next, err = s.repair(ctx, rows[i], reported[p], report.HostUptimeSeconds)
		found.next = min(found.next, next)
		delete(reported, p)
	}
	if err == nil && len(reported) > 0 {
		found.staleCopy, err = s.clearStrays(ctx, reported)
	}
	if found.staleCopy {
		found.next = 0
	}
	return found, err
}

// clearStrays destroys the VMs that the record is done with, and quarantines those
// that it never knew.
func (s *scheduler) clearStrays(ctx context.Context, strays map[stay]*fleetv1.SandboxStatus) (leased bool, err error) {
	var ids []string
	for p := range strays {
		ids = append(ids, p.id)
	}
	list, err := s.db.SandboxListNamed(ctx, ids)
	if err != nil {
		return false, err
	}
	rows := map[string]db.SandboxListNamedRow{}
	for _, row := range list {
		rows[row.ID] = row
	}
	for p, status := range strays {
		row := rows[p.id]
		same := p == stay{row.ID, row.Worker, row.Generation}
		switch {
		case status.Phase == fleetv1.SandboxStatus_QUARANTINED, status.Phase == fleetv1.SandboxStatus_STARTING && row.ID == "":
		case same && lifecycle.Placed(row.State): // It was adopted a moment ago.
		case same, slices.Contains(row.PastGenerations, p.generation), ended(status):
			leased = leased || status.Leased && status.Phase == fleetv1.SandboxStatus_RUNNING
			s.clear(ctx, p, row.State == lifecycle.Suspended)
		default:
			s.quarantine(ctx, p)
		}
	}
	return leased, nil
}

// repair returns how soon the sandbox should be reported again.
func (s *scheduler) repair(ctx context.Context, row db.SandboxListForWorkerRow, status *fleetv1.SandboxStatus, hostUptime int64) (next time.Duration, err error) {
	agreed := agrees(row.State, status)
	if agreed {
		next = s.applyRules(ctx, row, status)
		if status.PolicyVersion != row.PolicyVersion {
			s.once(ctx, "policy", stay{row.ID, row.Worker, row.Generation}, 0, func(ctx context.Context) (db.Sandbox, error) {
				// A worker is only ahead of a record that is from a backup.
				err := s.db.SandboxOutdoPolicy(ctx, db.SandboxOutdoPolicyParams{ID: row.ID, Seen: status.PolicyVersion})
				return db.Sandbox{}, cmp.Or(err, s.enforce(ctx, row.TenantID, row.ID))
			})
		}
	}
	if agreed && row.CaptureID == nil {
		return next, nil
	}
	if row.State == lifecycle.Creating && row.AgeSeconds < ownCreateSeconds {
		return recheck, nil
	}
	full, err := s.db.SandboxGet(ctx, db.SandboxGetParams{ID: row.ID, TenantID: row.TenantID})
	if err == nil && full.State == lifecycle.Lost {
		full, err = s.update(ctx, full, func(ctx context.Context, c *change) error { return c.apply(ctx, lifecycle.Find, nil) })
		row.State, row.Step = full.State, full.Step
	}
	switch {
	case err != nil || full.Step != row.Step || full.State != row.State || !lifecycle.Placed(full.State):
	case row.State == lifecycle.Creating && (row.AgeSeconds > hostUptime || status == nil && time.Since(full.CreateTime) > staleStart):
		// It may have run and been used, before the host went down or since the
		// record's backup. A blank one must not take its place.
		_, err = s.noteEnd(ctx, full, nil)
	case row.State == lifecycle.Resuming && full.LoadID != nil && status == nil && time.Since(time.UnixMicro(row.Step)) > staleStart:
		_, err = s.update(ctx, full, func(ctx context.Context, c *change) error {
			return c.apply(ctx, lifecycle.GiveUp, apierr.Unavailable.New("the resume was cut short long ago; try again"))
		})
	case !agreed && !lifecycle.Busy(row.State):
		s.confirm(ctx, full) // It asks again, since the report may be older than the row.
	default:
		s.carryOn(ctx, full)
	}
	return recheck, err
}
