package bus

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/daemon"
)

const (
	// spacing folds a burst of changes into one message.
	spacing        = 50 * time.Millisecond
	reportDeadline = 5 * time.Second
)

// Reporter is a worker's side of heartbeats and reports.
type Reporter struct {
	// BeatNow and ReportNow are for changes that should not wait their turn.
	BeatNow, ReportNow daemon.Nudge
	// Describe gives a whole report, or a heartbeat.
	Describe func(whole bool) *fleetv1.Report
	// Obey takes the reply to a report that was made at a time.
	Obey func(reply *fleetv1.ReportReply, made time.Time)
}

// Run reports until ctx ends. A slow answer to a report holds up no heartbeat.
func (r Reporter) Run(ctx context.Context, b WorkerSide) {
	var loops sync.WaitGroup
	defer loops.Wait()
	loops.Go(func() {
		repeat(ctx, r.BeatNow, func() time.Duration {
			b.Beat(r.Describe(false))
			return BeatInterval
		})
	})
	heard := true
	repeat(ctx, r.ReportNow, func() time.Duration {
		reply, err := r.report(ctx, b)
		if (err == nil) != heard && ctx.Err() == nil {
			heard = err == nil
			slog.Info("contact with the scheduler changed", "heard", heard, "error", err)
		}
		if err != nil {
			return BeatInterval / 4
		}
		return time.Duration(reply.NextMillis) * time.Millisecond
	})
}

func (r Reporter) report(ctx context.Context, b WorkerSide) (*fleetv1.ReportReply, error) {
	ctx, cancel := context.WithTimeout(ctx, reportDeadline)
	defer cancel()
	made, report := time.Now(), r.Describe(true)
	// All schedulers need the cache's list, and only one gets the report.
	beat := r.Describe(false)
	beat.Snapshots, beat.HasSnapshots = report.Snapshots, true
	b.Beat(beat)
	reply, err := b.Report(ctx, report)
	if err == nil {
		r.Obey(reply, made)
	}
	return reply, err
}

func repeat(ctx context.Context, sooner daemon.Nudge, act func() (next time.Duration)) {
	for ctx.Err() == nil {
		next := act()
		daemon.Sleep(ctx, spacing)
		select {
		case <-sooner:
		case <-time.After(next):
		case <-ctx.Done():
		}
	}
}
