package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const (
	setting = "AIRLOCK_CGROUP"
	// leaf takes the processes of a delegated group, since under v2 a group cannot have both those and children.
	leaf = "airlock-services"
)

// Base is the group that ours are made in: what AIRLOCK_CGROUP says has been delegated to us, or else the root.
func Base() (Group, error) {
	value := strings.TrimSpace(os.Getenv(setting))
	if value == "" {
		return Top("")
	}
	g, err := named(value)
	if err == nil {
		err = g.takeOver()
	}
	if err != nil {
		return g, fmt.Errorf("%s=%s: %w", setting, value, err)
	}
	return g, nil
}

func named(value string) (Group, error) {
	switch {
	case strings.EqualFold(value, "self"):
		return own()
	case filepath.IsAbs(value):
		return Top(filepath.Clean(value))
	}
	return Group{}, errors.New("want self, or a cgroup's path such as /system.slice/airlock-vms.service")
}

// own is the group that this process was started in.
func own() (Group, error) {
	g, err1 := Top("")
	self, err2 := procfs.Self()
	if err := errors.Join(err1, err2); err != nil {
		return g, err
	}
	memberships, err1 := self.Cgroups()
	mounts, err2 := self.MountInfo()
	if err := errors.Join(err1, err2); err != nil {
		return g, err
	}
	for i, c := range controllers {
		at := slices.IndexFunc(memberships, func(m procfs.Cgroup) bool {
			return g.v2 && m.HierarchyID == 0 || slices.Contains(m.Controllers, c)
		})
		mount, err := filepath.EvalSymlinks(g.mountOf(c))
		if at < 0 || err != nil {
			return g, errors.Join(fmt.Errorf("this process has no %s cgroup", c), err)
		}
		if g.dirs[i], err = locate(strings.TrimSuffix(memberships[at].Path, "/"+leaf), mount, mounts); err != nil {
			return g, err
		}
	}
	return g, nil
}

// locate allows for a container, in which only a part of the hierarchy is mounted.
func locate(path, mountPoint string, mounts []*procfs.MountInfo) (string, error) {
	for _, m := range slices.Backward(mounts) {
		if m.MountPoint != mountPoint {
			continue
		}
		if below, err := filepath.Rel(m.Root, "/"+path); err == nil && filepath.IsLocal(below) {
			return filepath.Join(mountPoint, below), nil
		}
		break
	}
	return "", fmt.Errorf("the cgroup %s is not mounted under %s", path, mountPoint)
}

// takeOver readies a delegated group for having children.
func (g Group) takeOver() error {
	for _, dir := range g.dirs {
		if _, err := os.Stat(dir); err != nil {
			return fmt.Errorf("%w; under systemd, start airlock-vms.service", err)
		}
	}
	// The root of all lacks this file, and may have both.
	if _, err := os.Stat(g.dir("") + "/cgroup.type"); !g.v2 || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	to := g.Child(leaf)
	if err := to.mkdir(); err != nil {
		return err
	}
	// Those that are there may start others meanwhile.
	const rounds = 100
	for range rounds {
		listed, err := os.ReadFile(g.dir("") + "/cgroup.procs")
		if err != nil || len(listed) == 0 {
			return err
		}
		for pid := range strings.FieldsSeq(string(listed)) {
			if err := to.write("cgroup.procs", pid); err != nil && !errors.Is(err, unix.ESRCH) {
				return err
			}
		}
	}
	return errors.New("it has processes that cannot be moved")
}
