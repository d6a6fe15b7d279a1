// Package boot turns a bare kernel into an ordinary Linux machine.
package boot

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/guest"
)

type mount struct {
	source, target, kind string
	flags                uintptr
	options              string
}

func mountAll(mounts ...mount) error {
	for _, m := range mounts {
		if err := os.MkdirAll(m.target, 0o755); err != nil {
			return err
		}
		if err := unix.Mount(m.source, m.target, m.kind, m.flags, m.options); err != nil {
			return fmt.Errorf("mount %s on %s: %w", m.source, m.target, err)
		}
	}
	return nil
}

// Filesystems leaves the initramfs for the template's image, under an overlay
// that keeps its writes on the sandbox's own disk.
func Filesystems() (*Disk, error) {
	if err := mountAll(mount{"devtmpfs", "/dev", "devtmpfs", unix.MS_NOSUID, "mode=755"}); err != nil {
		return nil, err
	}
	if err := loadBootModules(); err != nil {
		return nil, err
	}
	disks, err := FindDisks()
	if err != nil {
		return nil, err
	}
	if err := mountAll(
		mount{disks[""], "/image", "ext4", unix.MS_RDONLY, ""},
		// The inode tables are holes. Zeroing them would fill the host's disk.
		mount{disks[guest.DiskLabel], "/disk", "ext4", unix.MS_NOATIME, "noinit_itable,no_prefetch_block_bitmaps"},
	); err != nil {
		return nil, err
	}
	releaseReserve()
	if err := errors.Join(os.MkdirAll("/disk/upper", 0o755), os.MkdirAll("/disk/work", 0o755)); err != nil {
		return nil, err
	}
	// As on any Linux, a boot finds no pid file or socket of the last. One that cannot be removed is no reason to fail.
	_ = os.RemoveAll("/disk/upper/run")
	lower := "/image"
	if layer := disks[guest.LayerLabel]; layer != "" {
		lower = "/layer:/image"
		if err := mountAll(mount{layer, "/layer", "ext4", unix.MS_RDONLY, ""}); err != nil {
			return nil, err
		}
	}
	if err := mountAll(
		// redirect_dir lets the image's folders be renamed.
		mount{"overlay", "/new", "overlay", unix.MS_NOATIME, "lowerdir=" + lower + ",upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on"},
		mount{"/dev", "/new/dev", "", unix.MS_MOVE, ""},
	); err != nil {
		return nil, err
	}
	holdReserve()
	disk, err := openDisk(disks[guest.DiskLabel], lower)
	if err != nil {
		return nil, err
	}
	if err := showAgent(); err != nil {
		return nil, err
	}
	if err := errors.Join(unix.Chdir("/new"), unix.Mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot("."), unix.Chdir("/")); err != nil {
		return nil, fmt.Errorf("switch root: %w", err)
	}
	disk.mountContainerFolders()
	return disk, furnish(disks[guest.ModulesLabel])
}

// showAgent keeps our own program in reach, once the initramfs is not.
func showAgent() error {
	const at = "/new" + guest.AgentProgram
	if err := os.WriteFile(at, nil, 0o755); err != nil {
		return err
	}
	return unix.Mount("/init", at, "", unix.MS_BIND, "")
}

func loadBootModules() error {
	dir := "/" + guest.BootModulesDir
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, e := range entries {
		module, err := os.ReadFile(filepath.Join(dir, e.Name()))
		if err != nil {
			return err
		}
		if err := unix.InitModule(module, ""); err != nil {
			return fmt.Errorf("load %s: %w", e.Name(), err)
		}
	}
	return os.RemoveAll(dir)
}
