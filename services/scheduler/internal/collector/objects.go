// Package collector removes what nothing needs any more, from the object store and from the record.
package collector

import (
	"context"
	"errors"
	"time"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/objects"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
)

// forkLife is above the time that a fork can take.
const forkLife = 3 * fleet.OrderDeadline

// uploadLife is far above the time that an upload can take.
const uploadLife = 24 * time.Hour

// Objects collects the object store.
type Objects struct {
	DB    *database.DB
	Store objects.Store
	View  *fleet.View
	// Grace is how long an object stays once nothing needs it.
	Grace          time.Duration
	BuildCacheLife time.Duration
}

// Interval is the time between collections.
func (o *Objects) Interval() time.Duration { return min(max(o.Grace/4, time.Second), 15*time.Minute) }

// Collect does nothing while another scheduler is at it.
func (o *Objects) Collect(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, time.Hour)
	defer cancel()
	return o.DB.InSession(ctx, func(q *db.Queries) error {
		ours, err := q.TrashLock(ctx)
		if err != nil || !ours {
			return err
		}
		storeID, err := q.StoreID(ctx)
		if err != nil {
			return err
		}
		if err := o.pruneReferences(ctx, q); err != nil {
			return err
		}
		return errors.Join(
			snapshot.Collect(ctx, o.Store, storeID, ledger{q, o.View, o.Grace}),
			objects.AbortUploads(ctx, o.Store, storeID+"/", time.Now().Add(-uploadLife)),
		)
	})
}

// pruneReferences removes the rows that alone keep objects alive.
func (o *Objects) pruneReferences(ctx context.Context, q *db.Queries) error {
	if err := q.SnapshotPruneForks(ctx, time.Now().Add(-forkLife)); err != nil {
		return err
	}
	if err := q.CapturePrune(ctx); err != nil {
		return err
	}
	if err := q.TemplatePrune(ctx, o.Grace.Seconds()); err != nil {
		return err
	}
	return q.BlobPrune(ctx, o.BuildCacheLife.Seconds())
}

// ledger implements snapshot.Ledger.
type ledger struct {
	q     *db.Queries
	view  *fleet.View
	grace time.Duration
}

func (l ledger) RipeBefore(ctx context.Context) (time.Time, error) {
	// No one knows what a VM that the record lacks has yet to fetch, and it finds that in the trash.
	if l.view.HasQuarantined() {
		return time.Time{}, nil
	}
	return l.q.TrashRipeBefore(ctx, l.grace.Seconds())
}

func (l ledger) Live(ctx context.Context) (live snapshot.Live, err error) {
	if live.Snapshots, err = l.liveSnapshots(ctx); err != nil {
		return live, err
	}
	if live.Disks, err = l.q.BlobListLive(ctx); err != nil {
		return live, err
	}
	live.Blobs, err = l.q.BlobListSealed(ctx)
	return live, err
}

func (l ledger) liveSnapshots(ctx context.Context) ([]*snapshotv1.Ref, error) {
	rows, err := l.q.CaptureListLive(ctx)
	if err != nil {
		return nil, err
	}
	var live []*snapshotv1.Ref
	for _, row := range rows {
		live = append(live, &snapshotv1.Ref{KeyId: row.KeyID, Digest: row.Digest})
	}
	versions, err := l.q.VolumeListLive(ctx)
	if err != nil {
		return nil, err
	}
	for _, v := range versions {
		live = append(live, &snapshotv1.Ref{KeyId: v.KeyID, Digest: v.Digest})
	}
	return live, nil
}

func (l ledger) Note(ctx context.Context, keys []string) error   { return l.q.TrashNote(ctx, keys) }
func (l ledger) Forget(ctx context.Context, keys []string) error { return l.q.TrashForget(ctx, keys) }

func (l ledger) NotedBefore(ctx context.Context, keys []string, t time.Time) ([]string, error) {
	return l.q.TrashListBefore(ctx, db.TrashListBeforeParams{Keys: keys, Before: t})
}

func (l ledger) ForgetBefore(ctx context.Context, t time.Time) error {
	return l.q.TrashForgetBefore(ctx, t)
}
