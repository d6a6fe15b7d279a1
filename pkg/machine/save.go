package machine

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/airlock/airlock/pkg/sparse"
)

// The files of a saved machine.
const (
	StateFile  = "state"
	MemoryFile = "memory"
	DiskFile   = "disk"

	namesFile   = "names"
	trustedFile = "trusted"
)

// Notes are the files with what the host knows of a guest's memory: the names
// that it has looked up, and the roots that it was given. Either may be missing.
var Notes = []string{namesFile, trustedFile}

func copyNotes(to, from string) error {
	for _, name := range Notes {
		if err := sparse.Copy(filepath.Join(to, name), filepath.Join(from, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// BaseMemory is the file that the machine was restored from, or "".
func (m *Machine) BaseMemory() string { return m.baseMemory }

// Save writes a paused machine's devices, memory and disk into an empty folder,
// and returns the parts of memory that differ from what it started with.
func (m *Machine) Save(ctx context.Context, dir string) (changed []sparse.Extent, err error) {
	if m.baseMemory != "" {
		if err := sparse.Copy(filepath.Join(dir, MemoryFile), m.baseMemory); err != nil {
			return nil, err
		}
	}
	return m.SaveChanges(ctx, dir)
}

// SaveChanges is Save, but writes only those parts of memory.
func (m *Machine) SaveChanges(ctx context.Context, dir string) (changed []sparse.Extent, err error) {
	memory, err := os.OpenFile(filepath.Join(dir, MemoryFile), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, memory.Close()) }()
	if err := memory.Truncate(m.spec.MemoryBytes()); err != nil {
		return nil, err
	}
	if changed, err = m.vm.Snapshot(ctx, filepath.Join(dir, StateFile), memory); err != nil {
		return nil, fmt.Errorf("snapshot the VM: %w", err)
	}
	// Each clone's VMM is another user. It is the folders above that keep others out.
	return changed, errors.Join(
		memory.Chmod(0o444),
		os.Chmod(filepath.Join(dir, StateFile), 0o444),
		sparse.Copy(filepath.Join(dir, DiskFile), m.diskPath()),
		copyNotes(dir, m.spec.Dir),
	)
}
