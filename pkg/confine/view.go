package confine

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// View is a private arrangement of mounts: a small empty tmpfs, with chosen
// files and folders of the host bound into it. The process needs no access to
// the folders above them.
type View struct {
	// At is the existing folder that the tmpfs covers.
	At    string
	Binds []Bind
	// Devices are made anew inside, open to the process whatever the host's
	// modes and groups say.
	Devices []string
	// Cover hides files of the host's, the keys, behind other files.
	Cover map[string]string
	// Jail makes the tmpfs the process's read-only root, with a /proc that
	// shows only its own user's processes.
	Jail bool
}

// Bind shows Source, a host path, at Target, a path relative to View.At.
type Bind struct {
	Source, Target string
	Writable       bool
}

func (v *View) enter() error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("make a mount namespace: %w", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("detach from the host's mounts: %w", err)
	}
	// The thread's umask is its own now, so the host's cannot hide mount points.
	unix.Umask(0o022)

	for target, source := range v.Cover {
		if err := unix.Mount(source, target, "", unix.MS_BIND, ""); err != nil {
			return fmt.Errorf("cover %s: %w", target, err)
		}
	}
	// Sources are opened first, since the tmpfs may cover them.
	sources := make([]*os.File, len(v.Binds))
	for i, b := range v.Binds {
		f, err := os.OpenFile(b.Source, unix.O_PATH, 0)
		if err != nil {
			return err
		}
		defer f.Close()
		sources[i] = f
	}
	if err := unix.Mount("tmpfs", v.At, "tmpfs", unix.MS_NOSUID, "size=64m,mode=1777"); err != nil {
		return fmt.Errorf("mount a tmpfs on %s: %w", v.At, err)
	}
	for i, b := range v.Binds {
		if err := bind(sources[i], filepath.Join(v.At, b.Target), b.Writable); err != nil {
			return fmt.Errorf("bind %s: %w", b.Source, err)
		}
	}
	for _, path := range v.Devices {
		if err := copyDevice(path, filepath.Join(v.At, path)); err != nil {
			return fmt.Errorf("provide %s: %w", path, err)
		}
	}
	if v.Jail {
		return pivot(v.At)
	}
	return nil
}

func bind(source *os.File, target string, writable bool) error {
	info, err := source.Stat()
	if err != nil {
		return err
	}
	if info.IsDir() {
		err = os.MkdirAll(target, 0o755)
	} else if err = os.MkdirAll(filepath.Dir(target), 0o755); err == nil {
		err = unix.Mknod(target, unix.S_IFREG, 0)
	}
	if err != nil {
		return err
	}
	if err := unix.Mount(fmt.Sprint("/proc/thread-self/fd/", source.Fd()), target, "", unix.MS_BIND, ""); err != nil {
		return err
	}
	flags := uintptr(unix.MS_BIND | unix.MS_REMOUNT | unix.MS_NOSUID)
	if !writable {
		flags |= unix.MS_RDONLY
	}
	return unix.Mount("", target, "", flags, "")
}

func copyDevice(source, target string) error {
	var st unix.Stat_t
	if err := errors.Join(unix.Stat(source, &st), os.MkdirAll(filepath.Dir(target), 0o755)); err != nil {
		return err
	}
	return errors.Join(unix.Mknod(target, st.Mode, int(st.Rdev)), unix.Chmod(target, 0o666))
}

func pivot(root string) error {
	if err := errors.Join(unix.Chdir(root), unix.Mkdir("proc", 0o555)); err != nil {
		return err
	}
	if err := unix.Mount("proc", "proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC|unix.MS_RDONLY, "hidepid=2,subset=pid"); err != nil {
		return fmt.Errorf("mount /proc: %w", err)
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return fmt.Errorf("change the root: %w", err)
	}
	if err := unix.Unmount(".", unix.MNT_DETACH); err != nil {
		return fmt.Errorf("drop the host's root: %w", err)
	}
	return unix.Mount("", "/", "", unix.MS_REMOUNT|unix.MS_RDONLY|unix.MS_NOSUID, "")
}
