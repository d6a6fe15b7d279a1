package stack

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/airlock/airlock/pkg/atomicfile"
	"github.com/airlock/airlock/pkg/home"
)

// layoutFormat versions the arrangement of a home.
const layoutFormat = 1

// claimHome makes dir a home. It refuses one in which files of someone else's
// have the names that we would overwrite or remove.
func claimHome(dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return fmt.Errorf("AIRLOCK_HOME: %w", err)
	}
	marker := filepath.Join(dir, "airlock-home.json")
	if err := atomicfile.ReadJSON(marker, layoutFormat, new(struct{})); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, name := range []string{"run", "logs", "worker", "postgres", "broker", "objects", "audit-journal",
		otherWorkers, downloadsDir, filepath.Base(settingsFile(dir)), filepath.Base(home.AccessFile(dir))} {
		if _, err := os.Lstat(filepath.Join(dir, name)); err == nil {
			return fmt.Errorf("AIRLOCK_HOME: %s already holds a %q that is not Airlock's; choose an empty folder", dir, name)
		}
	}
	return atomicfile.WriteJSON(marker, map[string]int{"format": layoutFormat}, 0o644)
}

// lockHome is held by the supervisor for as long as it lives.
func lockHome(dir string) (*os.File, error) {
	lock, err := atomicfile.TryLock(filepath.Join(dir, "supervisor.lock"))
	if errors.Is(err, atomicfile.ErrLocked) {
		err = fmt.Errorf("a stack is already running in %s", dir)
	}
	return lock, err
}

// publishAccess tells clients where the stack is. The key is made the first
// time, and kept.
func publishAccess(dir, url string) (home.Access, error) {
	access, err := home.ReadAccess(dir)
	if errors.Is(err, fs.ErrNotExist) {
		access.APIKey = home.NewKey()
	} else if err != nil {
		return access, err
	}
	access.URL = url
	if err := home.WriteAccess(dir, access); err != nil {
		return access, err
	}
	return access, giveToInvoker(home.AccessFile(dir))
}

func ownerOf(info fs.FileInfo) int { return int(info.Sys().(*syscall.Stat_t).Uid) }

// privateDir makes a folder that only uid can enter.
func privateDir(path string, uid int) error {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return err
	}
	info, err := os.Stat(path)
	if err != nil || ownerOf(info) == uid {
		return err
	}
	// A home that has moved gets other users. The top goes last, as the sign
	// that all is done.
	err = filepath.WalkDir(path, func(name string, _ fs.DirEntry, err error) error {
		if err != nil || name == path {
			return err
		}
		return os.Lchown(name, uid, uid)
	})
	return errors.Join(err, os.Chown(path, uid, uid))
}
