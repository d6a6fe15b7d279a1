package machine

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/airlock/airlock/pkg/cgroup"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/image"
	"github.com/airlock/airlock/pkg/sparse"
	"github.com/airlock/airlock/pkg/telemetry"
	"github.com/airlock/airlock/pkg/vmm"
	"github.com/airlock/airlock/pkg/vmnet"
)

// Hardware is a machine's size and its read-only disks.
type Hardware struct {
	CPUs, MemoryMiB, DiskMiB int
	// Root is the template's image, and Modules the kernel's.
	Root, Modules string
	// Layer, if set, lies over Root.
	Layer string
}

// Boot starts a machine with an empty disk, and waits for its agent.
func (h *Host) Boot(ctx context.Context, hw Hardware, kernel vmm.Kernel) (*Machine, error) {
	return h.boot(ctx, hw, kernel, func(disk string) error { return image.MakeDisk(ctx, disk, guest.DiskLabel, hw.DiskMiB) })
}

// BootSaved is Boot with the disk of a saved machine.
func (h *Host) BootSaved(ctx context.Context, hw Hardware, kernel vmm.Kernel, saved string) (*Machine, error) {
	return h.boot(ctx, hw, kernel, func(disk string) error { return sparse.Copy(disk, filepath.Join(saved, DiskFile)) })
}

func (h *Host) boot(ctx context.Context, hw Hardware, kernel vmm.Kernel, makeDisk func(path string) error) (*Machine, error) {
	return h.start(hw, func(m *Machine) error {
		if err := makeDisk(m.diskPath()); err != nil {
			return err
		}
		return m.run(ctx, "vmm.boot", func() (vmm.VM, error) { return h.driver.Boot(ctx, m.spec, kernel) })
	})
}

// ErrNotLoaded means that a saved machine is incomplete, or that the VMM did not take it.
var ErrNotLoaded = errors.New("the snapshot did not load")

// Restore starts a machine from a folder that Save wrote, and waits for its
// agent. A background machine yields the CPU to others until Foreground.
func (h *Host) Restore(ctx context.Context, hw Hardware, saved string, background bool) (*Machine, error) {
	return h.start(hw, func(m *Machine) error {
		// A link of its own keeps the file for Save, should the folder be removed.
		m.baseMemory = filepath.Join(m.spec.Dir, "base")
		if os.Link(filepath.Join(saved, MemoryFile), m.baseMemory) != nil {
			m.baseMemory = filepath.Join(saved, MemoryFile)
		}
		if err := sparse.Copy(m.diskPath(), filepath.Join(saved, DiskFile)); errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("%w: %w", ErrNotLoaded, err)
		} else if err != nil {
			return err
		}
		if err := errors.Join(copyNotes(m.spec.Dir, saved), m.spec.Cgroup.SetBackground(background)); err != nil {
			return err
		}
		return m.run(ctx, "vmm.restore", func() (vmm.VM, error) {
			vm, err := h.driver.Restore(ctx, m.spec, vmm.Image{State: filepath.Join(saved, StateFile), Memory: m.baseMemory})
			if err != nil {
				err = fmt.Errorf("%w: %w", ErrNotLoaded, err)
			}
			return vm, err
		})
	})
}

// start furnishes a machine and launches it. On failure nothing of it is left.
func (h *Host) start(hw Hardware, launch func(*Machine) error) (*Machine, error) {
	uid, err := h.takeUser()
	if err != nil {
		return nil, err
	}
	m := h.newMachine(newName(), uid)
	m.spec.CPUs, m.spec.MemoryMiB, m.spec.DiskRate = hw.CPUs, hw.MemoryMiB, h.DiskRate
	m.spec.Disks = []vmm.Disk{{Path: hw.Root}, {Path: hw.Modules}, {Path: m.diskPath(), Writable: true}}
	if hw.Layer != "" {
		m.spec.Disks = append(m.spec.Disks, vmm.Disk{Path: hw.Layer})
	}
	if err = m.furnish(); err == nil {
		err = launch(m)
	}
	if err != nil {
		cleanup := m.Destroy()
		return nil, errors.Join(&StartError{Cause: err, Console: m.Console()}, cleanup)
	}
	return m, nil
}

// StartError is why a machine did not come up.
type StartError struct {
	Cause   error
	Console string
}

func (e *StartError) Error() string {
	if e.Console == "" {
		return e.Cause.Error()
	}
	const shown = 2000
	return fmt.Sprintf("%v; the console ends: %q", e.Cause, e.Console[max(0, len(e.Console)-shown):])
}

func (e *StartError) Unwrap() error { return e.Cause }

func (m *Machine) furnish() (err error) {
	if err := os.Mkdir(m.spec.Dir, 0o700); err != nil {
		return err
	}
	// Page tables and the VMM's bookkeeping grow with the guest.
	memoryMiB := m.spec.MemoryMiB + m.spec.MemoryMiB/64 + m.host.driver.Info().OverheadMiB
	if err := m.spec.Cgroup.Create(cgroup.Limits{
		MilliCPUs:   m.spec.CPUs*1000 + 500, // The extra half serves the devices.
		MemoryBytes: int64(memoryMiB) << 20,
		Threads:     256 + m.spec.CPUs,
	}); err != nil {
		return err
	}
	if m.spec.Net, err = vmnet.New(m.spec.UID); err != nil {
		return err
	}
	m.console, m.spec.Console, err = newConsole(m.spec.Dir)
	return err
}

func (m *Machine) run(ctx context.Context, phase string, launch func() (vmm.VM, error)) error {
	if err := os.Chown(m.diskPath(), m.spec.UID, m.spec.UID); err != nil {
		return err
	}
	_, end := telemetry.Phase(ctx, phase)
	vm, err := launch()
	end(err)
	m.spec.Console.Close()
	if err != nil {
		return err
	}
	if err := m.attach(vm); err != nil {
		return err
	}
	if err := telemetry.Timed(ctx, "vmm.resume", vm.Resume); err != nil {
		return err
	}
	return telemetry.Timed(ctx, "agent.await", m.AwaitAgent)
}
