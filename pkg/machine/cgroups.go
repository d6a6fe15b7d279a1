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

func (m *Machine) noteCgroup() error {
	if m.host.cgroups == m.host.top {
		return nil
	}
	return os.WriteFile(m.path(cgroupFile), []byte(m.spec.Cgroup.String()), 0o600)
}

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
