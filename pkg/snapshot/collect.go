package snapshot

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/objects"
)

// batchSize is how many keys are in hand at once.
const batchSize = 1000

// never is later than any note.
var never = time.Date(9999, time.January, 1, 0, 0, 0, 0, time.UTC)

// Ledger is what Collect needs of the record.
type Ledger interface {
	// RipeBefore gives a time that lies the grace period back, and before the start of every capture now in progress.
	RipeBefore(ctx context.Context) (time.Time, error)
	Live(ctx context.Context) (Live, error)
	// Note gives keys the present time, unless they have one.
	Note(ctx context.Context, keys []string) error
	// NotedBefore picks the keys that have an earlier time.
	NotedBefore(ctx context.Context, keys []string, t time.Time) ([]string, error)
	Forget(ctx context.Context, keys []string) error
	ForgetBefore(ctx context.Context, t time.Time) error
}

// Live is what must stay whole.
type Live struct {
	Snapshots []*snapshotv1.Ref
	// Disks has the names of those that no origin need name. One that is stored whole is
	// listed from before it is stored. The cutting of one counts as a capture.
	Disks []string
	// Blobs has the keys of sealed blobs, from before they are stored.
	Blobs []string
}

// Collect makes one round of removing what no snapshot needs. Rounds must not overlap.
//
// A capture skips the objects that it finds in the store, and no one knows of
// that until it is done. So nothing is deleted at once: it is moved to the trash,
// where readers find it and captures do not. It is deleted from there once every
// capture that may have seen it has ended, unless one of them turned out to need it.
func Collect(ctx context.Context, store objects.Store, storeID string, ledger Ledger) error {
	// In this order, so that a capture that is not in progress is among the live.
	ripeBefore, err := ledger.RipeBefore(ctx)
	if err != nil {
		return err
	}
	live, err := ledger.Live(ctx)
	if err != nil {
		return err
	}
	found, err := follow(ctx, Public(store, storeID), live)
	if err != nil {
		return err
	}
	r := &round{store: store, storeID: storeID, ledger: ledger, found: found, ripeBefore: ripeBefore}
	if err := r.inBatches(ctx, trashed(storeID+"/"), r.emptyTrash); err != nil {
		return errors.Join(found.unread, err)
	}
	// These are of objects that are gone, or that could not be deleted and so wait anew.
	if err := ledger.ForgetBefore(ctx, ripeBefore); err != nil {
		return errors.Join(found.unread, err)
	}
	err = r.inBatches(ctx, storeID+"/", r.fillTrash)
	return errors.Join(found.unread, r.failed, err)
}

func follow(ctx context.Context, public *Space, live Live) (*reach, error) {
	found := newReach(public)
	for _, key := range live.Blobs {
		found.needed.add(key)
	}
	for _, name := range live.Disks {
		if err := found.doubt(found.disk(ctx, name), PublicKeyID); err != nil {
			return nil, err
		}
	}
	for _, ref := range live.Snapshots {
		space := &Space{store: public.store, storeID: public.storeID, keyID: ref.KeyId}
		if err := found.doubt(found.manifest(ctx, space, ref.Digest), ref.KeyId); err != nil {
			return nil, err
		}
	}
	return found, nil
}

// round is one pass through the store.
type round struct {
	store      objects.Store
	storeID    string
	ledger     Ledger
	found      *reach
	ripeBefore time.Time
	// failed is the store's first refusal to move or delete an object. The rest is still seen to.
	failed error
}

func (r *round) inBatches(ctx context.Context, prefix string, do func(context.Context, []string) error) error {
	var batch []string
	for key, err := range r.store.List(ctx, prefix) {
		if err != nil {
			return err
		}
		if batch = append(batch, key); len(batch) < batchSize {
			continue
		}
		if err := do(ctx, batch); err != nil {
			return err
		}
		batch = nil
	}
	return do(ctx, batch)
}

// emptyTrash deletes what is ripe, and moves back what is needed.
func (r *round) emptyTrash(ctx context.Context, listed []string) error {
	if len(listed) == 0 {
		return nil
	}
	var rescue, unneeded []string
	for _, key := range listed {
		key = r.storeID + "/" + strings.TrimPrefix(key, trashed(r.storeID+"/"))
		if r.found.needs(key) {
			rescue = append(rescue, key)
		} else {
			unneeded = append(unneeded, key)
		}
	}
	// A crash may have left some without a time.
	if err := r.ledger.Note(ctx, unneeded); err != nil {
		return err
	}
	ripe, err := r.ledger.NotedBefore(ctx, unneeded, r.ripeBefore)
	if err != nil {
		return err
	}
	r.failed = cmp.Or(r.failed,
		eachKey(rescue, func(key string) error { return r.store.Move(ctx, trashed(key), key) }),
		eachKey(ripe, func(key string) error { return r.store.Delete(ctx, trashed(key)) }),
	)
	return r.ledger.Forget(ctx, rescue)
}

// fillTrash moves there what is not needed.
func (r *round) fillTrash(ctx context.Context, listed []string) error {
	trash := trashed(r.storeID + "/")
	discard := slices.DeleteFunc(listed, func(key string) bool {
		return strings.HasPrefix(key, trash) || r.found.needs(key)
	})
	if len(discard) == 0 {
		return nil
	}
	// A key with a time has a copy in the trash, which must not be replaced, or a time that is not this object's.
	noted, err := r.ledger.NotedBefore(ctx, discard, never)
	if err != nil {
		return err
	}
	slices.Sort(noted)
	discard = slices.DeleteFunc(discard, func(key string) bool {
		_, found := slices.BinarySearch(noted, key)
		return found
	})
	if err := eachKey(discard, func(key string) error { return r.store.Move(ctx, key, trashed(key)) }); err != nil {
		r.failed = cmp.Or(r.failed, err)
		return ctx.Err() // The next round finds those that moved.
	}
	return r.ledger.Note(ctx, discard)
}

func eachKey(keys []string, do func(string) error) error {
	var group errgroup.Group
	group.SetLimit(transfers)
	for _, key := range keys {
		group.Go(func() error {
			if err := do(key); !errors.Is(err, fs.ErrNotExist) {
				return err
			}
			return nil
		})
	}
	return group.Wait()
}
