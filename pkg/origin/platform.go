package origin

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/vmm"
)

// Platform is what the memory of this host's new VMs is bound to.
func (s *Store) Platform() *snapshotv1.Platform {
	info := s.host.Driver().Info()
	var features []string
	if !info.Emulated {
		features = slices.DeleteFunc(strings.Fields(cpuField("flags")), func(flag string) bool { return !instructionSet.MatchString(flag) })
	}
	return &snapshotv1.Platform{
		CpuFeatures: features, ManifestFormat: snapshot.ManifestFormat,
		Vmm: info.Name, VmmVersion: info.Version, Emulated: info.Emulated, HostKernel: hostKernel(), AgentProtocol: guest.Protocol,
		Cpu: cpuField("vendor_id") + " family " + cpuField("cpu family") + " model " + cpuField("model"),
	}
}

// OtherVersions lists those of its VMM that this host has only for restoring what they saved.
func (s *Store) OtherVersions() (versions []string) {
	for _, d := range s.kit.Others {
		versions = append(versions, d.Info().Version)
	}
	return versions
}

// DriverFor picks the VMM that can restore memory which was saved on a platform.
func (s *Store) DriverFor(saved *snapshotv1.Platform) (vmm.Driver, error) {
	if err := snapshot.CheckPlatform(saved, s.Platform(), s.OtherVersions()...); err != nil {
		return nil, err
	}
	for _, d := range s.kit.Others {
		if snapshot.Series(d.Info().Version) == snapshot.Series(saved.GetVmmVersion()) {
			return d, nil
		}
	}
	return s.host.Driver(), nil
}

// HardwareOf is for machine.Host: it reads what a machine needs from the origin in its folder.
func (s *Store) HardwareOf(machineDir string) (machine.Hardware, error) {
	own := In(machineDir)
	manifest, err := own.Manifest()
	if err != nil {
		return machine.Hardware{}, err
	}
	hw := own.Hardware(shape.Shape{}, nil)
	hw.Driver, err = s.DriverFor(manifest.Platform)
	return hw, err
}

// instructionSet leaves out the flags that come and go with the host's kernel.
var instructionSet = regexp.MustCompile(`^(sse|ssse|avx|amx|bmi|fma|f16c|aes|vaes|sha|gfni|v?pclmul|adx|movbe|movdir|popcnt|rdrand|rdseed|rdpid|rtm|hle|xsave|pku|fsgsbase|cl(flushopt|wb))`)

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
