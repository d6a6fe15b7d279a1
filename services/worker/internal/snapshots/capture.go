package snapshots

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/origin"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/sparse"
)

// Still runs save while a machine is paused.
type Still func(save func() error) error

// Capture snapshots a machine, and returns once all of that is in the store.
func (s *Store) Capture(
	ctx context.Context, m *machine.Machine, sandbox string, space *snapshot.Space, still Still,
) (_ *fleetv1.SandboxStatus_Captured, err error) {
	defer func() { err = explain(err) }()
	if err := s.uploads.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer s.uploads.Release(1)
	dir, err := s.cache.Scratch()
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	// The machine's folder outlasts its VM, so if saving works, these were all there.
	// After that, the machine may go.
	loaded, err := snapshot.ReadManifest(filepath.Join(m.Spec().Dir, manifestFile))
	var base *os.File
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	} else if err == nil {
		if base, err = os.Open(m.BaseMemory()); err == nil {
			defer base.Close()
		}
	}
	if err = cmp.Or(err, origin.In(m.Spec().Dir).LinkTo(origin.In(dir))); err != nil {
		return nil, err
	}
	var changed, inherited []sparse.Extent
	if err := still(func() (err error) {
		changed, err = m.SaveChanges(ctx, dir)
		return err
	}); err != nil {
		return nil, err
	}
	// With the pages that differed already when it was restored, no snapshot depends on another.
	if loaded != nil {
		inherited = sparse.Without(snapshot.Extents(loaded.Files[machine.MemoryFile]), changed)
		if err := addMemory(dir, base, inherited); err != nil {
			return nil, err
		}
	}
	manifest, captured, err := upload(ctx, dir, append(changed, inherited...), space)
	if err != nil {
		return nil, err
	}
	manifest.SandboxId = sandbox
	sealed, err := snapshot.NewManifest(manifest)
	if err == nil {
		err = space.PutManifest(ctx, sealed)
	}
	if err != nil {
		return nil, err
	}
	s.keep(ctx, dir, sealed)
	captured.Ref, captured.Platform = &snapshotv1.Ref{KeyId: space.KeyID(), Digest: sealed.Digest}, manifest.Platform
	return captured, nil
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

// addMemory copies parts of another memory file into that of a saved machine.
func addMemory(dir string, from *os.File, parts []sparse.Extent) error {
	memory, err := os.OpenFile(filepath.Join(dir, machine.MemoryFile), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	return errors.Join(sparse.CopyExtents(memory, from, parts), memory.Close())
}

// upload stores the origin, and all that differs from it.
func upload(ctx context.Context, dir string, memory []sparse.Extent, space *snapshot.Space) (*snapshotv1.Manifest, *fleetv1.SandboxStatus_Captured, error) {
	base, err := origin.In(dir).Manifest()
	if err != nil {
		return nil, nil, err
	}
	// The origin's platform, since an adopted VM need not run on the one that new VMs get.
	manifest := &snapshotv1.Manifest{Origin: base.Digest, Platform: base.Platform, KeyId: space.KeyID(), Files: map[string]*snapshotv1.File{}}
	captured := new(fleetv1.SandboxStatus_Captured)
	var mu sync.Mutex
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return origin.In(dir).Publish(ctx, space.Public()) })
	for _, name := range append([]string{machine.MemoryFile, machine.DiskFile, machine.StateFile}, machine.Notes...) {
		group.Go(func() error {
			file, err := os.Open(filepath.Join(dir, name))
			if errors.Is(err, fs.ErrNotExist) && slices.Contains(machine.Notes, name) {
				return nil
			} else if err != nil {
				return err
			}
			defer file.Close()
			var before *os.File
			if base.Files[name] != nil {
				if before, err = os.Open(origin.In(dir).Path(name)); err != nil {
					return err
				}
				defer before.Close()
			}
			suspect := memory
			if name != machine.MemoryFile {
				if suspect, err = sparse.Extents(file); err != nil {
					return err
				}
				suspect = append(suspect, snapshot.Extents(base.Files[name])...) // They may be holes now.
			}
			described, err := space.Describe(ctx, file, before, suspect)
			if err != nil {
				return err
			}
			added, err := space.Upload(ctx, described, file)
			mu.Lock()
			defer mu.Unlock()
			manifest.Files[name] = described
			captured.SizeBytes += sparse.Total(snapshot.Extents(described))
			captured.AddedBytes += added
			return err
		})
	}
	return manifest, captured, group.Wait()
}
