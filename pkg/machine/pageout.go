package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/airlock/airlock/pkg/atomicfile"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/vmm"
)

// Paging out needs no swap. It saves the guest's memory into a layer, and replaces the VMM by one
// that maps that layer, in the same network namespace. So the guest's connections last.

const (
	// pagedDir has the device state and MemoryPin while the machine is between two VMMs.
	pagedDir = "paged"
	// pagedFile, in there, says that those are whole, and that the guest has not run since.
	pagedFile   = "paged.json"
	pagedFormat = 1

	pageOutDeadline = 10 * time.Minute
	// Memory's layers are merged from mergeAtDepth on. If that keeps failing, only the guard goes beyond mostDepth.
	mergeAtDepth = 4
	mostDepth    = 16
)

type pagedRecord struct {
	Format int `json:"format"`
	// BootID is the host's. Layers are not synced, so after another boot they are not believed.
	BootID string `json:"boot_id"`
}

func bootID() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return string(id), err
}

func (m *Machine) notePaged() error {
	id, err := bootID()
	if err != nil {
		return err
	}
	data, err := atomicfile.EncodeJSON(pagedRecord{pagedFormat, id})
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(m.path(pagedDir), pagedFile), data, 0o600)
}

// isPaged reports whether a machine can carry on from its pagedDir.
func (h *Host) isPaged(name string) bool {
	var r pagedRecord
	err := atomicfile.ReadJSON(filepath.Join(h.dir, name, pagedDir, pagedFile), pagedFormat, &r)
	id, _ := bootID()
	return err == nil && r.BootID == id
}

// OfferKeys says which keys the layers that PageOut leaves are merged under.
func (m *Machine) OfferKeys(keys layer.Keys) { m.keys.Store(&keys) }

// PageOut gives a paused guest's private memory back to the host. The guest reads it in again as it
// needs it. Whatever fails, nothing is lost: either the old VMM is still there, or Resume starts a new one.
func (m *Machine) PageOut(ctx context.Context) error {
	end, err := m.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer end()
	if m.host.layers.Depth(m.path(MemoryPin)) >= mostDepth {
		go m.mergeMemory()
		return errors.New("its memory has too many layers that are not merged yet")
	}
	return m.pageOut(ctx)
}

