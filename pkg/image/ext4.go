package image

import (
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"

	"github.com/airlock/airlock/pkg/sparse"
)

// MakeDisk makes an empty writable filesystem that is nearly all holes, and so
// quick to copy. Its inode tables and journal are left unwritten, which is safe
// because holes read as zeros.
func MakeDisk(ctx context.Context, path, label string, sizeMiB int) error {
	return mkfs(ctx, path, int64(sizeMiB)<<20, "-L", label, "-i", "8192",
		// With meta_bg it can grow while mounted, and keeps no room aside for that.
		"-O", "^resize_inode,meta_bg",
		"-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard")
}

// MakeVolume is MakeDisk for a filesystem that users see the top of. That is empty, and any user may write there.
func MakeVolume(ctx context.Context, path string, sizeMiB int) error {
	if err := MakeDisk(ctx, path, "", sizeMiB); err != nil {
		return err
	}
	if err := run(ctx, "debugfs", "-w", "-R", "rmdir lost+found", path); err != nil {
		return err
	}
	return run(ctx, "debugfs", "-w", "-R", "set_inode_field / mode 040777", path)
}

// PackTree makes a filesystem with the files under dir, to be mounted read-only.
func PackTree(ctx context.Context, path, label, dir string) error {
	var size, inodes int64
	err := filepath.WalkDir(dir, func(_ string, d fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := d.Info()
		if err != nil {
			return err
		}
		size += info.Size() + sparse.PageSize
		inodes++
		return nil
	})
	if err != nil {
		return err
	}
	return mkfs(ctx, path, size+size/20+16<<20, "-L", label, "-d", dir, "-N", fmt.Sprint(inodes+64),
		"-O", "^has_journal,^resize_inode,^metadata_csum", "-E", "nodiscard")
}

func mkfs(ctx context.Context, path string, size int64, args ...string) error {
	f, err := sparse.Create(path, size)
	if err != nil {
		return err
	}
	f.Close()
	return run(ctx, "mkfs.ext4", append(args, "-q", "-F", "-b", "4096", "-I", "256", "-m", "0", path)...)
}

// FindProgram looks on the PATH and in the sbin folders, which a user's lacks.
func FindProgram(name string) (string, error) {
	for _, candidate := range []string{name, "/usr/sbin/" + name, "/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("the program %s is missing; `airlock doctor` says what to install", name)
}

func run(ctx context.Context, program string, args ...string) error {
	path, err := FindProgram(program)
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	runtime.LockOSThread() // That signal comes when the forking thread ends.
	defer runtime.UnlockOSThread()
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", program, err, bytes.TrimSpace(out))
	}
	return nil
}
