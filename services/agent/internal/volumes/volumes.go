// Package volumes mounts, grows and syncs the filesystems on the guest's spare drives.
package volumes

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/services/agent/internal/account"
	"github.com/airlock/airlock/services/agent/internal/boot"
)

// helperPath is where a volume is mounted before it becomes the root.
const helperPath = "/volume"

// Set is the guest's volumes.
type Set struct {
	devices map[int]string

	mu sync.Mutex
	// tops has each mounted filesystem's top folder, on a mount that the workload cannot take away.
	tops     map[int]*os.File
	writable map[int]*os.File
}

// New finds the drives.
func New() (*Set, error) {
	devices, err := boot.FindDrives()
	return &Set{devices: devices, tops: map[int]*os.File{}, writable: map[int]*os.File{}}, err
}

// Mount may be repeated, and then only grows the filesystem.
func (s *Set) Mount(m *agentv1.Mount) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	slot := int(m.Slot)
	mounted := s.tops[slot] != nil
	if !mounted {
		top, err := mount(s.devices[slot], m)
		if err != nil {
			return err
		}
		s.tops[slot] = top
	}
	if m.ReadOnly {
		return nil
	}
	s.writable[slot] = s.tops[slot]
	err := grow(s.tops[slot], int64(m.SizeMib)<<20)
	if err != nil && !mounted {
		// Linux resizes no filesystem that has had errors, and its files must stay in reach.
		slog.Warn("a volume keeps its size", "path", m.Path, "error", err)
		return nil
	}
	return err
}

func mount(device string, m *agentv1.Mount) (*os.File, error) {
	path := m.Path
	if path == guest.VolumeRoot {
		path = helperPath
	}
	if err := os.MkdirAll(path, 0o755); err != nil {
		return nil, err
	}
	drive, err := os.Open(device)
	if err != nil {
		return nil, err
	}
	defer drive.Close()
	// The kernel may remember the zeros that the drive had before.
	if err := unix.IoctlSetInt(int(drive.Fd()), unix.BLKFLSBUF, 0); err != nil {
		return nil, err
	}
	flags := uintptr(unix.MS_NOATIME)
	if m.ReadOnly {
		flags |= unix.MS_RDONLY
	}
	// The inode tables are holes, and the bitmaps may not have been fetched yet.
	if err := unix.Mount(device, path, "ext4", flags, "noinit_itable,no_prefetch_block_bitmaps"); err != nil {
		return nil, fmt.Errorf("mount it on %s: %w", m.Path, err)
	}
	// Only now, since mounting replays the journal. This makes for clear errors; the host is what refuses writes.
	if m.ReadOnly {
		if err := unix.IoctlSetPointerInt(int(drive.Fd()), unix.BLKROSET, 1); err != nil {
			return nil, err
		}
	}
	top, err := openTop(path)
	if err != nil || m.Path != guest.VolumeRoot {
		return top, err
	}
	// So paths and links mean the same as in the volume, and none leads out of it.
	account.SetDefaults(&agentv1.Defaults{Workdir: "/"})
	return top, errors.Join(unix.Chroot(path), unix.Chdir("/"))
}

func openTop(path string) (*os.File, error) {
	tree, err := unix.OpenTree(unix.AT_FDCWD, path, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return nil, err
	}
	defer unix.Close(tree)
	fd, err := unix.Openat(tree, ".", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), path), nil
}

// grow takes a filesystem that is larger already as it is.
func grow(top *os.File, size int64) error {
	if size == 0 {
		return nil
	}
	if err := boot.GrowFilesystem(top, size); err != nil && !errors.Is(err, unix.EINVAL) {
		return fmt.Errorf("grow its filesystem: %w", err)
	}
	return nil
}

// Sync writes all that is cached of the volumes.
func (s *Set) Sync() error {
	// checkpointRequest is EXT4_IOC_CHECKPOINT.
	const checkpointRequest = 0x4004662b
	s.mu.Lock()
	tops := maps.Clone(s.writable)
	s.mu.Unlock()
	var failures error
	for _, top := range tops {
		failures = errors.Join(failures, unix.Syncfs(int(top.Fd())))
		// An empty journal only spares each reader its replay.
		_ = unix.IoctlSetPointerInt(int(top.Fd()), checkpointRequest, 0)
	}
	return failures
}