// pageOut needs the turn.
func (m *Machine) pageOut(ctx context.Context) (err error) {
	if m.mayBeRunning.Load() {
		return vmm.ErrNotPaused
	}
	if m.pagedOut.Load() {
		return nil
	}
	defer func() {
		if err != nil && m.killed.Err() != nil {
			err = errEnded
		}
	}()
	work, cancel := context.WithTimeout(m.killed, pageOutDeadline)
	defer cancel()
	if err := m.checkPageOut(); err != nil {
		return err
	}
	defer func() { go m.mergeMemory() }()
	// Not under ctx, since a save that is cut short makes Firecracker's next one copy everything.
	if err := m.savePaged(work); err != nil {
		return err
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if err := m.dropVMM(); err != nil {
		return err
	}
	return m.ensureVMM(work)
}

// checkPageOut finds out beforehand what would keep a new VMM from starting.
func (m *Machine) checkPageOut() error {
	if m.killed.Err() != nil {
		return errEnded
	}
	if m.server() == nil || m.host.HardwareOf == nil {
		return errors.New("its disk has no layers")
	}
	if _, err := m.host.HardwareOf(m.spec.Dir); err != nil {
		return err
	}
	if m.host.FreeBytes() < 2*m.spec.Cgroup.PrivateBytes() { // Firecracker's copy, and ours.
		return errNoRoom
	}
	if m.existing(mappedFile) != "" {
		// A guest on a plain file has never depended on the object store for its memory.
		if first, rest, err := m.host.layers.Lacking(m.path(MemoryPin)); err != nil || len(first)+len(rest) > 0 {
			return errors.Join(errors.New("chunks of its memory are not on this host"), err)
		}
	}
	return nil
}

// mergeMemory keeps layers from piling up under a guest that is paged out again and again, and never saved.
func (m *Machine) mergeMemory() {
	keys := m.keys.Load()
	if keys == nil || m.host.layers.Depth(m.path(MemoryPin)) < mergeAtDepth {
		return
	}
	space, err := (*keys)(m.life)
	if err == nil {
		err = m.host.layers.Merge(m.life, m.path(MemoryPin), space)
	}
	if err != nil && m.killed.Err() == nil {
		slog.Warn("the layers of a guest's memory were not merged", "machine", m.name, "error", err)
	}
}

func (m *Machine) savePaged(ctx context.Context) error {
	dir := m.path(pagedDir)
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	_, err := m.saveMemory(ctx, dir)
	return err
}

// dropVMM ends a VMM whose guest is in pagedDir, and not the machine.
func (m *Machine) dropVMM() error {
	old := m.current.Load()
	// An earlier worker's view server ends with its last VMM, and its mount is not ours.
	server, err := m.host.views.Own()
	if err != nil {
		return err
	}
	usage, err := m.Usage()
	if err != nil {
		return err
	}
	if err := m.holdConsole(); err != nil {
		return err
	}
	if err := m.notePaged(); err != nil {
		// It may be there all the same, and must not be once the guest has run on.
		return errors.Join(err, os.RemoveAll(m.path(pagedDir)))
	}
	// The next VMM reads first what it needs to load, which says nothing of what the guest needs.
	m.memoryReads.CompareAndSwap(nil, new(m.FirstReadsOf(m.killed, MemoryPin)))
	m.layering.Lock()
	defer m.layering.Unlock()
	m.pagedOut.Store(true)
	m.replace(&vmmRun{server: server, earlierCPU: usage.CPU})
	old.vm.Kill()
	if old.server != server {
		_ = old.server.Detach(m.name) // No VMM is left to use those views.
		_ = m.noteServer()            // showPaged does it again, and reports.
	}
	return nil
}

// ensureVMM starts a paused VMM from pagedDir, unless there is one. It needs the turn.
func (m *Machine) ensureVMM(ctx context.Context) error {
	between := m.current.Load()
	if between.vm != nil {
		return nil
	}
	if m.killed.Err() != nil {
		return errEnded
	}
	hw, err := m.host.HardwareOf(m.spec.Dir)
	if err != nil {
		return err
	}
	spec := m.spec
	spec.DiskRate = m.host.DiskRate
	spec.Console = m.heldConsole
	image := vmm.Image{State: filepath.Join(m.path(pagedDir), StateFile)}
	if spec.Disks, image.Memory, err = m.showPaged(ctx, hw); err != nil {
		return err
	}
	vm, err := cmp.Or(hw.Driver, m.host.driver).Restore(ctx, spec, image)
	if err != nil {
		return fmt.Errorf("start a VMM for the guest that was paged out: %w", err)
	}
	if err := os.Remove(filepath.Join(m.path(pagedDir), pagedFile)); err != nil {
		vm.Kill()
		return err
	}
	_ = os.RemoveAll(m.path(pagedDir)) // The next time it is removed first.
	m.releaseConsole()
	m.replace(&vmmRun{vm: vm, server: between.server, earlierCPU: between.earlierCPU})
	if m.killed.Err() != nil {
		m.Kill()
		return errEnded
	}
	return nil
}

// showPaged has the machine's views show its saved memory in place of what the last VMM mapped.
func (m *Machine) showPaged(ctx context.Context, hw Hardware) (disks []vmm.Disk, memory string, err error) {
	m.layering.Lock()
	defer m.layering.Unlock()
	if err := m.noteServer(); err != nil {
		return nil, "", err
	}
	// These only take room if they stay.
	_ = os.Remove(m.path(mappedFile))
	if id, err := layer.ID(m.path(mappedPin)); err == nil {
		_ = os.Remove(m.sharedPin(id))
	}
	if err := layer.Repin(m.path(mappedPin), m.path(MemoryPin)); err != nil {
		return nil, "", err
	}
	if memory, err = m.share(m.path(mappedPin)); err != nil {
		return nil, "", err
	}
	if disks, err = m.disks(hw); err != nil {
		return nil, "", err
	}
	return append(disks, m.spareDrives()...), memory, m.showLayers(ctx)
}

// linkPaged is saveMemory for a machine that is between two VMMs.
func (m *Machine) linkPaged(dir string) error {
	for _, name := range []string{StateFile, MemoryPin} {
		if err := os.Link(filepath.Join(m.path(pagedDir), name), filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return nil
}
