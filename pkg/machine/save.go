package machine

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/sparse"
)

// The files of a saved machine.
const (
	StateFile = "state"
	// DiskPin and MemoryPin keep its layers. In a machine's own folder
	// they are its top, and its memory as it was last saved or restored.
	DiskPin   = "disk" + layer.PinSuffix
	MemoryPin = "memory" + layer.PinSuffix
	// MemoryFile, if it is there, is a plain copy of the memory, which restores then map.
	MemoryFile = "memory"

	namesFile   = "names"
	trustedFile = "trusted"
)

// The memory that a machine was restored from is one of these in its folder.
const (
	mappedPin  = "mapped" + layer.PinSuffix
	mappedFile = "base"
)

// Notes are the files with what the host knows of a guest's memory: the names that it has
// looked up, the roots that it was given, and that it has spare drives. Any may be missing.
var Notes = []string{namesFile, trustedFile, drivesFile}

func copyNotes(to, from string) error {
	for _, name := range Notes {
		if err := sparse.Copy(filepath.Join(to, name), filepath.Join(from, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// BaseMemory is the plain file that the machine was restored from, or "".
func (m *Machine) BaseMemory() string { return m.baseMemory }

// Settle merges what earlier saves have left unmerged, so that layers never pile up.
func (m *Machine) Settle(ctx context.Context, space *snapshot.Space) error {
	m.layering.Lock()
	defer m.layering.Unlock()
	// A save that broke off may have left the view server writing to the layer below the top.
	if err := m.showLayers(ctx); err != nil {
		return err
	}
	merge := m.host.layers.MergeBelow
	if m.server() == nil {
		merge = m.host.layers.Merge
	}
	if err := merge(ctx, m.path(DiskPin), space); err != nil {
		return err
	}
	for _, pin := range VolumePins(m.spec.Dir) {
		if err := merge(ctx, pin, space); err != nil {
			return err
		}
	}
	if pin := m.existing(MemoryPin); pin != "" {
		return m.host.layers.Merge(ctx, pin, space)
	}
	return nil
}

// existing gives "" for a file that the machine lacks.
func (m *Machine) existing(name string) string {
	if _, err := os.Stat(m.path(name)); errors.Is(err, fs.ErrNotExist) {
		return ""
	}
	return m.path(name)
}

// Save writes a paused machine into an empty folder, and returns the parts of memory that it
// had to copy. Its disk is sealed rather than copied, so the time does not depend on that.
func (m *Machine) Save(ctx context.Context, dir string) (copied []sparse.Extent, err error) {
	end, err := m.takeTurn(ctx)
	if err != nil {
		return nil, err
	}
	defer end()
	if copied, err = m.saveMemory(ctx, dir); err != nil {
		return nil, err
	}
	seal := m.sealDisk
	if m.server() == nil {
		seal = m.copyPlainDisk
	}
	if err := seal(ctx, filepath.Join(dir, DiskPin)); err != nil {
		return nil, err
	}
	if err := m.saveVolumes(ctx, dir); err != nil {
		return nil, err
	}
	return copied, copyNotes(dir, m.spec.Dir)
}

func (m *Machine) saveMemory(ctx context.Context, dir string) (copied []sparse.Extent, err error) {
	if m.VM() == nil {
		return nil, m.linkPaged(dir)
	}
	state := filepath.Join(dir, StateFile)
	err = m.host.layers.Write(m.path(MemoryPin), m.existing(MemoryPin), m.spec.MemoryBytes(),
		func(memory *os.File) ([]sparse.Extent, error) {
			copied, err = m.VM().Snapshot(ctx, state, memory)
			return copied, err
		})
	if err != nil {
		return nil, fmt.Errorf("snapshot the VM: %w", err)
	}
	// Only now, since a crash before this must leave those pages to the next save.
	if err := m.VM().MarkSaved(); err != nil {
		return nil, err
	}
	// Each clone's VMM is another user. It is the folders above that keep others out.
	if err := os.Chmod(state, 0o444); err != nil {
		return nil, err
	}
	return copied, os.Link(m.path(MemoryPin), filepath.Join(dir, MemoryPin))
}

// sealDisk gives the machine a new top, and the pin its old one.
func (m *Machine) sealDisk(ctx context.Context, pin string) error {
	if err := os.Link(m.path(DiskPin), pin); err != nil {
		return err
	}
	if err := m.host.layers.Cover(m.path(DiskPin), pin, 0); err != nil {
		return err
	}
	return m.showLayers(ctx)
}
