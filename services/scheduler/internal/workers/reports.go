package workers

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/pools"
	"github.com/airlock/airlock/services/scheduler/internal/sandboxes"
)

const (
	// reportsPerSecond is what a large fleet is asked for in all.
	reportsPerSecond = 50
	// maxReportsInHand keeps a roll call from taking all our connections to the database.
	maxReportsInHand = 4
)

// Reports answers workers' reports.
type Reports struct {
	db         *database.DB
	view       *fleet.View
	bus        bus.SchedulerSide
	reconciler *sandboxes.Reconciler
	lostAfter  time.Duration

	// inHand holds a token for each report that is being answered.
	inHand    chan struct{}
	lastRoots atomic.Pointer[[][]byte]
}

// NewReports makes a Reports.
func NewReports(
	d *database.DB, view *fleet.View, b bus.SchedulerSide, reconciler *sandboxes.Reconciler, lostAfter time.Duration,
) *Reports {
	return &Reports{
		db:         d,
		view:       view,
		bus:        b,
		reconciler: reconciler,
		lostAfter:  lostAfter,
		inHand:     make(chan struct{}, maxReportsInHand),
	}
}

// Answer takes in a report. Without the database it gives nil, and the worker carries on as it was.
func (r *Reports) Answer(life context.Context, report *fleetv1.Report) *fleetv1.ReportReply {
	select {
	case r.inHand <- struct{}{}:
		defer func() { <-r.inHand }()
	case <-time.After(bus.BeatInterval): // The worker sends it again.
		return nil
	}
	ctx, cancel := context.WithTimeout(life, database.QueryDeadline)
	defer cancel()
	reply, err := r.answer(ctx, report)
	if err != nil {
		if life.Err() == nil {
			slog.Warn("a report was not handled", "worker", report.Worker, "error", err)
		}
		return nil
	}
	return reply
}

func (r *Reports) answer(ctx context.Context, report *fleetv1.Report) (*fleetv1.ReportReply, error) {
	// From here on, nothing of this worker's is recovered elsewhere for lostAfter.
	w, err := r.db.WorkerRegister(ctx, db.WorkerRegisterParams{
		Name:            report.Worker,
		Machine:         report.Machine,
		Address:         report.Address,
		Cpus:            report.Capacity.GetCpus(),
		MemoryMib:       report.Capacity.GetMemoryMib(),
		Sandboxes:       report.Capacity.GetSandboxes(),
		PatienceSeconds: r.lostAfter.Seconds(),
	})
	if errors.Is(err, pgx.ErrNoRows) {
		return &fleetv1.ReportReply{Displaced: true, NextMillis: bus.BeatInterval.Milliseconds()}, nil
	}
	if err != nil {
		return nil, err
	}
	r.view.NoteWorker(w)
	// Its word must not bring back the sandboxes that are being given up.
	if w.Removed && w.UsedSandboxes > 0 {
		return &fleetv1.ReportReply{Removed: true, NextMillis: bus.BeatInterval.Milliseconds()}, nil
	}
	found, err := r.reconciler.Reconcile(ctx, report)
	if err != nil {
		return nil, err
	}

	usualGap := min(time.Duration(r.view.Size())*time.Second/reportsPerSecond, r.lostAfter/4)
	reply := &fleetv1.ReportReply{
		Removed:    w.Removed,
		NextMillis: max(bus.BeatInterval, min(usualGap, found.Next)).Milliseconds(),

		ShortestIdleMillis: found.ShortestIdle.Milliseconds(),
	}
	if !found.StaleCopy && !w.Removed {
		// The last quarter allows for clocks and timers that are late.
		reply.LeaseMillis = r.lostAfter.Milliseconds() * 3 / 4
	}
	if !w.Draining && !w.Removed {
		if reply.Pools, err = pools.Wanted(ctx, r.db.Queries); err != nil {
			return nil, err
		}
	}
	if reply.Roots, err = r.roots(ctx); err != nil {
		return nil, err
	}
	return reply, r.addUnwanted(ctx, report, reply)
}

// addUnwanted tells a worker which of its cached snapshots and origins nothing needs.
func (r *Reports) addUnwanted(ctx context.Context, report *fleetv1.Report, reply *fleetv1.ReportReply) (err error) {
	if len(report.Snapshots) > 0 {
		if reply.Unwanted, err = r.db.CaptureListUnwanted(ctx, report.Snapshots); err != nil {
			return err
		}
	}
	var digests []string
	for _, origin := range report.Origins {
		if template.IsDigest(origin.Template) {
			digests = append(digests, origin.Template)
		}
	}
	if len(digests) > 0 {
		reply.UnwantedTemplates, err = r.db.TemplateListUnwanted(ctx, digests)
	}
	return err
}

// roots reads the interception CA's roots. If they have changed, it has all workers ask at once.
func (r *Reports) roots(ctx context.Context) ([][]byte, error) {
	roots, err := r.db.AuthorityCertificates(ctx)
	if err != nil {
		return nil, err
	}
	before := r.lastRoots.Swap(&roots)
	if before != nil && !slices.EqualFunc(*before, roots, bytes.Equal) {
		r.bus.RollCall()
	}
	return roots, nil
}
