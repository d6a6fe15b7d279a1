package scheduler

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

const (
	defaultGrace = time.Hour
	// forkLife is above the time that a fork can take.
	forkLife = 3 * orderDeadline
)

// keepCollecting removes from the object store what nothing has needed for grace.
func (s *scheduler) keepCollecting(ctx context.Context) {
	for daemon.Sleep(ctx, min(max(s.grace/4, time.Second), 15*time.Minute)) {
		if err := s.collect(ctx); err != nil && ctx.Err() == nil {
			slog.Warn("the object store was not tidied", "error", err)
		}
	}
}

// collect has a connection to itself, whose lock keeps other schedulers out.
func (s *scheduler) collect(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, time.Hour)
	defer cancel()
	pooled, err := s.postgres.Acquire(ctx)
	if err != nil {
		return err
	}
	conn := pooled.Hijack()
	defer conn.Close(context.WithoutCancel(ctx))
	q := db.New(conn)
	if mine, err := q.TrashLock(ctx); !mine {
		return err
	}
	id, err := q.StoreID(ctx)
	if err = errors.Join(err, q.SnapshotPruneForks(ctx, time.Now().Add(-forkLife)), q.ImagePrune(ctx),
		q.TemplatePrune(ctx, s.grace.Seconds()), q.BlobPrune(ctx, s.buildCacheLife.Seconds())); err != nil {
		return err
	}
	return snapshot.Collect(ctx, s.store, id, ledger{q, s.grace})
}

// ledger implements snapshot.Ledger and snapshot.DiskLedger.
type ledger struct {
	q     *db.Queries
	grace time.Duration
}

func (l ledger) Ripe(ctx context.Context) ([]string, error) {
	return l.q.TrashListRipe(ctx, l.grace.Seconds())
}

func (l ledger) Live(ctx context.Context) (live []*snapshotv1.Ref, err error) {
	rows, err := l.q.ImageListLive(ctx)
	for _, row := range rows {
		live = append(live, &snapshotv1.Ref{KeyId: row.KeyID, Digest: row.Digest})
	}
	return live, err
}

func (l ledger) LiveDisks(ctx context.Context) ([]string, error) { return l.q.BlobListLive(ctx) }

func (l ledger) Note(ctx context.Context, keys []string) error   { return l.q.TrashNote(ctx, keys) }
func (l ledger) Forget(ctx context.Context, keys []string) error { return l.q.TrashForget(ctx, keys) }
