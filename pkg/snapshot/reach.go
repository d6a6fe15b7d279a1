package snapshot

import (
	"context"
	"fmt"
	"strings"

	"github.com/airlock/airlock/pkg/apierr"
)

// reach finds the keys of all that live snapshots and disks consist of.
type reach struct {
	public *Space
	// stored has the keys in the store, with those in the trash as if they were not.
	stored, needed map[string]bool
	// unread is why some objects are kept on suspicion.
	unread error
}

func newReach(public *Space, listed []string) *reach {
	r := &reach{public: public, stored: map[string]bool{}, needed: map[string]bool{}}
	for _, key := range listed {
		r.stored[strings.Replace(key, trashed(public.storeID+"/"), public.storeID+"/", 1)] = true
	}
	return r
}

// manifest adds a manifest, and all that it leads to.
func (r *reach) manifest(ctx context.Context, space *Space, digest string) error {
	if digest == "" || r.needed[space.path(manifests, digest)] {
		return nil
	}
	m, err := space.GetManifest(ctx, digest)
	if err != nil {
		return err
	}
	r.needed[space.path(manifests, digest)] = true
	for _, f := range m.Files {
		for _, c := range f.Chunks {
			r.needed[space.chunkPath(c.Id)] = true
		}
	}
	for _, name := range m.Disks {
		if err := r.disk(ctx, name); err != nil {
			return err
		}
	}
	for _, v := range m.Volumes {
		if err := r.manifest(ctx, space, v.Digest); err != nil {
			return err
		}
	}
	return r.manifest(ctx, r.public, m.Origin)
}

// disk adds a read-only disk, whether it is whole or cut.
func (r *reach) disk(ctx context.Context, name string) error {
	r.needed[r.public.path(disks, name)] = true
	r.needed[r.public.path(hints, name)] = true
	if !r.stored[r.public.path(manifests, name)] {
		return nil
	}
	return r.manifest(ctx, r.public, name)
}

// doubt keeps all that an unreadable manifest might name. It passes on the store's own failures.
func (r *reach) doubt(err error, keyID string) error {
	if err == nil || apierr.StoreFailed.Has(err) {
		return err
	}
	r.unread = fmt.Errorf("origins and one tenant's objects are all kept: %w", err)
	for key := range r.stored {
		if owner := strings.Split(key, "/")[1]; owner == keyID || owner == PublicKeyID {
			r.needed[key] = true
		}
	}
	return nil
}
