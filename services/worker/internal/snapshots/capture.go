package snapshots

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/origin"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/services/worker/internal/cache"
)

// sharedFor outlasts the starts of a fork's children that were ordered before its snapshot was stored.
const sharedFor = time.Minute

// Request says what to capture, and how.
type Request struct {
	Sandbox string
	// Kept lists the snapshots that the record keeps in the store for the sandbox. Their chunks are not looked for again.
	Kept []string
	// KeptVolumes is the same for the versions of its volumes.
	KeptVolumes []string
	// VolumesOnly leaves out memory and disk.
	VolumesOnly bool
	// Still runs save while the machine is paused.
	Still func(save func() error) error
	// Share, if set, is a name under which the snapshot can be restored on this worker before it is stored.
	Share string
	// Saved is called once that is so.
	Saved func()
}

// Capture snapshots a machine, and returns once all of that is in the store.
func (s *Store) Capture(
	ctx context.Context, m *machine.Machine, space *snapshot.Space, req Request,
) (_ *fleetv1.SandboxStatus_Captured, err error) {
	defer func() { err = explain(err) }()
	dir, err := s.cache.Scratch()
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	if err := s.save(ctx, m, space, req, dir); err != nil {
		return nil, err
	}
	u := &upload{layers: s.host.Layers(), space: space, dir: dir, firstReads: map[string][]int64{
		snapshot.MemoryFile: m.FirstReadsOf(ctx, machine.MemoryPin),
		snapshot.DiskFile:   m.FirstReadsOf(ctx, machine.DiskPin),
	}}
	u.files = append([]string{snapshot.MemoryFile, snapshot.DiskFile, machine.StateFile}, machine.Notes...)
	// From here on the machine may go.
	if req.Share != "" {
		shared, err := s.share(ctx, dir, req.Share)
		if err != nil {
			return nil, err
		}
		defer time.AfterFunc(sharedFor, func() {
			shared.Release()
			s.cache.Drop(sharedPrefix+req.Share, 0)
		})
	}
	req.Saved()
	return s.store(ctx, u, req)
}

// store uploads a saved machine, and moves its folder into the cache.
func (s *Store) store(ctx context.Context, u *upload, req Request) (*fleetv1.SandboxStatus_Captured, error) {
	if err := s.uploads.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer s.uploads.Release(1)
	for _, digest := range req.Kept {
		// Without it, each of its chunks is looked for in the store.
		if kept, err := s.manifest(ctx, u.space, digest); err == nil {
			u.kept = append(u.kept, kept)
		}
	}
	listed, stored, err := s.storeVolumes(ctx, u.space, u.dir, req.KeptVolumes)
	if err != nil {
		return nil, err
	}
	u.volumes = listed
	manifest, captured, err := u.run(ctx, req.Sandbox)
	if err != nil {
		return nil, err
	}
	captured.Volumes = stored
	s.keep(ctx, u.dir, manifest)
	return captured, nil
}

// save leaves a saved machine with its origin in dir.
func (s *Store) save(ctx context.Context, m *machine.Machine, space *snapshot.Space, req Request, dir string) error {
	if !m.HasLayers() {
		if err := s.giveLayers(m); err != nil {
			return err
		}
	}
	if err := m.Settle(ctx, space); err != nil {
		return err
	}
	if err := describeSaved(dir, m.Spec().Dir, req.Sandbox); err != nil {
		return err
	}
	return req.Still(func() error {
		_, err := m.Save(ctx, dir)
		return err
	})
}

// describeSaved gives the folder of a saved machine its sandbox's id, and the origin of the machine in from.
func describeSaved(dir, from, sandbox string) error {
	if err := origin.In(from).LinkTo(origin.In(dir)); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, sandboxFile), []byte(sandbox), 0o400)
}

// giveLayers readies a VM that a release without layers has started.
func (s *Store) giveLayers(m *machine.Machine) error {
	base := origin.In(m.Spec().Dir)
	if err := base.GiveLayers(s.host.Layers()); err != nil {
		return err
	}
	loaded, err := snapshot.ReadManifest(filepath.Join(m.Spec().Dir, manifestFile))
	if errors.Is(err, fs.ErrNotExist) {
		return m.GiveLayers(string(base), nil)
	}
	if err != nil {
		return err
	}
	return m.GiveLayers(string(base), snapshot.Extents(loaded.Files[snapshot.MemoryFile]))
}

// share puts a saved machine into the cache under a name that is no digest.
func (s *Store) share(ctx context.Context, dir, name string) (*cache.Entry, error) {
	return s.cache.Get(ctx, sharedPrefix+name, func(empty string) error {
		files, err := os.ReadDir(dir)
		if err != nil {
			return err
		}
		for _, f := range files {
			if f.IsDir() {
				continue
			}
			if err := os.Link(filepath.Join(dir, f.Name()), filepath.Join(empty, f.Name())); err != nil {
				return err
			}
		}
		return origin.In(dir).LinkTo(origin.In(empty))
	})
}

// manifest reads a snapshot's manifest from the cache, or else from the store.
func (s *Store) manifest(ctx context.Context, space *snapshot.Space, digest string) (*snapshot.Manifest, error) {
	if !snapshot.IsDigest(digest) {
		return nil, errNoDigest(digest)
	}
	if m, err := snapshot.ReadManifest(filepath.Join(s.cache.Path(digest), manifestFile)); err == nil && m.Digest == digest {
		return m, nil
	}
	return space.GetManifest(ctx, digest)
}

// keep may fail, since the store has the snapshot.
func (s *Store) keep(ctx context.Context, dir string, m *snapshot.Manifest) {
	entry, err := s.cache.Get(ctx, m.Digest, func(empty string) error {
		if err := errors.Join(os.WriteFile(filepath.Join(dir, manifestFile), m.Bytes, 0o400), os.Remove(empty)); err != nil {
			return err
		}
		return os.Rename(dir, empty)
	})
	if err == nil {
		entry.Release()
	}
}
