package machine

import (
	"context"
	"os"
	"path/filepath"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/apierr"
)

// writableDisk is that one's place among a machine's disks.
const writableDisk = 2

// keptFiles are those of a machine that outlast its VM, as its volumes do.
var keptFiles = []string{recordFile, firstRecordFile, serverFile, DiskPin, plainDisk, OriginDir}

// OriginDir is the folder, in that of a machine or a saved one, with its read-only disks.
const OriginDir = "origin"

// Disk is all that is left of a machine whose VM has ended. Its folder can be booted like that of a saved machine.
type Disk struct {
	host *Host
	name string
}

// Retire ends the VM, and removes all that it held but its disk. If it fails, it may be called again.
func (m *Machine) Retire() (*Disk, error) {
	m.destroyMu.Lock()
	defer m.destroyMu.Unlock()
	m.stop()
	disk, err := m.host.retire(m.name)
	if err != nil {
		return nil, err
	}
	m.freeUser()
	return disk, nil
}

func (h *Host) retire(name string) (*Disk, error) {
	if err := h.endProcesses(name); err != nil {
		return nil, err
	}
	disk := &Disk{host: h, name: name}
	entries, err := os.ReadDir(disk.Dir())
	if err != nil {
		return nil, err
	}
	volumes := VolumePins(disk.Dir())
	for _, e := range entries {
		if slices.Contains(keptFiles, e.Name()) || slices.Contains(volumes, disk.path(e.Name())) {
			continue
		}
		if err := os.RemoveAll(disk.path(e.Name())); err != nil {
			return nil, err
		}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.disks[name] = disk
	return disk, nil
}

// Dir is the disk's folder.
func (d *Disk) Dir() string { return filepath.Join(d.host.dir, d.name) }

func (d *Disk) path(name string) string { return filepath.Join(d.Dir(), name) }

// Remove may be called again.
func (d *Disk) Remove() error { return d.host.remove(d.name) }

// DiskMiB is the size of the writable disk. It is zero for a plain one.
func (m *Machine) DiskMiB() int {
	size, _ := m.host.layers.Capacity(m.path(DiskPin)) // A plain disk has no pin.
	return int(size >> 20)
}

// Grow makes the disk of a running machine, and the filesystem on it, at least this large. It may be repeated.
func (m *Machine) Grow(ctx context.Context, mib int) error {
	ctx, cancel := m.untilDone(ctx)
	defer cancel()
	// Asking first leaves all as it is where the guest could not follow.
	if err := m.growFilesystem(ctx, 0); err != nil {
		return err
	}
	size := int64(max(mib, m.DiskMiB())) << 20
	if err := m.growTop(ctx, size); err != nil {
		return err
	}
	if err := m.growDevice(ctx, size); err != nil {
		return err
	}
	return m.growFilesystem(ctx, size)
}

func (m *Machine) growTop(ctx context.Context, size int64) error {
	m.layering.Lock()
	defer m.layering.Unlock()
	if int64(m.DiskMiB())<<20 < size {
		if err := m.host.layers.Cover(m.path(DiskPin), m.path(DiskPin), size); err != nil {
			return err
		}
	}
	return m.showLayers(ctx)
}

func (m *Machine) growDevice(ctx context.Context, size int64) error {
	end, err := m.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer end()
	if err := m.ensureVMM(ctx); err != nil {
		return err
	}
	return m.VM().GrowDisk(ctx, writableDisk, size)
}

func (m *Machine) growFilesystem(ctx context.Context, size int64) error {
	_, err := agentv1.NewAgentServiceClient(m.Agent()).GrowDisk(ctx, &agentv1.GrowDiskRequest{SizeBytes: size})
	switch {
	case err == nil:
		return nil
	case status.Code(err) == codes.Unimplemented:
		return apierr.WrongState.New("the sandbox carries on from a release whose disks cannot grow, " +
			"even after `airlock restart`; copy its files to a new sandbox")
	}
	// In words of our own, since the guest chose the error's kind.
	return apierr.WrongState.New("the guest did not grow its filesystem: %.300s", apierr.Message(err))
}
