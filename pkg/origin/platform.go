package origin

import (
	"os"
	"strings"
	"sync"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/guest"
)

// Platform is what the memory of this host's new VMs is bound to.
func (s *Store) Platform() *snapshotv1.Platform {
	info := s.host.Driver().Info()
	return &snapshotv1.Platform{
		Vmm: info.Name, VmmVersion: info.Version, Emulated: info.Emulated, HostKernel: hostKernel(), AgentProtocol: guest.Protocol,
		Cpu: cpuField("vendor_id") + " family " + cpuField("cpu family") + " model " + cpuField("model"),
	}
}

var hostKernel = sync.OnceValue(func() string {
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	return strings.TrimSpace(string(release))
})

var cpuInfo = sync.OnceValue(func() string {
	text, _ := os.ReadFile("/proc/cpuinfo")
	first, _, _ := strings.Cut(string(text), "\n\n")
	return first
})

func cpuField(name string) string {
	for line := range strings.Lines(cpuInfo()) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == name {
			return strings.TrimSpace(value)
		}
	}
	return ""
}
