package snapshots

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/sparse"
	"github.com/airlock/airlock/services/worker/internal/cache"
)

// A version of a volume is a manifest with one file. The cache keeps it under
// its digest, as a folder with that manifest and machine.DiskPin.

// AttachVolume puts a version of a volume into one of a machine's slots. It fetches none of its chunks.
func (s *Store) AttachVolume(ctx context.Context, m *machine.Machine, v *fleetv1.Volume, keys Keys) error {
	slot := int(v.Mount.GetSlot())
	if v.Digest == "" {
		return explain(m.AttachEmptyVolume(ctx, slot, int(v.Mount.GetSizeMib())))
	}
	entry, err := s.openVolume(ctx, v.Digest, keys)
	if err != nil {
		return explain(err)
	}
	defer entry.Release()
	return explain(m.AttachVolume(slot, filepath.Join(entry.Dir, machine.DiskPin)))
}

// openVolume gets a version from the cache, or else its manifest from the store.
func (s *Store) openVolume(ctx context.Context, digest string, keys Keys) (*cache.Entry, error) {
	if !snapshot.IsDigest(digest) {
		return nil, errNoDigest(digest)
	}
	return s.cache.Get(ctx, digest, func(dir string) error {
		space, err := keys(ctx)
		if err != nil {
			return err
		}
		m, err := space.GetManifest(ctx, digest)
		if err != nil {
			return err
		}
		part := &layerv1.Part{KeyId: space.KeyID(), File: m.Files[snapshot.DiskFile]}
		if err := s.host.Layers().FromChunks(filepath.Join(dir, machine.DiskPin), part); err != nil {
			return err
		}
		return os.WriteFile(filepath.Join(dir, manifestFile), m.Bytes, 0o400)
	})
}

// linkVolumes gives the folder of a snapshot the volumes that its manifest names.
func (s *Store) linkVolumes(ctx context.Context, space *snapshot.Space, m *snapshot.Manifest, dir string) error {
	keys := func(context.Context) (*snapshot.Space, error) { return space, nil }
	for _, v := range m.Volumes {
		entry, err := s.openVolume(ctx, v.Digest, keys)
		if err != nil {
			return err
		}
		pin := machine.Volume{Slot: int(v.Slot), ReadOnly: v.ReadOnly}.Pin(dir)
		err = os.Link(filepath.Join(entry.Dir, machine.DiskPin), pin)
		entry.Release()
		if err != nil {
			return err
		}
	}
	return nil
}

// linkKeptVolumes gives a folder the volumes of a kept disk.
func linkKeptVolumes(dir string, disk *machine.Disk) error {
	for _, v := range machine.VolumesIn(disk.Dir()) {
		if err := os.Link(v.Pin(disk.Dir()), v.Pin(dir)); err != nil {
			return err
		}
	}
	return nil
}

// CaptureVolumes is Capture for a machine's volumes alone.
func (s *Store) CaptureVolumes(
	ctx context.Context, m *machine.Machine, space *snapshot.Space, req Request,
) (*fleetv1.SandboxStatus_Captured, error) {
	return s.commit(ctx, space, req, func(dir string) error {
		if err := m.Settle(ctx, space); err != nil {
			return err
		}
		return req.Still(func() error { return m.SaveVolumes(ctx, dir) })
	})
}

// CaptureKeptVolumes is CaptureDisk for the volumes alone.
func (s *Store) CaptureKeptVolumes(
	ctx context.Context, disk *machine.Disk, space *snapshot.Space, req Request,
) (*fleetv1.SandboxStatus_Captured, error) {
	return s.commit(ctx, space, req, func(dir string) error { return linkKeptVolumes(dir, disk) })
}

