package snapshot

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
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
	// LiveDisks lists their SHA-256. Each is listed from before it is stored.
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
	needed, unread := map[string]bool{}, error(nil)
	if more, ok := ledger.(DiskLedger); ok {
		sums, err := more.LiveDisks(ctx)
		if err != nil {
			return err
		}
		for _, sum := range sums {
			needed[Public(store, storeID).path(disks, sum)] = true
		}
	}
	var unsure []string
	for _, ref := range live {
		err := reach(ctx, &Space{store: store, storeID: storeID, keyID: ref.KeyId}, ref.Digest, needed)
		if apierr.StoreFailed.Has(err) {
			return err
		}
		if err != nil {
			unsure, unread = append(unsure, ref.KeyId, publicName), fmt.Errorf("origins and one tenant's objects are all kept: %w", err)
		}
	}
	listed, err := store.List(ctx, storeID+"/")
	if err != nil {
		return err
	}
	for _, key := range listed {
		key = strings.Replace(key, trashed(storeID+"/"), storeID+"/", 1)
		if slices.Contains(unsure, strings.Split(key, "/")[1]) {
			needed[key] = true
		}
	}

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

// reach adds the keys of all that a snapshot and its origin consist of.
func reach(ctx context.Context, space *Space, digest string, needed map[string]bool) error {
	for ; digest != "" && !needed[space.path(manifests, digest)]; space = space.Public() {
		m, err := space.GetManifest(ctx, digest)
		if err != nil {
			return err
		}
		needed[space.path(manifests, digest)] = true
		for _, f := range m.Files {
			for _, c := range f.Chunks {
				needed[space.chunkPath(c)] = true
			}
		}
		for _, sum := range m.Disks {
			needed[space.path(disks, sum)] = true
		}
		digest = m.Origin
	}
	return nil
}
