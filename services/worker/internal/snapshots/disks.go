package snapshots

import (
	"context"
	"os"
	"path/filepath"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/origin"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/snapshot"
)

// maxDepth is how many layers restarts may pile up before they are merged.
const maxDepth = 8

// BootDisk boots a new machine on a kept disk, which stays as it is. It also gives that machine's origin.
func (s *Store) BootDisk(
	ctx context.Context, disk *machine.Disk, sh shape.Shape, keys Keys,
) (*machine.Machine, *snapshot.Manifest, error) {
	if err := s.giveDiskLayers(disk); err != nil {
		return nil, nil, explain(err)
	}
	described, err := origin.In(disk.Dir()).Manifest()
	if err != nil {
		return nil, nil, err
	}
	for _, pin := range layer.PinsIn(disk.Dir()) {
		s.mergeIfDeep(ctx, pin, keys)
	}
	ctx, cancel := context.WithTimeout(ctx, answerDeadline)
	defer cancel()
	m, err := s.origins.BootSaved(ctx, sh, disk.Dir(), keys.Source())
	return m, described, explain(err)
}

// mergeIfDeep only keeps reads quick, so a boot goes ahead whether or not it works.
func (s *Store) mergeIfDeep(ctx context.Context, pin string, keys Keys) {
	if s.host.Layers().Depth(pin) < maxDepth {
		return
	}
	if space, err := keys(ctx); err == nil {
		_ = s.host.Layers().Merge(ctx, pin, space)
	}
}

// CaptureDisk stores a kept disk as a snapshot without memory.
func (s *Store) CaptureDisk(
	ctx context.Context, disk *machine.Disk, space *snapshot.Space, req Request,
) (_ *fleetv1.SandboxStatus_Captured, err error) {
	defer func() { err = explain(err) }()
	if err := s.giveDiskLayers(disk); err != nil {
		return nil, err
	}
	dir, err := s.cache.Scratch()
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	if err := describeSaved(dir, disk.Dir(), req.Sandbox); err != nil {
		return nil, err
	}
	if err := os.Link(filepath.Join(disk.Dir(), machine.DiskPin), filepath.Join(dir, machine.DiskPin)); err != nil {
		return nil, err
	}
	if err := linkKeptVolumes(dir, disk); err != nil {
		return nil, err
	}
	return s.store(ctx, &upload{layers: s.host.Layers(), space: space, dir: dir, files: []string{snapshot.DiskFile}}, req)
}

// giveDiskLayers readies the disk of a VM that a release without layers has started.
func (s *Store) giveDiskLayers(disk *machine.Disk) error {
	s.converting.Lock()
	defer s.converting.Unlock()
	if disk.HasLayers() {
		return nil
	}
	if err := origin.In(disk.Dir()).GiveLayers(s.host.Layers()); err != nil {
		return err
	}
	return disk.GiveLayers()
}