// commit stores the volumes that save puts into a folder, under a manifest that has nothing else.
func (s *Store) commit(
	ctx context.Context, space *snapshot.Space, req Request, save func(dir string) error,
) (_ *fleetv1.SandboxStatus_Captured, err error) {
	defer func() { err = explain(err) }()
	dir, err := s.cache.Scratch()
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	if err := save(dir); err != nil {
		return nil, err
	}
	if err := s.uploads.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer s.uploads.Release(1)
	listed, stored, err := s.storeVolumes(ctx, space, dir, req.KeptVolumes)
	if err != nil {
		return nil, err
	}
	m, err := snapshot.NewManifest(&snapshotv1.Manifest{KeyId: space.KeyID(), SandboxId: req.Sandbox, Volumes: listed})
	if err != nil {
		return nil, err
	}
	if err := space.PutManifest(ctx, m); err != nil {
		return nil, err
	}
	ref := &snapshotv1.Ref{KeyId: space.KeyID(), Digest: m.Digest}
	return &fleetv1.SandboxStatus_Captured{Ref: ref, Volumes: stored}, nil
}

// storeVolumes stores each volume in a folder. It describes them for a manifest, and for the record.
func (s *Store) storeVolumes(
	ctx context.Context, space *snapshot.Space, dir string, kept []string,
) (listed []*snapshotv1.Volume, stored []*fleetv1.SandboxStatus_CapturedVolume, _ error) {
	known := s.chunksOfVolumes(ctx, space, kept)
	for _, v := range machine.VolumesIn(dir) {
		version, err := s.storeVolume(ctx, space, v.Pin(dir), known)
		if err != nil {
			return nil, nil, err
		}
		version.Slot = int32(v.Slot)
		stored = append(stored, version)
		listed = append(listed, &snapshotv1.Volume{Slot: version.Slot, Digest: version.Digest, ReadOnly: v.ReadOnly})
	}
	return listed, stored, nil
}

// chunksOfVolumes lists the chunks of versions that are sure to be in the store.
func (s *Store) chunksOfVolumes(ctx context.Context, space *snapshot.Space, digests []string) map[layer.ChunkID]bool {
	known := map[layer.ChunkID]bool{}
	for _, digest := range digests {
		m, err := s.manifest(ctx, space, digest)
		if err != nil {
			continue // Each of its chunks is then looked for in the store.
		}
		for _, c := range m.Files[snapshot.DiskFile].GetChunks() {
			known[layer.ChunkID(c.Id)] = true
		}
	}
	return known
}

func (s *Store) storeVolume(
	ctx context.Context, space *snapshot.Space, pin string, known map[layer.ChunkID]bool,
) (*fleetv1.SandboxStatus_CapturedVolume, error) {
	layers := s.host.Layers()
	if err := layers.Merge(ctx, pin, space); err != nil {
		return nil, err
	}
	table, err := layers.Table(pin)
	if err != nil {
		return nil, err
	}
	if len(table.Parts) != 1 || table.Parts[0].KeyId != space.KeyID() {
		return nil, fmt.Errorf("%s has chunks under another key", filepath.Base(pin))
	}
	file := table.Parts[0].File
	added, err := layers.Upload(ctx, space, file, known)
	if err != nil {
		return nil, err
	}
	// It names no sandbox and no time, so a volume that has not changed keeps its digest.
	m, err := snapshot.NewManifest(&snapshotv1.Manifest{
		KeyId: space.KeyID(),
		Files: map[string]*snapshotv1.File{snapshot.DiskFile: file},
	})
	if err != nil {
		return nil, err
	}
	if err := space.PutManifest(ctx, m); err != nil {
		return nil, err
	}
	s.keepVolume(ctx, pin, m)
	size := sparse.Total(snapshot.Extents(file))
	return &fleetv1.SandboxStatus_CapturedVolume{Digest: m.Digest, SizeBytes: size, AddedBytes: added}, nil
}

// keepVolume may fail, since the store has the version.
func (s *Store) keepVolume(ctx context.Context, pin string, m *snapshot.Manifest) {
	entry, err := s.cache.Get(ctx, m.Digest, func(dir string) error {
		if err := os.Link(pin, filepath.Join(dir, machine.DiskPin)); err != nil {
			return err
		}
		return os.WriteFile(filepath.Join(dir, manifestFile), m.Bytes, 0o400)
	})
	if err == nil {
		entry.Release()
	}
}
