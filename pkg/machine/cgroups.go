package machine

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/airlock/airlock/pkg/cgroup"
)

// cgroupFile says where a machine's group is, unless that is under the host's top one.
// So a process with another AIRLOCK_CGROUP never takes a running VM for one that has ended.
const cgroupFile = "cgroup"

// CgroupName is the cgroup that holds the machines of the host in dir, which
// must be an absolute path without links.
func CgroupName(dir string) string {
	return fmt.Sprintf("airlock-%x", sha256.Sum256([]byte(dir)))[:24]
}

func (h *Host) findCgroups() (err error) {
	h.top, err = cgroup.Top(CgroupName(h.dir))
	h.cgroups = h.top
	// One that only clears need not run where the machines' starter did.
	if err != nil || h.driver == nil {
		return err
	}
	base, err := cgroup.Base()
	h.cgroups = base.Child(CgroupName(h.dir))
	return err
}

func (m *Machine) makeCgroup() error {
	_ = os.Remove(m.path(cgroupFile)) // Only a machine that is adopted between two VMMs has one.
	if m.host.cgroups != m.host.top {
		if err := os.WriteFile(m.path(cgroupFile), []byte(m.spec.Cgroup.String()), 0o600); err != nil {
			return err
		}
	}
	// Page tables and the VMM's bookkeeping grow with the guest.
	memoryMiB := m.spec.MemoryMiB + m.spec.MemoryMiB/64 + m.host.driver.Info().OverheadMiB
	return m.spec.Cgroup.Create(cgroup.Limits{
		MilliCPUs:   m.milliCPUs(),
		MemoryBytes: int64(memoryMiB) << 20,
		Threads:     256 + m.spec.CPUs,
	})
}

// milliCPUs has half a core for the devices.
func (m *Machine) milliCPUs() int { return m.spec.CPUs*1000 + 500 }

// cgroupOf finds a machine's group, whichever process has started it.
func (h *Host) cgroupOf(name string) cgroup.Group {
	noted, _ := os.ReadFile(filepath.Join(h.dir, name, cgroupFile)) // Only a crash of the host tears it.
	if g, err := cgroup.Parse(string(noted)); err == nil {
		return g
	}
	if h.cgroups != h.top && slices.Contains(h.cgroups.Children(), name) {
		return h.cgroups.Child(name)
	}
	return h.top.Child(name)
}

// PrivateBytes is the memory that the host's VMs hold and share with no one, their VMMs' own included.
func (h *Host) PrivateBytes() int64 {
	if h.cgroups == h.top {
		return h.top.PrivateBytes()
	}
	return h.cgroups.PrivateBytes() + h.top.PrivateBytes()
}

// SlowAbove has the kernel slow the host's VMs, where it can, once they hold so much. Zero lifts that.
// Unlike GuardMemory, it holds while no worker runs.
func (h *Host) SlowAbove(bytes int64) error { return h.cgroups.SetHigh(bytes) }
