package sandboxes

import (
	"context"
	"slices"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

const (
	// ownCreateSeconds is how long a create is left to its caller's scheduler.
	ownCreateSeconds = 3
	// recheck is how soon a worker reports again while a change is under way.
	recheck = 10 * time.Second
	// staleStart is within the time for which a worker remembers a placement that is over.
	// A start that is older is not ordered again, since its generation may have been used.
	staleStart = 9 * time.Minute
)

// Reconciler repairs the differences between a worker's report and the record.
type Reconciler struct {
	db        *database.DB
	driver    *Driver
	enforcer  *Enforcer
	idleRules idleRules
}

// Findings are what a report has shown.
type Findings struct {
	// Next is how soon another is wanted.
	Next time.Duration
	// ShortestIdle is the shortest idle rule of the worker's sandboxes, or an hour.
	ShortestIdle time.Duration
	// StaleCopy is set if a lease would let a VM act that another may have replaced.
	StaleCopy bool
}

// Reconcile starts whatever brings a worker and the record together. Rows are
// written before orders go out and read after the report was made, so a reported
// sandbox without a row is truly unknown.
func (r *Reconciler) Reconcile(ctx context.Context, report *fleetv1.Report) (Findings, error) {
	reported := make(map[fleet.Placement]*fleetv1.SandboxStatus, len(report.Sandboxes))
	for _, status := range report.Sandboxes {
		reported[fleet.Placement{SandboxID: status.SandboxId, Worker: report.Worker, Generation: status.Generation}] = status
	}
	rows, err := r.db.SandboxListForWorker(ctx, report.Worker)
	if err != nil {
		return Findings{}, err
	}
	soonest := time.Hour
	for _, row := range rows {
		p := fleet.Placement{SandboxID: row.ID, Worker: row.Worker, Generation: row.Generation}
		next, err := r.repair(ctx, p, row, reported[p], report.HostUptimeSeconds)
		if err != nil {
			return Findings{}, err
		}
		soonest = min(soonest, next)
		delete(reported, p)
	}
	staleCopy, err := r.clearStrays(ctx, reported)
	if err != nil || staleCopy {
		return Findings{StaleCopy: staleCopy}, err
	}
	return Findings{Next: soonest, ShortestIdle: shortestIdleRule(rows)}, nil
}

// clearStrays destroys the VMs that the record is done with, and quarantines those that
// it never knew, like such VMs' disks. It reports whether any that it destroys still runs under the lease.
func (r *Reconciler) clearStrays(ctx context.Context, strays map[fleet.Placement]*fleetv1.SandboxStatus) (bool, error) {
	if len(strays) == 0 {
		return false, nil
	}
	var ids []string
	for p := range strays {
		ids = append(ids, p.SandboxID)
	}
	list, err := r.db.SandboxListNamed(ctx, ids)
	if err != nil {
		return false, err
	}
	rows := map[string]db.SandboxListNamedRow{}
	for _, row := range list {
		rows[row.ID] = row
	}
	leased := false
	for p, status := range strays {
		row, recorded := rows[p.SandboxID]
		same := p == fleet.Placement{SandboxID: row.ID, Worker: row.Worker, Generation: row.Generation}
		switch {
		case status.Phase == fleetv1.SandboxStatus_QUARANTINED:
		case p == fleet.Placement{SandboxID: row.ID, Worker: row.DiskWorker, Generation: row.DiskGeneration}:
		case status.Phase == fleetv1.SandboxStatus_STARTING && !recorded:
		case same && lifecycle.Placed(row.State): // It was adopted a moment ago.
		case same, slices.Contains(row.PastGenerations, p.Generation), ended(status) && !status.HasDisk:
			leased = leased || status.Leased && status.Phase == fleetv1.SandboxStatus_RUNNING
			r.driver.destroy(ctx, p, row.State == lifecycle.Suspended)
		default:
			r.driver.quarantine(ctx, p)
		}
	}
	return leased, nil
}

// repair returns how soon the sandbox should be reported again. status is nil if the worker lacks it.
func (r *Reconciler) repair(
	ctx context.Context, p fleet.Placement, row db.SandboxListForWorkerRow, status *fleetv1.SandboxStatus, hostUptime int64,
) (time.Duration, error) {
	agreed := agrees(row.State, status)
	if agreed {
		next := r.idleRules.apply(ctx, row, status)
		if status.PolicyVersion != row.PolicyVersion {
			r.repairPolicy(ctx, p, row.TenantID, status.PolicyVersion)
		}
		if row.PendingCaptureID == nil {
			return next, nil
		}
	}
	if row.State == lifecycle.Creating && row.AgeSeconds < ownCreateSeconds {
		return recheck, nil
	}
	full, err := r.db.SandboxGet(ctx, db.SandboxGetParams{ID: row.ID, TenantID: row.TenantID})
	if err != nil {
		return 0, err
	}
	// The report says nothing of a placement on another worker.
	if placementOf(full) != p {
		return recheck, nil
	}
	if full.State == lifecycle.Lost && !alive(status) {
		r.driver.find(ctx, full)
		return recheck, nil
	}
	if full.State == lifecycle.Lost {
		if full, err = r.driver.update(ctx, full, applying(lifecycle.Find, nil)); err != nil {
			return 0, err
		}
	} else if full.Step != row.Step || full.State != row.State {
		return recheck, nil
	}

	switch {
	case !lifecycle.Placed(full.State):
	case full.State == lifecycle.Creating && status == nil &&
		(row.AgeSeconds > hostUptime || time.Since(full.CreateTime) > staleStart):
		// It may have run and been used, before the host went down or since the
		// record's backup. A blank one must not take its place.
		_, err = r.driver.noteEnd(ctx, full, nil)
	case startsAgain(full) && status == nil && stepAge(full) > staleStart:
		why := apierr.Unavailable.New("the start was cut short long ago; try again")
		_, err = r.driver.update(ctx, full, applying(lifecycle.GiveUp, why))
	case !agreed && (full.State == lifecycle.Running || full.State == lifecycle.Paused):
		r.driver.align(ctx, full) // It asks again, since the report may be older than the row.
	default:
		r.driver.continueWork(ctx, full)
	}
	return recheck, err
}

// startsAgain reports whether a resume or a restart is giving a sandbox a new VM.
func startsAgain(row db.Sandbox) bool {
	return row.State == lifecycle.Resuming && row.LoadingCaptureID != nil ||
		row.State == lifecycle.Restarting && booting(row)
}

// stepAge is the time since the sandbox's present step began.
func stepAge(row db.Sandbox) time.Duration { return time.Since(time.UnixMicro(row.Step)) }

func (r *Reconciler) repairPolicy(ctx context.Context, p fleet.Placement, tenant string, reportedVersion int64) {
	r.driver.runOnce(ctx, "policy", p, 0, func(ctx context.Context) (db.Sandbox, error) {
		// A worker is only ahead of a record that is from a backup.
		err := r.db.SandboxOutdoPolicy(ctx, db.SandboxOutdoPolicyParams{ID: p.SandboxID, Seen: reportedVersion})
		if err != nil {
			return db.Sandbox{}, err
		}
		return db.Sandbox{}, r.enforcer.Enforce(ctx, tenant, p.SandboxID)
	})
}
