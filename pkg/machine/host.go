// Package machine puts together all that one VM needs on a host (a user, a
// folder, a cgroup, a network, a console and a line to its agent) and takes it
// apart again. It works alike on every driver.
package machine

import (
	"context"
	"crypto/rand"
	"errors"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/airlock/airlock/pkg/atomicfile"
	"github.com/airlock/airlock/pkg/cgroup"
	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/view"
	"github.com/airlock/airlock/pkg/vmm"
)

// reservedUsers are left, at the start of a block, to the other services.
const reservedUsers = 16

// Host runs the machines whose state is in one folder.
type Host struct {
	// DiskRate applies to the machines that are started from then on.
	DiskRate vmm.Rate
	// FillLimit is how many bytes of chunks its machines may hold before no more are fetched unasked.
	FillLimit int64
	// StallLimit is how long a read may wait for the object store before its machine fails.
	StallLimit time.Duration
	// HardwareOf gives the read-only disks and the driver of the machine in a folder. PageOut needs it.
	HardwareOf func(dir string) (Hardware, error)

	driver vmm.Driver
	dir    string
	lock   *os.File
	// cgroups holds new machines. top is the same, unless a group has been delegated to us.
	cgroups, top cgroup.Group

	layers       *layer.Store
	views        *view.Pool
	stopSweeping func()
	held         atomic.Int64
	// throttledSince is nil unless the guard lets no guest run.
	throttledSince atomic.Pointer[time.Time]
	// filling has a place for each machine that may fetch in the background at once.
	filling chan struct{}

	mu       sync.Mutex
	machines map[string]*Machine
	disks    map[string]*Disk
	users    map[int]bool
	lastUID  int
}

// OpenHost takes dir for this process. Call Recover or Clear next, to deal with
// what an earlier one left. A nil driver serves for clearing alone.
func OpenHost(ctx context.Context, dir string, driver vmm.Driver) (*Host, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	dir, err := filepath.Abs(dir)
	if err == nil {
		dir, err = filepath.EvalSymlinks(dir)
	}
	if err != nil {
		return nil, err
	}
	h := &Host{
		FillLimit: math.MaxInt64, StallLimit: DefaultStallLimit, driver: driver, dir: dir,
		filling: make(chan struct{}, max(1, runtime.NumCPU()/4)), machines: map[string]*Machine{}, users: map[int]bool{},
		disks: map[string]*Disk{},
	}
	if err := h.findCgroups(); err != nil {
		return nil, err
	}
	// A predecessor that was killed may take a moment to let go.
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	if h.lock, err = atomicfile.Lock(ctx, filepath.Join(dir, "lock"), func() {}); err != nil {
		return nil, err
	}
	if err := h.cgroups.CreateParent(); err != nil {
		h.lock.Close()
		return nil, err
	}
	if err := h.openStorage(); err != nil {
		h.lock.Close()
		return nil, err
	}
	return h, nil
}

// Driver is the VMM that the host's machines run on.
func (h *Host) Driver() vmm.Driver { return h.driver }

// Close gives up the folder, and leaves the machines running.
func (h *Host) Close() error {
	h.stopSweeping()
	h.views.Close()
	return h.lock.Close()
}

// Clear destroys every machine, including those of earlier processes, and
// closes the host.
func (h *Host) Clear() error {
	var err error
	for _, name := range h.names() {
		err = errors.Join(err, h.remove(name))
	}
	return errors.Join(err, h.shutDown())
}

// shutDown is Close for a host that has no VM.
func (h *Host) shutDown() error {
	h.layers.Sweep()
	return errors.Join(h.views.Clear(), h.cgroups.Destroy(), h.top.Destroy(), h.Close())
}

// ClearUnkept destroys all machines that were never kept, and counts the kept ones that are alive.
func (h *Host) ClearUnkept() (alive int, err error) {
	for _, name := range h.names() {
		if _, missing := os.Stat(filepath.Join(h.dir, name, recordFile)); missing != nil {
			err = errors.Join(err, h.remove(name))
		} else if pids, unknown := h.cgroupOf(name).PIDs(); len(pids) > 0 || unknown != nil || h.isPaged(name) {
			alive++
		}
	}
	return alive, err
}

// RetireAll ends every VM, leaves the disks for a later process to recover, and closes the host.
func (h *Host) RetireAll() error {
	var err error
	for _, name := range h.names() {
		_, failed := h.retire(name)
		err = errors.Join(err, failed)
	}
	return errors.Join(err, h.shutDown())
}

// names lists the machines that have left any trace.
func (h *Host) names() []string {
	names := append(h.cgroups.Children(), h.top.Children()...)
	entries, _ := os.ReadDir(h.dir)
	for _, e := range entries {
		if e.IsDir() {
			names = append(names, e.Name())
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// endProcesses ends a machine's, and with them its namespaces and mounts.
func (h *Host) endProcesses(name string) error {
	if err := h.detach(name); err != nil {
		return err
	}
	return h.cgroupOf(name).Destroy()
}

func (h *Host) remove(name string) error {
	if err := h.endProcesses(name); err != nil {
		return err
	}
	h.mu.Lock()
	delete(h.disks, name)
	h.mu.Unlock()
	// The record goes first, so that no part of a disk is ever taken for the whole.
	_ = os.Remove(filepath.Join(h.dir, name, recordFile))
	return os.RemoveAll(filepath.Join(h.dir, name))
}

// takeUser picks the user after the last one picked, so that none is reused soon.
func (h *Host) takeUser() (int, error) {
	const count = confine.UsersPerBlock - reservedUsers
	first := confine.UserBlock(h.dir) + reservedUsers
	h.mu.Lock()
	defer h.mu.Unlock()
	for range count {
		h.lastUID = (h.lastUID + 1) % count
		if uid := first + h.lastUID; !h.users[uid] {
			h.users[uid] = true
			return uid, nil
		}
	}
	return 0, errors.New("no user id is free for another VM")
}

func (h *Host) setUserTaken(uid int, taken bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if taken {
		h.users[uid] = true
	} else {
		delete(h.users, uid)
	}
}

func newName() string { return strings.ToLower(rand.Text()[:12]) }
