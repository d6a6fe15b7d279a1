package snapshot

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/objects"
)

// Ledger is what Collect needs of the record.
type Ledger interface {
	// Ripe lists the noted keys that have waited out the grace period, and were
	// noted before every capture now in progress began.
	Ripe(ctx context.Context) ([]string, error)
	// Live lists the snapshots that must stay whole.
	Live(ctx context.Context) ([]*snapshotv1.Ref, error)
	// Note gives keys the present time, unless they have one.
	Note(ctx context.Context, keys []string) error
	Forget(ctx context.Context, keys []string) error
}

// DiskLedger is a Ledger that also has disks which no origin need name.
type DiskLedger interface {
	// LiveDisks lists their names. One that is stored whole is listed from before it is stored.
	// The cutting of one counts as a capture.
	LiveDisks(ctx context.Context) ([]string, error)
}

// Collect makes one round of removing what no snapshot needs. Rounds must not overlap.
//
// A capture skips the objects that it finds in the store, and no one knows of
// that until it is done. So nothing is deleted at once: it is moved to the trash,
// where readers find it and captures do not. It is deleted from there once every
// capture that may have seen it has ended, unless one of them turned out to need it.
func Collect(ctx context.Context, store objects.Store, storeID string, ledger Ledger) error {
	// In this order, so that a capture that is not in progress is among the live.
	ripe, err := ledger.Ripe(ctx)
	if err != nil {
		return err
	}
	live, err := ledger.Live(ctx)
	if err != nil {
		return err
	}
	var liveDisks []string
	if more, ok := ledger.(DiskLedger); ok {
		if liveDisks, err = more.LiveDisks(ctx); err != nil {
			return err
		}
	}
	listed, err := store.List(ctx, storeID+"/")
	if err != nil {
		return err
	}
	found := newReach(Public(store, storeID), listed)
	for _, name := range liveDisks {
		if err := found.doubt(found.disk(ctx, name), PublicKeyID); err != nil {
			return err
		}
	}
	for _, ref := range live {
		space := &Space{store: store, storeID: storeID, keyID: ref.KeyId}
		if err := found.doubt(found.manifest(ctx, space, ref.Digest), ref.KeyId); err != nil {
			return err
		}
	}
	needed, unread := found.needed, found.unread

	slices.Sort(ripe)
	var discard, rescue, remove, wait []string
	inTrash := map[string]bool{}
	for _, key := range listed {
		if rest, ok := strings.CutPrefix(key, trashed(storeID+"/")); ok {
			key = storeID + "/" + rest
			inTrash[key] = true
			if _, isRipe := slices.BinarySearch(ripe, key); needed[key] {
				rescue = append(rescue, key)
			} else if isRipe {
				remove = append(remove, key)
			} else {
				wait = append(wait, key)
			}
		}
	}
	for _, key := range listed {
		if !strings.HasPrefix(key, trashed(storeID+"/")) && !needed[key] && !inTrash[key] {
			discard = append(discard, key)
		}
	}
	// First, so that no crash leaves an old time on a key that is trashed anew.
	if err := ledger.Forget(ctx, slices.Concat(discard, rescue, ripe)); err != nil {
		return err
	}
	failed := errors.Join(
		eachKey(rescue, func(key string) error { return store.Move(ctx, trashed(key), key) }),
		eachKey(remove, func(key string) error { return store.Delete(ctx, trashed(key)) }),
		eachKey(discard, func(key string) error { return store.Move(ctx, key, trashed(key)) }),
	)
	if failed == nil {
		wait = append(wait, discard...) // Otherwise the next round finds those that moved.
	}
	return errors.Join(unread, failed, ledger.Note(ctx, wait))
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
