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
	needed *keySet
	// followed has the manifests that have been read. A mistake here would lose data, so it is exact.
	followed map[string]bool
	// doubted has the keys' ids whose objects are kept on suspicion, and unread says why.
	doubted map[string]bool
	unread  error
}

func newReach(public *Space) *reach {
	return &reach{public: public, needed: newKeySet(), followed: map[string]bool{}, doubted: map[string]bool{}}
}

// needs reports whether an object must stay.
func (r *reach) needs(key string) bool {
	if r.unread != nil {
		owner := strings.Split(key, "/")[1]
		if r.doubted[owner] || owner == PublicKeyID || IsTemplateKey(owner) {
			return true
		}
	}
	return r.needed.has(key)
}

// manifest adds a manifest, and all that it leads to.
func (r *reach) manifest(ctx context.Context, space *Space, digest string) error {
	key := space.path(manifests, digest)
	if digest == "" || r.followed[key] {
		return nil
	}
	m, err := space.GetManifest(ctx, digest)
	if err != nil {
		return err
	}
	r.followed[key] = true
	r.needed.add(key)
	chunkSpace := *space
	if space.keyID == PublicKeyID {
		chunkSpace.keyID = m.ChunkKeyID()
	}
	for _, f := range m.Files {
		for _, c := range f.Chunks {
			r.needed.add(chunkSpace.chunkPath(c.Id))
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
	whole := r.public.path(disks, name)
	if r.followed[whole] {
		return nil
	}
	r.followed[whole] = true
	r.needed.add(whole)
	r.needed.add(r.public.path(hints, name))
	key := r.public.path(manifests, name)
	for _, at := range []string{key, trashed(key)} {
		isCut, err := r.public.HasKey(ctx, at)
		if err != nil {
			return err
		}
		if isCut {
			return r.manifest(ctx, r.public, name)
		}
	}
	return nil
}

// doubt keeps all that an unreadable manifest might name. It passes on the store's own failures.
func (r *reach) doubt(err error, keyID string) error {
	if err == nil || apierr.StoreFailed.Has(err) {
		return err
	}
	r.unread = fmt.Errorf("templates, origins and one tenant's objects are all kept: %w", err)
	r.doubted[keyID] = true
	return nil
}
