package scheduler

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/airlock/airlock/pkg/daemon"
)

const (
	keyLife = 24 * time.Hour
	// transientLife is the time to attach a transient secret in.
	transientLife = 10 * time.Minute
	// deletedRowLife is above keyLife, since a create's key points at its row. Events
	// and entries of the egress log are kept as long.
	deletedRowLife   = 7 * 24 * time.Hour
	defaultAuditLife = 90 * 24 * time.Hour
)

// every runs a chore now and then again, until ctx ends.
func every(ctx context.Context, interval time.Duration, name string, chore func(context.Context) error) {
	for ; ctx.Err() == nil; daemon.Sleep(ctx, interval) {
		if err := chore(ctx); err != nil && ctx.Err() == nil {
			slog.Warn("a chore failed, and will be tried again", "chore", name, "error", err)
		}
	}
}

// keepHouse starts the work that no call and no report leads to.
func (s *scheduler) keepHouse(ctx context.Context) {
	go every(ctx, time.Second, "workers", (&watch{scheduler: s}).look)
	go every(ctx, time.Second, "deadlines", (&deadlines{scheduler: s}).expire)
	go every(ctx, time.Second, "logs", s.trimLogs)
	go every(ctx, time.Second, "resumes", s.resumeWaiting)
	go every(ctx, time.Second, "builds", (&buildWatch{scheduler: s}).look)
	go every(ctx, time.Second, "builds' sandboxes", s.clearBuildSandboxes)
	go every(ctx, 10*time.Second, "captures", s.adoptCaptures)
	go every(ctx, time.Minute, "pruning", s.prune)
}

// adoptCaptures sees to those that no report leads to, since they hold the collector back.
func (s *scheduler) adoptCaptures(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, queryDeadline)
	defer cancel()
	rows, err := s.db.SandboxListLongCaptures(ctx)
	for _, row := range rows {
		s.carryOn(ctx, row)
	}
	return err
}

func (s *scheduler) prune(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, time.Hour)
	defer cancel()
	now := time.Now()
	return errors.Join(
		inBatches(ctx, s.db.IdempotencyKeyPrune, now.Add(-keyLife)),
		inBatches(ctx, s.db.TokenPrune, now.Add(-keyLife)),
		inBatches(ctx, s.db.TokenPruneLasting, now.Add(-keyLife)),
		inBatches(ctx, s.db.SecretPruneTransient, now.Add(-transientLife)),
		inBatches(ctx, s.db.EgressLogPrune, now.Add(-deletedRowLife).UnixNano()),
		inBatches(ctx, s.db.SandboxPrune, now.Add(-deletedRowLife)),
		inBatches(ctx, s.db.BuildPrune, now.Add(-deletedRowLife)),
		inBatches(ctx, s.db.AuditPrune, now.Add(-s.auditLife).UnixMicro()),
	)
}

// inBatches repeats a deletion, so that no one transaction is long.
func inBatches[T any](ctx context.Context, prune func(context.Context, T) (int64, error), before T) error {
	for {
		if n, err := prune(ctx, before); n == 0 || err != nil {
			return err
		}
	}
}
