// Package guestkit gathers what this host needs to boot guests: a kernel, the
// agent, the base template and a VMM that works here.
package guestkit

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/airlock/airlock/pkg/atomicfile"
	"github.com/airlock/airlock/pkg/image"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/settings"
	"github.com/airlock/airlock/pkg/vmm"
)

// Config says where the parts come from.
type Config struct {
	Cache image.Cache
	// Agent is the path of airlock-agent.
	Agent      string
	Kernel     image.KernelSource
	KernelArgs string
	// VMM is "auto", "firecracker" or "qemu".
	VMM string
	// FirecrackerDir holds firecracker and jailer. Empty means to look for them.
	FirecrackerDir string
	// MayDownload lets Firecracker be fetched if there is none.
	MayDownload bool
	// Reconsider probes again if an old answer was not Firecracker.
	Reconsider bool
}

// FromEnv reads the settings. The agent is expected beside this program.
func FromEnv(progress io.Writer) (Config, error) {
	cache, err := settings.Cache()
	if err != nil {
		return Config{}, err
	}
	self, err := os.Executable()
	if err != nil {
		return Config{}, err
	}
	c := Config{
		Cache:          image.Cache{Dir: cache, Mirror: os.Getenv("AIRLOCK_DEBIAN_MIRROR"), Progress: progress},
		Agent:          filepath.Join(filepath.Dir(self), "airlock-agent"),
		Kernel:         image.KernelSource{Path: os.Getenv("AIRLOCK_KERNEL"), Modules: os.Getenv("AIRLOCK_KERNEL_MODULES")},
		KernelArgs:     os.Getenv("AIRLOCK_KERNEL_ARGS"),
		VMM:            cmp.Or(os.Getenv("AIRLOCK_VMM"), "auto"),
		FirecrackerDir: os.Getenv("AIRLOCK_FIRECRACKER_DIR"),
	}
	if c.VMM != "auto" && c.VMM != "firecracker" && c.VMM != "qemu" {
		return c, fmt.Errorf("AIRLOCK_VMM=%s: want auto, firecracker or qemu", c.VMM)
	}
	c.MayDownload, err = settings.Flag("AIRLOCK_FIRECRACKER_DOWNLOAD", true)
	return c, err
}

// Kit is all that booting a guest takes.
type Kit struct {
	Driver vmm.Driver
	// Others are other versions of it, which only restore what they have saved. See HoldVersions.
	Others []vmm.Driver
	// Why says in a sentence which VMM was chosen and why.
	Why    string
	Kernel image.Kernel
	Base   image.Root
	// BootDigest covers the kernel, its arguments and the agent.
	BootDigest string

	config Config
}

// Prepare builds what the cache lacks, and chooses a VMM.
func Prepare(ctx context.Context, c Config) (*Kit, error) {
	k := &Kit{config: c}
	var err error
	if k.Kernel, err = c.Cache.Kernel(ctx, c.Kernel); err != nil {
		return nil, err
	}
	initramfs, err := k.Kernel.Initramfs(c.Agent)
	if err != nil {
		return nil, err
	}
	k.BootDigest = fmt.Sprintf("sha256:%x", sha256.Sum256(fmt.Appendf(initramfs, "%s %s", k.Kernel.Digest, c.KernelArgs)))
	if k.Base, err = c.Cache.Root(ctx, image.Base); err != nil {
		return nil, err
	}
	return k, k.chooseVMM(ctx)
}

// Boot writes the initramfs into dir, and returns what a driver boots.
func (k *Kit) Boot(dir string) (vmm.Kernel, error) {
	initramfs, err := k.Kernel.Initramfs(k.config.Agent)
	if err != nil {
		return vmm.Kernel{}, err
	}
	kernel := vmm.Kernel{Path: k.Kernel.Path, Initrd: filepath.Join(dir, "initramfs"), Args: k.config.KernelArgs}
	return kernel, atomicfile.Write(kernel.Initrd, initramfs, 0o444)
}

// Hardware is a machine of the given size on the base template.
func (k *Kit) Hardware(cpus, memoryMiB, diskMiB int) machine.Hardware {
	return machine.Hardware{CPUs: cpus, MemoryMiB: memoryMiB, DiskMiB: diskMiB, Root: k.Base.Path, Modules: k.Kernel.Modules}
}
