// Package vmm is the interface that every virtual machine monitor sits behind.
// The drivers are in the folders below, and package vmmtest is the one suite
// that they all pass.
//
// A VM is running, paused or gone:
//
//	Boot ──▶ running ── Pause ──▶ paused ◀── Restore
//	            ▲──────  Resume ─────┘
//
// Pausing a paused VM and resuming a running one do nothing. From either state
// a VM is gone once its process ends, whether by Kill or by the guest's doing.
package vmm

import (
	"context"
	"errors"
	"os"

	"github.com/airlock/airlock/pkg/cgroup"
	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/sparse"
	"github.com/airlock/airlock/pkg/vmnet"
)

// Driver starts VMs with one VMM. The contexts bound the calls, not the VMs,
// which outlive the calling process. A call that fails leaves no process.
type Driver interface {
	Info() Info
	// Boot starts a kernel. The VM is running.
	Boot(ctx context.Context, spec Spec, kernel Kernel) (VM, error)
	// Restore loads an image into a VM with the spec that it was taken from,
	// and never writes to the image. The VM is paused.
	Restore(ctx context.Context, spec Spec, image Image) (VM, error)
	// Adopt takes over a VM that another process started, and works on a zero
	// driver too. It says nothing to the VMM, so one that is stuck can be killed.
	// Only the spec's Dir and MemoryMiB are used.
	Adopt(spec Spec, process *confine.Process) VM
}

// VM is one virtual machine. Pause, Resume and Snapshot must not overlap.
type VM interface {
	Pause(ctx context.Context) error
	Resume(ctx context.Context) error
	// Snapshot writes a paused VM's device state to the new file state. It writes at
	// least the pages changed since Boot, Restore or MarkSaved into memory, and lists
	// what it wrote. Disks are the caller's to keep.
	Snapshot(ctx context.Context, state string, memory *os.File) ([]sparse.Extent, error)
	// MarkSaved says that the caller has kept the last Snapshot, and that the VM has not run since.
	MarkSaved() error
	// GrowDisk tells the guest that the file of its nth disk has grown to a size.
	GrowDisk(ctx context.Context, n int, bytes int64) error
	// Process is the VMM's process.
	Process() *confine.Process
	// Kill ends the VM and waits for that. It may be called again.
	Kill()
	// Release leaves the VM as it is, for another to adopt.
	Release()
}

// ErrNotPaused is returned by Snapshot for a running VM.
var ErrNotPaused = errors.New("the VM is not paused")

// Info describes a driver. Images only load where all of it is the same.
type Info struct {
	// Name is "firecracker" or "qemu".
	Name     string
	Version  string
	Emulated bool
	// OverheadMiB is the most that the VMM needs beyond the guest's memory.
	OverheadMiB int
}

// Spec is a VM's hardware, and the place that its VMM is confined to.
type Spec struct {
	// Dir is a folder that only root can enter, for the driver's files.
	Dir string
	// UID is the VMM's own user, who must own the writable disks.
	UID    int
	Net    *vmnet.Namespace
	Cgroup cgroup.Group
	// Console receives the serial port, and the VMM's own complaints.
	Console *os.File

	CPUs      int
	MemoryMiB int
	Disks     []Disk
	// DiskRate limits each writable disk, whatever an image was taken with.
	DiskRate Rate
}

// Rate is the most that may pass in a second. Zero means no limit.
type Rate struct{ Bytes, Operations int64 }

// MemoryBytes is the size of the guest's memory.
func (s Spec) MemoryBytes() int64 { return int64(s.MemoryMiB) << 20 }

// Disk is a raw disk image. A read-only one must be readable by everyone.
type Disk struct {
	Path     string
	Writable bool
	// Flushes passes the guest's flushes on to the file. Otherwise they are dropped.
	Flushes bool
}

// Kernel is what a VM boots. Its files must be readable by everyone.
type Kernel struct {
	// Path is an uncompressed ELF kernel.
	Path   string
	Initrd string
	// Args come after the driver's own.
	Args string
}

// Image is a VM's device state and whole memory, readable by everyone.
type Image struct{ State, Memory string }
