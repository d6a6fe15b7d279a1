package scheduler

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
	"github.com/airlock/airlock/services/scheduler/internal/placement"
)

const (
	// ownCreateSeconds is how long a create is left to its caller's scheduler.
	ownCreateSeconds = 3

	keyLife = 24 * time.Hour
	// deletedRowLife is above keyLife, since a create's key points at its row. Entries
	// of the egress log are kept as long.
	deletedRowLife = 7 * 24 * time.Hour
)

// hear takes in a worker's report. Without the database it says nothing, and the
// worker carries on as it was.
func (s *scheduler) hear(report *fleetv1.Report) *fleetv1.ReportReply {
	ctx, cancel := context.WithTimeout(s.life, queryDeadline)
	defer cancel()
	s.fleet.heardFrom(report.Worker) // A slow database must not make it look silent.
	var reply *fleetv1.ReportReply
	err := s.register(ctx, report)
	if err == nil {
		err = s.reconcile(ctx, report)
	}
	if err == nil {
		reply, err = s.wantedPools(ctx)
	}
	if err == nil {
		reply.Roots, err = s.db.AuthorityCertificates(ctx)
	}
	if err == nil && len(report.Snapshots) > 0 {
		reply.Unwanted, err = s.db.ImageListUnwanted(ctx, report.Snapshots)
	}
	if err != nil && s.life.Err() == nil {
		slog.Warn("a report was not handled", "worker", report.Worker, "error", err)
	}
	return reply
}

// register writes only on a change, since creates queue on the worker's row.
func (s *scheduler) register(ctx context.Context, r *fleetv1.Report) error {
	want := db.WorkerRegisterParams{Name: r.Worker, Address: r.Address, Cpus: r.Capacity.GetCpus(), MemoryMib: r.Capacity.GetMemoryMib(), Sandboxes: r.Capacity.GetSandboxes()}
	w, err := s.db.WorkerGet(ctx, r.Worker)
	if err != nil && !errors.Is(err, pgx.ErrNoRows) {
		return err
	}
	if want != (db.WorkerRegisterParams{Name: w.Name, Address: w.Address, Cpus: w.Cpus, MemoryMib: w.MemoryMib, Sandboxes: w.Sandboxes}) {
		if err := s.db.WorkerRegister(ctx, want); err != nil {
			return err
		}
	}
	s.fleet.update(r, placement.Resources{CPUs: w.UsedCpus, MemoryMiB: w.UsedMemoryMib, Sandboxes: w.UsedSandboxes})
	return nil
}

// reconcile starts whatever brings a worker and the record together. Rows are
// written before orders go out and read after the report was made, so a reported
// sandbox without a row is truly unknown.
func (s *scheduler) reconcile(ctx context.Context, report *fleetv1.Report) error {
	reported, ids := map[stay]*fleetv1.SandboxStatus{}, []string{}
	for _, status := range report.Sandboxes {
		reported[stay{status.SandboxId, report.Worker, status.Generation}] = status
		ids = append(ids, status.SandboxId)
	}
	rows, err := s.db.SandboxListForWorker(ctx, db.SandboxListForWorkerParams{Worker: report.Worker, Reported: ids})
	if err != nil {
		return err
	}
	generations := map[string]int64{}
	for _, row := range rows {
		if generations[row.ID] = row.Generation; row.Worker != report.Worker {
			continue
		}
		p := stay{row.ID, row.Worker, row.Generation}
		status := reported[p]
		delete(reported, p)
		if err := s.repair(ctx, row, p, status, report.HostUptimeSeconds); err != nil {
			return err
		}
	}
	for p, status := range reported {
		if p.generation < generations[p.id] {
			s.clear(p, false)
		} else if status.Phase == fleetv1.SandboxStatus_RUNNING {
			s.quarantine(p)
		}
	}
	return nil
}

func (s *scheduler) repair(ctx context.Context, row db.SandboxListForWorkerRow, p stay, status *fleetv1.SandboxStatus, hostUptime int64) error {
	agreed := agrees(row.State, status)
	if agreed {
		if s.applyRules(row, status); status.PolicyVersion < row.PolicyVersion {
			s.once("policy", p, 0, func(ctx context.Context) (db.Sandbox, error) {
				return db.Sandbox{}, s.enforce(ctx, row.TenantID, row.ID)
			})
		}
	}
	switch {
	case !lifecycle.Placed(row.State):
		s.clear(p, row.State == lifecycle.Suspended)
		return nil
	case agreed && row.CaptureID == nil, row.State == lifecycle.Creating && row.AgeSeconds < ownCreateSeconds:
		return nil
	}
	full, err := s.db.SandboxGet(ctx, db.SandboxGetParams{ID: row.ID, TenantID: row.TenantID})
	switch {
	case err != nil || full.Step != row.Step || full.State != row.State:
	case row.State == lifecycle.Creating && row.AgeSeconds > hostUptime:
		// It may have run and been used before the host went down, and only the
		// word of that was lost. A blank one must not take its place.
		_, err = s.noteEnd(ctx, full, nil)
	case !agreed && !lifecycle.Busy(row.State):
		s.confirm(full) // It asks again, since the report may be older than the row.
	default:
		s.carryOn(full)
	}
	return err
}

// keepHouse acts on deadlines, and prunes old rows.
func (s *scheduler) keepHouse(ctx context.Context) {
	var pruned time.Time
	for daemon.Sleep(ctx, time.Second) {
		now := time.Now()
		err := errors.Join(s.expire(ctx, now), s.trimLogs(ctx), s.adoptCaptures(ctx))
		if now.Sub(pruned) > 10*time.Minute {
			pruned, err = now, errors.Join(err, s.prune(ctx, now))
		}
		if err != nil && ctx.Err() == nil {
			slog.Warn("housekeeping failed", "error", err)
		}
	}
}

// adoptCaptures sees to those that no report leads to, since they hold the collector back.
func (s *scheduler) adoptCaptures(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, queryDeadline)
	defer cancel()
	rows, err := s.db.SandboxListLongCaptures(ctx)
	for _, row := range rows {
		s.carryOn(row)
	}
	return err
}

func (s *scheduler) prune(ctx context.Context, now time.Time) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	return errors.Join(
		s.db.IdempotencyKeyPrune(ctx, now.Add(-keyLife)),
		s.db.SandboxPrune(ctx, now.Add(-deletedRowLife)),
		s.db.EgressLogPrune(ctx, now.Add(-deletedRowLife).UnixNano()),
	)
}
