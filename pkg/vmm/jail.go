package vmm

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/sparse"
)

// The names under which a VMM sees its files. Snapshots record some of them.
const (
	JailKernel        = "/kernel"
	JailInitrd        = "/initrd"
	JailState         = "/state"
	JailMemory        = "/memory"
	JailCaptureState  = "/capture.state"
	JailCaptureMemory = "/capture.memory"
)

// CommonKernelArgs keep the console quiet, and end the VM when the guest panics.
const CommonKernelArgs = "console=ttyS0 quiet loglevel=1 panic=-1 pci=off i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce"

// maxStateBytes bounds a device state, which is some 200 KB.
const maxStateBytes = 16 << 20

// JailDisk is the name under which a VMM sees its nth disk.
func JailDisk(n int) string { return fmt.Sprint("/disk", n) }

// Binds are the kernel's files as a VMM sees them.
func (k Kernel) Binds() []confine.Bind {
	return []confine.Bind{{Source: k.Path, Target: JailKernel}, {Source: k.Initrd, Target: JailInitrd}}
}

// Binds are the image's files as a VMM sees them.
func (i Image) Binds() []confine.Bind {
	return []confine.Bind{{Source: i.State, Target: JailState}, {Source: i.Memory, Target: JailMemory}}
}

// PrepareJail makes the files that the VMM writes snapshots to, and returns a
// view with those and the disks. A VMM gets single files and never a folder of
// the host's, so it cannot plant a link for root to follow.
func (s Spec) PrepareJail() (*confine.View, error) {
	view := &confine.View{At: filepath.Join(s.Dir, "jail")}
	if err := os.MkdirAll(view.At, 0o755); err != nil {
		return nil, err
	}
	for i, d := range s.Disks {
		view.Binds = append(view.Binds, confine.Bind{Source: d.Path, Target: JailDisk(i), Writable: d.Writable})
	}
	for name, size := range map[string]int64{JailCaptureState: 0, JailCaptureMemory: s.MemoryBytes()} {
		_ = os.Remove(filepath.Join(s.Dir, name)) // An earlier VMM of the machine may have left it.
		f, err := sparse.Create(filepath.Join(s.Dir, name), size)
		if err != nil {
			return nil, err
		}
		if err := errors.Join(f.Chown(s.UID, s.UID), f.Close()); err != nil {
			return nil, err
		}
		view.Binds = append(view.Binds, confine.Bind{Source: f.Name(), Target: name, Writable: true})
	}
	return view, nil
}

// CollectState copies the device state that the VMM has captured to a new file.
func (s Spec) CollectState(to string) error {
	f, err := os.Open(filepath.Join(s.Dir, JailCaptureState))
	if err != nil {
		return err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxStateBytes+1))
	if err != nil {
		return err
	}
	if len(data) == 0 || len(data) > maxStateBytes {
		return fmt.Errorf("the VMM wrote a device state of %d bytes", len(data))
	}
	return os.WriteFile(to, data, 0o600)
}
