package scheduler

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

const (
	// reportsPerSecond is what a large fleet is asked for in all.
	reportsPerSecond = 50
	// maxHearing keeps a roll call from taking all our connections to the database.
	maxHearing = 4
)

// hear takes in a worker's report. Without the database it says nothing, and the
// worker carries on as it was.
func (s *scheduler) hear(report *fleetv1.Report) *fleetv1.ReportReply {
	select {
	case s.hearing <- struct{}{}:
		defer func() { <-s.hearing }()
	case <-time.After(bus.BeatInterval): // It is sent again.
		return nil
	}
	ctx, cancel := context.WithTimeout(s.life, queryDeadline)
	defer cancel()
	reply, err := s.answerReport(ctx, report)
	if err != nil {
		if s.life.Err() == nil {
			slog.Warn("a report was not handled", "worker", report.Worker, "error", err)
		}
		return nil
	}
	return reply
}

func (s *scheduler) answerReport(ctx context.Context, r *fleetv1.Report) (*fleetv1.ReportReply, error) {
	// From here on, nothing of this worker's is recovered elsewhere for lostAfter.
	w, err := s.db.WorkerRegister(ctx, db.WorkerRegisterParams{
		Name: r.Worker, Machine: r.Machine, Address: r.Address, Cpus: r.Capacity.GetCpus(), MemoryMib: r.Capacity.GetMemoryMib(), Sandboxes: r.Capacity.GetSandboxes(),
		PatienceSeconds: s.lostAfter.Seconds(),
	})
	if errors.Is(err, pgx.ErrNoRows) {
		return &fleetv1.ReportReply{Displaced: true, NextMillis: bus.BeatInterval.Milliseconds()}, nil
	}
	if err != nil {
		return nil, err
	}
	s.noteWorker(w)
	found, err := s.reconcile(ctx, r)
	if err != nil {
		return nil, err
	}
	usual := min(time.Duration(s.fleet.size())*time.Second/reportsPerSecond, s.lostAfter/4)
	reply := &fleetv1.ReportReply{Removed: w.Removed, NextMillis: max(bus.BeatInterval, min(usual, found.next)).Milliseconds()}
	// The last quarter allows for clocks and timers that are late.
	if !found.staleCopy && !w.Removed {
		reply.LeaseMillis = s.lostAfter.Milliseconds() * 3 / 4
	}
	if !w.Draining && !w.Removed {
		reply.Pools, err = s.wantedPools(ctx)
	}
	if err == nil {
		reply.Roots, err = s.roots(ctx)
	}
	if err == nil && len(r.Snapshots) > 0 {
		reply.Unwanted, err = s.db.ImageListUnwanted(ctx, r.Snapshots)
	}
	var templates []string
	for _, o := range r.Origins {
		if template.IsDigest(o.Template) {
			templates = append(templates, o.Template)
		}
	}
	if err == nil && len(templates) > 0 {
		reply.UnwantedTemplates, err = s.db.TemplateListUnwanted(ctx, templates)
	}
	return reply, err
}

func (s *scheduler) noteWorker(w db.Worker) {
	s.fleet.learn(db.WorkerListLoadsRow{
		Name: w.Name, UsedCpus: w.UsedCpus, UsedMemoryMib: w.UsedMemoryMib, UsedSandboxes: w.UsedSandboxes, Closed: w.Draining || w.Lost || w.Removed,
	})
}

// roots has all workers ask at once when they have changed.
func (s *scheduler) roots(ctx context.Context) ([][]byte, error) {
	roots, err := s.db.AuthorityCertificates(ctx)
	if err != nil {
		return nil, err
	}
	if before := s.lastRoots.Swap(&roots); before != nil && !slices.EqualFunc(*before, roots, bytes.Equal) {
		s.bus.RollCall()
	}
	return roots, nil
}
