package machine

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/atomicfile"
	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/vmm"
	"github.com/airlock/airlock/pkg/vmm/firecracker"
	"github.com/airlock/airlock/pkg/vmm/qemu"
	"github.com/airlock/airlock/pkg/vmnet"
)

const (
	recordFile   = "machine.json"
	recordFormat = 1
	// firstRecordFile is the first record of a machine. The host has written it out even if it goes down during a later one.
	firstRecordFile = "machine.first.json"
)

type record struct {
	Format     int             `json:"format"`
	VMM        string          `json:"vmm"`
	UID        int             `json:"uid"`
	CPUs       int             `json:"cpus"`
	MemoryMiB  int             `json:"memory_mib"`
	BaseMemory string          `json:"base_memory"`
	Owner      json.RawMessage `json:"owner"`
}

// Keep marks the machine as worth recovering, and says whose it is. The record
// is not synced, since the disk is not either.
func (m *Machine) Keep(owner any) error {
	raw, err := json.Marshal(owner)
	if err != nil {
		return err
	}
	data, err := json.Marshal(record{
		Format: recordFormat, VMM: m.host.driver.Info().Name, UID: m.spec.UID,
		CPUs: m.spec.CPUs, MemoryMiB: m.spec.MemoryMiB, BaseMemory: m.baseMemory, Owner: raw,
	})
	if err != nil {
		return err
	}
	m.kept.Store(true)
	path := filepath.Join(m.spec.Dir, recordFile)
	if err := os.WriteFile(path+".new", data, 0o600); err != nil {
		return err
	}
	// Renaming over a file would make ext4 write it out, which a pause would wait for.
	if unix.Renameat2(unix.AT_FDCWD, path+".new", unix.AT_FDCWD, path, unix.RENAME_EXCHANGE) == nil {
		return os.Remove(path + ".new")
	}
	if err := os.Rename(path+".new", path); err != nil {
		return err
	}
	if err := os.Link(path, m.path(firstRecordFile)); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// Recovered is a machine that an earlier process kept.
type Recovered struct {
	// Owner is what was passed to Keep.
	Owner json.RawMessage
	// Machine is nil if the VM has ended meanwhile. Disk is then set.
	Machine *Machine
	Disk    *Disk
	// NewNetwork is set if the machine's network namespace has been made anew, and its connections are gone.
	NewNetwork bool
}

// Recover adopts the machines that were kept, or their disks, and destroys all others. It fails
// rather than destroy a kept VM that is still alive.
func (h *Host) Recover() ([]Recovered, error) {
	var found []Recovered
	for _, name := range h.names() {
		var r record
		unreadable := atomicfile.ReadJSON(filepath.Join(h.dir, name, recordFile), recordFormat, &r)
		pids, err := h.cgroupOf(name).PIDs()
		if err != nil {
			return nil, err
		}
		if unreadable != nil && len(pids) == 0 {
			unreadable = atomicfile.ReadJSON(filepath.Join(h.dir, name, firstRecordFile), recordFormat, &r)
		}
		// Without a record it was never handed to anyone.
		if unreadable != nil && len(pids) > 0 && !errors.Is(unreadable, fs.ErrNotExist) {
			return nil, unreadable
		}
		if unreadable != nil {
			if err := h.remove(name); err != nil {
				return nil, err
			}
			continue
		}
		one := Recovered{Owner: r.Owner}
		if h.isPaged(name) {
			one.Machine, one.NewNetwork, err = h.adoptPaged(name, r, pids)
		} else {
			one.Machine, err = h.adopt(name, r, pids)
		}
		if err != nil {
			return nil, fmt.Errorf("adopt the VM in %s: %w", filepath.Join(h.dir, name), err)
		}
		if one.Machine == nil {
			if one.Disk, err = h.retire(name); err != nil {
				return nil, err
			}
		}
		found = append(found, one)
	}
	return found, nil
}

// adopt returns no machine and no error for a VM that has ended.
func (h *Host) adopt(name string, r record, pids []int) (*Machine, error) {
	process := findVMM(pids, r.UID)
	if process == nil {
		return nil, nil
	}
	// It need not be the VMM that new machines get.
	driver, known := map[string]vmm.Driver{"qemu": new(qemu.Driver), "firecracker": new(firecracker.Driver)}[r.VMM]
	if !known {
		return nil, fmt.Errorf("it runs on %q, which this release does not know", r.VMM)
	}
	m := h.keptMachine(name, r)
	err := m.reconnect(driver, process)
	if err == nil {
		_ = m.spec.Cgroup.SetCPUs(m.milliCPUs()) // An earlier guard may have left it squeezed.
		h.setUserTaken(r.UID, true)
		go m.fill()
		return m, nil
	}
	m.Release()
	select {
	case <-process.Done():
		return nil, nil
	case <-time.After(time.Second):
		return nil, err
	}
}

func (h *Host) keptMachine(name string, r record) *Machine {
	m := h.newMachine(name, r.UID)
	m.spec.Cgroup = h.cgroupOf(name)
	m.spec.CPUs, m.spec.MemoryMiB, m.baseMemory = r.CPUs, r.MemoryMiB, r.BaseMemory
	m.kept.Store(true)
	return m
}

// adoptPaged takes over a machine that was left between two VMMs. Either may be there, in any state, and is ended.
func (h *Host) adoptPaged(name string, r record, pids []int) (_ *Machine, newNetwork bool, err error) {
	m := h.keptMachine(name, r)
	if process := findVMM(pids, r.UID); process != nil {
		m.spec.Net, _ = vmnet.Of(process.PID()) // It may be on its way out.
	}
	newNetwork = m.spec.Net == nil
	if err := m.furnishAgain(); err != nil {
		m.Release()
		return nil, false, err
	}
	h.setUserTaken(r.UID, true)
	// Only a VMM keeps its network through the next restart. If this fails, Resume tries again.
	m.turn <- struct{}{}
	go func() {
		ctx, cancel := context.WithTimeout(m.killed, pageOutDeadline)
		defer cancel()
		_ = m.ensureVMM(ctx)
		m.endTurn()
		m.fill()
	}()
	return m, newNetwork, nil
}

func (m *Machine) furnishAgain() (err error) {
	if err := m.host.endProcesses(m.name); err != nil {
		return err
	}
	m.spec.Cgroup = m.host.cgroups.Child(m.name)
	if err := m.makeCgroup(); err != nil {
		return err
	}
	if m.spec.Net == nil {
		if m.spec.Net, err = vmnet.New(m.spec.UID); err != nil {
			return err
		}
	}
	if err := m.joinServer(); err != nil {
		return err
	}
	if err := m.holdConsole(); err != nil {
		return err
	}
	if m.console, err = openConsole(m.spec.Dir); err != nil {
		return err
	}
	m.pagedOut.Store(true)
	return m.attach(nil)
}

// findVMM passes over the kernel threads that KVM puts in a VM's cgroup.
func findVMM(pids []int, uid int) *confine.Process {
	for _, pid := range pids {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		if bytes.Contains(status, fmt.Appendf(nil, "\nUid:\t%d\t", uid)) {
			process, _ := confine.Find(pid)
			return process
		}
	}
	return nil
}

func (m *Machine) reconnect(driver vmm.Driver, process *confine.Process) (err error) {
	if server, err := os.ReadFile(m.path(serverFile)); err == nil {
		m.replace(&vmmRun{server: m.host.views.Find(string(server))})
		if m.server() == nil {
			m.Fail(errServerEnded)
		}
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if m.spec.Net, err = vmnet.Of(process.PID()); err != nil {
		return err
	}
	if m.console, err = openConsole(m.spec.Dir); err != nil {
		return err
	}
	return m.attach(driver.Adopt(m.spec, process))
}
