package boot

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"path"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/daemon"
)

// ContainerFolders lie on the disk's own filesystem, since overlayfs cannot keep its writes on another overlay.
var ContainerFolders = []string{"/var/lib/docker", "/var/lib/containerd"}

// Disk is the writable disk, and the parts that the root is made of. No path leads to these folders.
type Disk struct {
	// Upper has what the sandbox has written to its root, as overlayfs keeps it.
	Upper *os.File
	// Template is the root as it was at first, and Root as it is now. Neither has other filesystems below it.
	Template, Root *os.File

	device string
	top    *os.File
	// containers has a detached mount for each of ContainerFolders that could be made.
	containers map[string]*os.File
}

// openDisk must come after the overlay is mounted, and before the switch to it.
func openDisk(device, lower string) (d *Disk, err error) {
	d = &Disk{device: device, containers: map[string]*os.File{}}
	template := lower
	if strings.Contains(lower, ":") {
		template = "/template"
		if err := mountAll(mount{"overlay", template, "overlay", unix.MS_RDONLY, "lowerdir=" + lower}); err != nil {
			return nil, err
		}
	}
	if d.Template, err = os.Open(template); err != nil {
		return nil, err
	}
	if d.Upper, err = os.Open("/disk/upper"); err != nil {
		return nil, err
	}
	if d.top, err = os.Open("/disk"); err != nil {
		return nil, err
	}
	for _, folder := range ContainerFolders {
		own := "/disk/" + path.Base(folder)
		_ = os.Mkdir(own, 0o710) // It is there after a restart, and a full disk must still boot.
		if tree, err := cloneMount(own); err == nil {
			d.containers[folder] = tree
		}
	}
	d.Root, err = cloneMount("/new")
	return d, err
}

// cloneMount gives a folder as a mount of its own, without those below it.
func cloneMount(dir string) (*os.File, error) {
	fd, err := unix.OpenTree(unix.AT_FDCWD, dir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return nil, &os.PathError{Op: "open_tree", Path: dir, Err: err}
	}
	return os.NewFile(uintptr(fd), dir), nil
}

// mountContainerFolders hides nothing: a folder that has files already stays as it is.
func (d *Disk) mountContainerFolders() {
	for folder, tree := range d.containers {
		if entries, _ := os.ReadDir(folder); len(entries) == 0 && os.MkdirAll(folder, 0o755) == nil {
			// Without it, Docker still works on a slower driver.
			_ = unix.MoveMount(int(tree.Fd()), "", unix.AT_FDCWD, folder, unix.MOVE_MOUNT_F_EMPTY_PATH)
		}
		tree.Close()
	}
}

// Sync writes the disk's own filesystem.
func (d *Disk) Sync() error { return unix.Syncfs(int(d.top.Fd())) }

// Grow makes the filesystem as large as its device is about to be. With a size of zero it only says whether it could.
func (d *Disk) Grow(ctx context.Context, size int64) error {
	device, err := os.Open(d.device)
	if err != nil {
		return err
	}
	defer device.Close()
	if err := checkGrowable(device); err != nil || size == 0 {
		return err
	}
	// The kernel hears of the new size from the VMM, a moment after the host has.
	for {
		now, err := device.Seek(0, io.SeekEnd)
		if err != nil {
			return err
		}
		if now >= size {
			break
		}
		if !daemon.Sleep(ctx, 10*time.Millisecond) {
			return ctx.Err()
		}
	}
	return GrowFilesystem(d.top, size)
}

// GrowFilesystem grows the ext4 filesystem that a folder is on. At its present size it does nothing.
func GrowFilesystem(dir *os.File, size int64) error {
	const (
		blockBytes = 4096
		// resizeRequest is EXT4_IOC_RESIZE_FS.
		resizeRequest = 0x40086610
	)
	blocks := uint64(size / blockBytes)
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, dir.Fd(), resizeRequest, uintptr(unsafe.Pointer(&blocks)))
	if errno != 0 {
		return errno
	}
	return unix.Syncfs(int(dir.Fd()))
}

// checkGrowable refuses the layout of the first release's disks, which Linux cannot resize.
func checkGrowable(device *os.File) error {
	const (
		featuresOffset = 1024 + 0x5c // In ext4's superblock.
		sparseSuper2   = 0x200
	)
	features := make([]byte, 4)
	if _, err := device.ReadAt(features, featuresOffset); err != nil {
		return err
	}
	if binary.LittleEndian.Uint32(features)&sparseSuper2 != 0 {
		return errors.New("an earlier release made its disk, which cannot grow; copy its files to a new sandbox")
	}
	return nil
}
