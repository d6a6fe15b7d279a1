// Package cgroup limits a VMM's CPU, memory and threads, under cgroup v1 or v2.
package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	mountPoint   = "/sys/fs/cgroup"
	periodMicros = 100_000
)

var controllers = [...]string{"memory", "cpu", "pids"}

// Version reports which cgroup version holds the controllers that we need.
func Version() (int, error) {
	if have, err := os.ReadFile(mountPoint + "/cgroup.controllers"); err == nil {
		for _, c := range controllers {
			if !slices.Contains(strings.Fields(string(have)), c) {
				return 0, fmt.Errorf("the cgroup v2 controller %q is not available", c)
			}
		}
		return 2, nil
	}
	for _, c := range controllers {
		if _, err := os.Stat(filepath.Join(mountPoint, c, "tasks")); err != nil {
			return 0, fmt.Errorf("the cgroup controller %q is not mounted under %s", c, mountPoint)
		}
	}
	return 1, nil
}

// Check reports why groups cannot be made here.
func Check() error {
	base, err := Base()
	if err != nil {
		return err
	}
	g := base.Child(fmt.Sprint("airlock-check-", os.Getpid()))
	return errors.Join(g.CreateParent(), g.Destroy())
}

// Group names a cgroup, which need not exist.
type Group struct {
	// dirs has its folder for each of the controllers. Under v2 they are the same.
	dirs [len(controllers)]string
	v2   bool
}

// Top names a group directly below the root.
func Top(name string) (Group, error) {
	v, err := Version()
	g := Group{v2: v == 2}
	for i, c := range controllers {
		g.dirs[i] = filepath.Join(g.mountOf(c), name)
	}
	return g, err
}

func (g Group) mountOf(controller string) string {
	if g.v2 {
		return mountPoint
	}
	return filepath.Join(mountPoint, controller)
}

// String gives what Parse reads.
func (g Group) String() string { return strings.Join(g.dirs[:], "\n") }

// Parse undoes String.
func Parse(text string) (Group, error) {
	dirs := strings.Split(text, "\n")
	outside := func(dir string) bool { return !strings.HasPrefix(filepath.Clean(dir), mountPoint+"/") }
	if len(dirs) != len(controllers) || slices.ContainsFunc(dirs, outside) {
		return Group{}, fmt.Errorf("%q does not name a cgroup", text)
	}
	return Group{dirs: [len(controllers)]string(dirs), v2: dirs[0] == dirs[1]}, nil
}

// Child names a group below g.
func (g Group) Child(name string) Group {
	for i := range g.dirs {
		g.dirs[i] = filepath.Join(g.dirs[i], name)
	}
	return g
}

// dir takes any controller under v2.
func (g Group) dir(controller string) string {
	return g.dirs[max(0, slices.Index(controllers[:], controller))]
}

func (g Group) write(file string, value any) error {
	controller, _, _ := strings.Cut(file, ".")
	return writeFile(filepath.Join(g.dir(controller), file), fmt.Sprint(value))
}

func writeFile(path, value string) error {
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(value)
	return errors.Join(err, f.Close())
}

