package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/image"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/telemetry"
	"github.com/airlock/airlock/pkg/vmm"
	"github.com/airlock/airlock/pkg/vmnet"
)

// Hardware is a machine's size and its read-only disks. Each of those is a plain file or a pin.
type Hardware struct {
	CPUs, MemoryMiB, DiskMiB int
	// Root is the template's image, and Modules the kernel's.
	Root, Modules string
	// Layer, if set, lies over Root.
	Layer string
	// Source is where the chunks come from that the host lacks. It may be nil.
	Source layer.Source
	// Driver, if set, is the version of the host's VMM that is to restore it.
	Driver vmm.Driver
}

// Boot starts a machine with an empty disk, and waits for its agent.
func (h *Host) Boot(ctx context.Context, hw Hardware, kernel vmm.Kernel) (*Machine, error) {
	return h.boot(ctx, hw, kernel, func(m *Machine) error {
		fresh := m.path("fresh")
		defer os.Remove(fresh)
		if err := image.MakeDisk(ctx, fresh, guest.DiskLabel, hw.DiskMiB); err != nil {
			return err
		}
		return h.importDisk(m.path(DiskPin), fresh, "", nil)
	})
}

// BootSaved is Boot with the disk of a saved machine.
func (h *Host) BootSaved(ctx context.Context, hw Hardware, kernel vmm.Kernel, saved string) (*Machine, error) {
	return h.boot(ctx, hw, kernel, func(m *Machine) error {
		if err := h.layers.Cover(m.path(DiskPin), filepath.Join(saved, DiskPin), 0); err != nil {
			return err
		}
		return m.takeVolumes(saved, true)
	})
}

func (h *Host) boot(ctx context.Context, hw Hardware, kernel vmm.Kernel, makeDisk func(*Machine) error) (*Machine, error) {
	return h.start(ctx, hw, func(ctx context.Context, m *Machine) error {
		if err := makeDisk(m); err != nil {
			return err
		}
		if err := os.WriteFile(m.path(drivesFile), fmt.Appendln(nil, guest.VolumeSlots), 0o600); err != nil {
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
	return h.start(ctx, hw, func(ctx context.Context, m *Machine) error {
		memory, err := m.takeLayers(saved)
		if errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("%w: %w", ErrNotLoaded, err)
		}
		if err != nil {
			return err
		}
		if err := errors.Join(copyNotes(m.spec.Dir, saved), m.spec.Cgroup.SetBackground(background)); err != nil {
			return err
		}
		return m.run(ctx, "vmm.restore", func() (vmm.VM, error) {
			image := vmm.Image{State: filepath.Join(saved, StateFile), Memory: memory}
			vm, err := cmp.Or(hw.Driver, h.driver).Restore(ctx, m.spec, image)
			if err != nil {
				err = fmt.Errorf("%w: %w", ErrNotLoaded, err)
			}
			return vm, err
		})
	})
}

// takeLayers gives a new machine the disk and the memory of a saved one, and returns the file that its VMM is to map.
func (m *Machine) takeLayers(saved string) (memory string, err error) {
	// First, so that the plain file tells whether the folder was replaced meanwhile.
	plain := os.Link(filepath.Join(saved, MemoryFile), m.path(mappedFile)) == nil
	if err := m.host.layers.Cover(m.path(DiskPin), filepath.Join(saved, DiskPin), 0); err != nil {
		return "", err
	}
	if err := m.takeVolumes(saved, false); err != nil {
		return "", err
	}
	if err := os.Link(filepath.Join(saved, MemoryPin), m.path(MemoryPin)); err != nil {
		return "", err
	}
	if plain {
		m.baseMemory = m.path(mappedFile)
		return m.baseMemory, nil
	}
	if err := os.Link(m.path(MemoryPin), m.path(mappedPin)); err != nil {
		return "", err
	}
	return m.share(m.path(mappedPin))
}

// start furnishes a machine and launches it. On failure nothing of it is left.
func (h *Host) start(ctx context.Context, hw Hardware, launch func(context.Context, *Machine) error) (*Machine, error) {
	uid, err := h.takeUser()
	if err != nil {
		return nil, err
	}
	m := h.newMachine(newName(), uid)
	m.spec.CPUs, m.spec.MemoryMiB, m.spec.DiskRate = hw.CPUs, hw.MemoryMiB, h.DiskRate
	m.firstSource = hw.Source
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(m.life, cancel)()
	if err = m.furnish(hw); err == nil {
		err = launch(ctx, m)
	}
	if err == nil {
		go m.fill()
		return m, nil
	}
	if stall := m.Stall(); m.Fault() != nil {
		return nil, cmp.Or(m.Destroy(), m.Fault())
	} else if stall != nil {
		err = apierr.StoreFailed.New("it waited for its disk or memory: %s", stall.Why)
		return nil, cmp.Or(m.Destroy(), err)
	}
	cleanup := m.Destroy()
	return nil, errors.Join(&StartError{Cause: err, Console: m.Console()}, cleanup)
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

// disks lists them in the order that the guest expects.
func (m *Machine) disks(hw Hardware) (disks []vmm.Disk, _ error) {
	readOnly := []string{hw.Root, hw.Modules}
	if hw.Layer != "" {
		readOnly = append(readOnly, hw.Layer)
	}
	for _, disk := range readOnly {
		path, err := m.share(disk)
		if err != nil {
			return nil, err
		}
		disks = append(disks, vmm.Disk{Path: path})
	}
	return slices.Insert(disks, writableDisk, vmm.Disk{Path: m.server().Path(m.name), Writable: true}), nil
}

func (m *Machine) furnish(hw Hardware) (err error) {
	if err := os.Mkdir(m.spec.Dir, 0o700); err != nil {
		return err
	}
	if err := m.joinServer(); err != nil {
		return err
	}
	if m.spec.Disks, err = m.disks(hw); err != nil {
		return err
	}
	if err := m.makeCgroup(); err != nil {
		return err
	}
	if m.spec.Net, err = vmnet.New(m.spec.UID); err != nil {
		return err
	}
	m.console, m.spec.Console, err = newConsole(m.spec.Dir)
	return err
}

func (m *Machine) run(ctx context.Context, phase string, launch func() (vmm.VM, error)) error {
	m.spec.Disks = append(m.spec.Disks, m.spareDrives()...)
	if err := m.showLayers(ctx); err != nil {
		return err
	}
	m.fetchAhead()
	// A driver that gives up waits for its VMM, which cannot die while it waits for a view.
	keepViews := context.AfterFunc(ctx, func() { _ = m.host.detach(m.name) })
	_, end := telemetry.Phase(ctx, phase)
	vm, err := launch()
	if !keepViews() && err == nil {
		vm.Kill()
		err = ctx.Err()
	}
	end(err)
	m.spec.Console.Close()
	if err != nil {
		return err
	}
	if err := m.attach(vm); err != nil {
		return err
	}
	if err := telemetry.Timed(ctx, "vmm.resume", m.Resume); err != nil {
		return err
	}
	return telemetry.Timed(ctx, "agent.await", m.AwaitAgent)
}
