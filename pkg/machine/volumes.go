package machine

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/image"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/vmm"
)

// drivesFile is there if a guest has spare drives for volumes, which those of the first release lack.
const drivesFile = "drives"

// Volume is what one of a machine's spare drives holds. The name of its pin says all of it.
type Volume struct {
	Slot int
	// ReadOnly has the view server refuse writes.
	ReadOnly bool
}

// Pin is the volume's, in the folder of a machine, a saved one or a kept disk.
func (v Volume) Pin(dir string) string {
	if v.ReadOnly {
		return filepath.Join(dir, fmt.Sprint("volume-", v.Slot, "-ro", layer.PinSuffix))
	}
	return filepath.Join(dir, fmt.Sprint("volume-", v.Slot, layer.PinSuffix))
}

// VolumesIn lists the volumes in such a folder, by their slots.
func VolumesIn(dir string) (volumes []Volume) {
	for slot := range guest.VolumeSlots {
		for _, v := range []Volume{{slot, true}, {slot, false}} {
			if _, err := os.Stat(v.Pin(dir)); err == nil {
				volumes = append(volumes, v)
				break
			}
		}
	}
	return volumes
}

// VolumePins lists their pins.
func VolumePins(dir string) (pins []string) {
	for _, v := range VolumesIn(dir) {
		pins = append(pins, v.Pin(dir))
	}
	return pins
}

func (m *Machine) hasDrives() bool { return m.existing(drivesFile) != "" }

func (m *Machine) driveView(slot int) string { return fmt.Sprint(m.name, "-volume-", slot) }

// spareDrives come after the other disks, so that those keep their numbers.
func (m *Machine) spareDrives() (drives []vmm.Disk) {
	if !m.hasDrives() {
		return nil
	}
	for slot := range guest.VolumeSlots {
		// Without flushes, a host's loss of power would leave a broken filesystem to commit over the last version.
		drive := vmm.Disk{Path: m.server().Path(m.driveView(slot)), Writable: true, Flushes: true}
		drives = append(drives, drive)
	}
	return drives
}

// drives describes the spare drives to the view server.
func (m *Machine) drives() ([]*layerv1.Drive, error) {
	if !m.hasDrives() {
		return nil, nil
	}
	drives := make([]*layerv1.Drive, guest.VolumeSlots)
	for slot := range drives {
		drives[slot] = &layerv1.Drive{View: m.driveView(slot), Size: guest.DriveBytes(slot)}
	}
	for _, v := range VolumesIn(m.spec.Dir) {
		top, err := layer.ID(v.Pin(m.spec.Dir))
		if err != nil {
			return nil, err
		}
		drives[v.Slot].Top = top
		drives[v.Slot].ReadOnly = v.ReadOnly
	}
	return drives, nil
}

// takeVolumes gives a new machine those of a saved one. A guest that boots may have to
// replay their journals, so it can write to all of them until they are mounted.
func (m *Machine) takeVolumes(saved string, boots bool) error {
	for _, v := range VolumesIn(saved) {
		own := Volume{Slot: v.Slot, ReadOnly: v.ReadOnly && !boots}
		if err := m.host.layers.Cover(own.Pin(m.spec.Dir), v.Pin(saved), 0); err != nil {
			return err
		}
	}
	return nil
}

var errNoDrives = apierr.WrongState.New("the snapshot is of a release whose sandboxes take no volumes; " +
	"add --boot-from-disk, which boots it with the present one")

// AttachVolume puts a new top over a pin into a slot that the guest has not mounted. MountVolume must follow.
func (m *Machine) AttachVolume(slot int, below string) error {
	if !m.hasDrives() {
		return errNoDrives
	}
	return m.host.layers.Cover(Volume{Slot: slot}.Pin(m.spec.Dir), below, 0)
}

// AttachEmptyVolume is AttachVolume for a new filesystem.
func (m *Machine) AttachEmptyVolume(ctx context.Context, slot, sizeMiB int) error {
	if !m.hasDrives() {
		return errNoDrives
	}
	fresh := m.path("fresh")
	defer os.Remove(fresh)
	if err := image.MakeVolume(ctx, fresh, sizeMiB); err != nil {
		return err
	}
	return m.host.importDisk(Volume{Slot: slot}.Pin(m.spec.Dir), fresh, "", nil)
}

// MountVolume has the guest mount a volume, unless it has, and grows one that it may write.
// From its return on, a read-only one takes no write.
func (m *Machine) MountVolume(ctx context.Context, mount *agentv1.Mount) error {
	ctx, cancel := m.untilDone(ctx)
	defer cancel()
	if err := m.showVolume(ctx, mount); err != nil {
		return err
	}
	req := &agentv1.MountVolumesRequest{Mounts: []*agentv1.Mount{mount}}
	if _, err := agentv1.NewAgentServiceClient(m.Agent()).MountVolumes(ctx, req); err != nil {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		// In words of our own, since the guest chose the error's kind.
		return apierr.WrongState.New("the guest could not use it: %.300s", apierr.Message(err))
	}
	go m.fill()
	if !mount.ReadOnly {
		return nil
	}
	return m.lockVolume(ctx, int(mount.Slot))
}

func (m *Machine) showVolume(ctx context.Context, mount *agentv1.Mount) error {
	m.layering.Lock()
	defer m.layering.Unlock()
	if !mount.ReadOnly {
		pin := Volume{Slot: int(mount.Slot)}.Pin(m.spec.Dir)
		if err := m.host.growLayer(pin, int64(mount.SizeMib)<<20); err != nil {
			return err
		}
	}
	return m.showLayers(ctx)
}

// growLayer puts a larger top over one that is smaller than size.
func (h *Host) growLayer(pin string, size int64) error {
	now, err := h.layers.Capacity(pin)
	if err != nil || now >= size {
		return err
	}
	return h.layers.Cover(pin, pin, size)
}

func (m *Machine) lockVolume(ctx context.Context, slot int) error {
	m.layering.Lock()
	defer m.layering.Unlock()
	writable := Volume{Slot: slot}.Pin(m.spec.Dir)
	if _, err := os.Stat(writable); err == nil {
		if err := os.Rename(writable, Volume{Slot: slot, ReadOnly: true}.Pin(m.spec.Dir)); err != nil {
			return err
		}
	}
	return m.showLayers(ctx)
}

// SyncVolumes has the guest write what it caches of its volumes.
func (m *Machine) SyncVolumes(ctx context.Context) error {
	ctx, cancel := m.untilDone(ctx)
	defer cancel()
	_, err := agentv1.NewAgentServiceClient(m.Agent()).SyncVolumes(ctx, &agentv1.SyncVolumesRequest{})
	return err
}

// SaveVolumes is Save for the volumes alone.
func (m *Machine) SaveVolumes(ctx context.Context, dir string) error {
	end, err := m.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer end()
	return m.saveVolumes(ctx, dir)
}

func (m *Machine) saveVolumes(ctx context.Context, dir string) error {
	volumes := VolumesIn(m.spec.Dir)
	if len(volumes) == 0 {
		return nil
	}
	for _, v := range volumes {
		if err := os.Link(v.Pin(m.spec.Dir), v.Pin(dir)); err != nil {
			return err
		}
		if err := m.host.layers.Cover(v.Pin(m.spec.Dir), v.Pin(dir), 0); err != nil {
			return err
		}
	}
	return m.showLayers(ctx)
}