func (g Group) mkdir() error {
	for _, c := range controllers {
		if err := os.Mkdir(g.dir(c), 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	return nil
}

// CreateParent makes g as a group that holds other groups.
func (g Group) CreateParent() error {
	if err := g.mkdir(); err != nil || !g.v2 {
		return err
	}
	enable := "+" + strings.Join(controllers[:], " +")
	for _, dir := range []string{filepath.Dir(g.dir("")), g.dir("")} {
		if err := writeFile(dir+"/cgroup.subtree_control", enable); err != nil {
			return fmt.Errorf("enable cgroup controllers: %w", err)
		}
	}
	return nil
}

// Limits are what a group's processes may use together.
type Limits struct {
	MilliCPUs   int
	MemoryBytes int64
	Threads     int
}

// Create makes g as a group that holds processes.
func (g Group) Create(l Limits) error {
	if err := g.mkdir(); err != nil {
		return err
	}
	memoryFile := "memory.limit_in_bytes"
	if g.v2 {
		memoryFile = "memory.max"
	}
	return errors.Join(g.write("pids.max", l.Threads), g.write(memoryFile, l.MemoryBytes), g.SetCPUs(l.MilliCPUs))
}

// SetCPUs limits the group's CPU time, in thousandths of a core.
func (g Group) SetCPUs(milliCPUs int) error {
	quota := milliCPUs * periodMicros / 1000
	if g.v2 {
		return g.write("cpu.max", fmt.Sprint(quota, periodMicros))
	}
	return g.write("cpu.cfs_quota_us", quota)
}

// SetBackground makes the group yield the CPU to its siblings, or stop doing so.
func (g Group) SetBackground(background bool) error {
	file, weight := "cpu.shares", 1024
	if g.v2 {
		file, weight = "cpu.weight", 100
	}
	if background {
		weight /= 20
	}
	return g.write(file, weight)
}

// SetHigh has the kernel take back the group's cache above a size, and slow its processes if that is not enough.
// Zero means no limit. Version 1 has no such limit, and is left as it is.
func (g Group) SetHigh(bytes int64) error {
	switch {
	case !g.v2:
		return nil
	case bytes == 0:
		return g.write("memory.high", "max")
	}
	return g.write("memory.high", bytes)
}

// Admit arranges that the next child of the calling thread is born in g, which
// spares the RCU grace period that moving a process costs. Under v1 the thread
// itself moves, so it must be locked and discarded afterwards. Call release
// once the child has started.
func (g Group) Admit(attr *syscall.SysProcAttr) (release func(), err error) {
	if g.v2 {
		fd, err := unix.Open(g.dir(""), unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		if err != nil {
			return nil, fmt.Errorf("open %s: %w", g.dir(""), err)
		}
		attr.UseCgroupFD, attr.CgroupFD = true, fd
		return func() { unix.Close(fd) }, nil
	}
	for _, c := range controllers {
		if err := writeFile(g.dir(c)+"/tasks", "0"); err != nil {
			return nil, err
		}
	}
	return func() {}, nil
}

// PIDs lists the processes in g, other than the caller.
func (g Group) PIDs() ([]int, error) {
	data, err := os.ReadFile(g.dir("pids") + "/cgroup.procs")
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var pids []int
	for field := range strings.FieldsSeq(string(data)) {
		// Under v1, Admit's thread may linger. 0 is a process in another PID namespace.
		if pid, _ := strconv.Atoi(field); pid > 0 && pid != os.Getpid() {
			pids = append(pids, pid)
		}
	}
	return pids, err
}

// OOMKilled reports whether the kernel has killed a process of g for its memory.
func (g Group) OOMKilled() bool {
	file := "/memory.oom_control"
	if g.v2 {
		file = "/memory.events"
	}
	data, _ := os.ReadFile(g.dir("memory") + file)
	_, count, found := strings.Cut(string(data), "oom_kill ")
	return found && !strings.HasPrefix(count, "0")
}

// PrivateBytes is the memory of g and the groups below it that the kernel cannot take back. A missing group has none.
func (g Group) PrivateBytes() (total int64) {
	counted := []string{"total_rss", "total_shmem"}
	if g.v2 {
		counted = []string{"anon", "shmem", "pagetables", "sec_pagetables"}
	}
	stat, _ := os.ReadFile(g.dir("memory") + "/memory.stat")
	for line := range strings.Lines(string(stat)) {
		if name, value, _ := strings.Cut(strings.TrimSpace(line), " "); slices.Contains(counted, name) {
			bytes, _ := strconv.ParseInt(value, 10, 64) // The kernel wrote it.
			total += bytes
		}
	}
	return total
}

// Children lists the names of the groups below g.
func (g Group) Children() []string {
	var names []string
	for _, c := range controllers {
		entries, _ := os.ReadDir(g.dir(c))
		for _, e := range entries {
			if e.IsDir() {
				names = append(names, e.Name())
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Destroy kills the processes in g and removes it. A missing group is no error.
func (g Group) Destroy() error {
	deadline := time.Now().Add(time.Minute)
	for _, c := range controllers {
		for {
			err := unix.Rmdir(g.dir(c))
			if err == nil || errors.Is(err, unix.ENOENT) {
				break
			}
			if !errors.Is(err, unix.EBUSY) || time.Now().After(deadline) {
				return fmt.Errorf("remove cgroup %s: %w", g.dir(c), err)
			}
			pids, _ := g.PIDs()
			for _, pid := range pids {
				_ = unix.Kill(pid, unix.SIGKILL)
			}
			time.Sleep(2 * time.Millisecond) // v1 has no event for an empty group.
		}
	}
	return nil
}
