package machine

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/sparse"
)

// plainDisk is the writable disk of a VM that a release without layers has started.
// Such a machine has no view server. It gets layers when it is next restored.
const plainDisk = "disk"

// HasLayers is false for a machine with a plain disk, until GiveLayers.
func (m *Machine) HasLayers() bool { return m.existing(DiskPin) != "" }

// GiveLayers readies a machine with a plain disk for Save. origin is the saved machine that it
// descends from, and inherited is where the memory that it was restored from differs from that.
func (m *Machine) GiveLayers(origin string, inherited []sparse.Extent) error {
	err := m.host.layers.Write(m.path(MemoryPin), filepath.Join(origin, MemoryPin), m.spec.MemoryBytes(),
		func(memory *os.File) ([]sparse.Extent, error) {
			if len(inherited) == 0 {
				return nil, nil
			}
			base, err := os.Open(m.baseMemory)
			if err != nil {
				return nil, err
			}
			defer base.Close()
			return inherited, sparse.CopyExtents(memory, base, inherited)
		})
	if err != nil {
		return err
	}
	return layer.Repin(m.path(DiskPin), filepath.Join(origin, DiskPin))
}

// copyPlainDisk is sealDisk for a plain disk, whose changes no one has kept track of.
func (m *Machine) copyPlainDisk(_ context.Context, pin string) error {
	before, err := m.host.layers.Table(m.path(DiskPin))
	if err != nil {
		return err
	}
	if err := m.host.importDisk(m.path(DiskPin), m.path(plainDisk), m.path(DiskPin), before); err != nil {
		return err
	}
	return os.Link(m.path(DiskPin), pin)
}

// HasLayers is false for a plain disk, until GiveLayers.
func (d *Disk) HasLayers() bool {
	_, err := os.Stat(d.path(plainDisk))
	return errors.Is(err, fs.ErrNotExist)
}

// GiveLayers turns a plain disk into a layer over that of its origin, which must have layers.
func (d *Disk) GiveLayers() error {
	below := filepath.Join(d.path(OriginDir), DiskPin)
	table, err := d.host.layers.Table(below)
	if err != nil {
		return err
	}
	if err := d.host.importDisk(d.path(DiskPin), d.path(plainDisk), below, table); err != nil {
		return err
	}
	return os.Remove(d.path(plainDisk))
}

// importDisk points pin at a copy of a file. It lies over the pin below, whose table is given, if any.
func (h *Host) importDisk(pin, path, below string, table *layerv1.Table) error {
	disk, err := os.Open(path)
	if err != nil {
		return err
	}
	defer disk.Close()
	info, err := disk.Stat()
	if err != nil {
		return err
	}
	data, err := sparse.Extents(disk)
	if err != nil {
		return err
	}
	// What had data before may be a hole now, and must then read as zeros.
	written := slices.Clone(data)
	for _, part := range table.GetParts() {
		written = append(written, snapshot.Extents(part.File)...)
	}
	return h.layers.Write(pin, below, info.Size(), func(to *os.File) ([]sparse.Extent, error) {
		return written, sparse.CopyExtents(to, disk, data)
	})
}
