package guestkit

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/atomicfile"
	"github.com/airlock/airlock/pkg/machine"
)

// probeDeadline is several times what a boot takes where KVM works.
const probeDeadline = 8 * time.Second

// fallbackLife is how long a second choice stands. Its cause may have been a
// busy host or a failed download.
const fallbackLife = 24 * time.Hour

const choiceFormat = 1

// choice is what the probes found.
type choice struct {
	Format   int       `json:"format"`
	VMM      string    `json:"vmm"`
	Emulated bool      `json:"emulated"`
	Because  string    `json:"because"`
	Time     time.Time `json:"time"`
}

// chooser decides from what works, whoever finds that out.
type chooser struct {
	kvm             func() error
	haveFirecracker func() bool
	install         func() error
	probe           func(vmm string) error
}

func (c chooser) choose(mayUseFirecracker bool) choice {
	emulate := func(format string, args ...any) choice {
		return choice{VMM: "qemu", Emulated: true, Because: fmt.Sprintf(format, args...)}
	}
	if err := c.kvm(); err != nil {
		return emulate("KVM is not available (%v)", err)
	}
	var firecrackerErr error
	if mayUseFirecracker && c.haveFirecracker() {
		if firecrackerErr = c.probe("firecracker"); firecrackerErr == nil {
			return choice{VMM: "firecracker", Because: "it booted a probe guest"}
		}
	}
	if err := c.probe("qemu"); err != nil {
		return emulate("KVM did not boot a probe guest (%v)", err)
	}
	if !mayUseFirecracker {
		return choice{VMM: "qemu", Because: "AIRLOCK_VMM asks for it, and KVM works"}
	}
	if firecrackerErr == nil {
		if err := c.install(); err != nil {
			return choice{VMM: "qemu", Because: fmt.Sprintf("Firecracker could not be installed (%v)", err)}
		}
		if firecrackerErr = c.probe("firecracker"); firecrackerErr == nil {
			return choice{VMM: "firecracker", Because: "it booted a probe guest"}
		}
	}
	return choice{VMM: "qemu", Because: fmt.Sprintf("Firecracker did not boot a probe guest (%v)", firecrackerErr)}
}

func (k *Kit) chooseVMM(ctx context.Context) (err error) {
	c, note := choice{VMM: "firecracker", Because: "AIRLOCK_VMM asks for it"}, ""
	if k.config.VMM == "firecracker" {
		if err := OpenKVM(); err != nil {
			return fmt.Errorf("AIRLOCK_VMM=firecracker needs KVM: %w", err)
		}
		if k.config.FindFirecracker() == "" {
			err = k.installFirecracker(ctx)
		}
	} else {
		c, err = k.rememberedChoice(ctx)
		note = fmt.Sprintf(" To probe again, delete %s.", k.choicePath(ctx))
	}
	if err != nil {
		return err
	}
	if k.Driver, err = k.config.newDriver(ctx, c.VMM, c.Emulated); err != nil {
		return err
	}
	info := k.Driver.Info()
	how := "with KVM"
	if info.Emulated {
		how = "emulated, which is slow and for development only"
	}
	k.Why = fmt.Sprintf("%s %s, %s: %s.%s", info.Name, info.Version, how, c.Because, note)
	return nil
}

// choicePath changes with all that could change the answer.
func (k *Kit) choicePath(ctx context.Context) string {
	var host unix.Utsname
	_ = unix.Uname(&host)
	facts := fmt.Sprint(k.config.VMM, k.Kernel.Digest, k.config.KernelArgs, host.Release, host.Nodename, OpenKVM() == nil)
	for _, name := range []string{"firecracker", "qemu"} {
		if d, err := k.config.newDriver(ctx, name, false); err == nil {
			facts += fmt.Sprint(d.Info())
		}
	}
	return filepath.Join(k.config.Cache.Dir, fmt.Sprintf("vmm-%.6x.json", sha256.Sum256([]byte(facts))))
}

func (k *Kit) rememberedChoice(ctx context.Context) (c choice, err error) {
	read := func() error {
		err := atomicfile.ReadJSON(k.choicePath(ctx), choiceFormat, &c)
		if err == nil && k.config.Reconsider && c.VMM != "firecracker" && time.Since(c.Time) > fallbackLife {
			return fs.ErrNotExist
		}
		return err
	}
	if err := read(); !errors.Is(err, fs.ErrNotExist) {
		return c, err
	}
	lock, err := k.config.Cache.Lock(ctx)
	if err != nil {
		return c, err
	}
	defer lock.Close()
	if read() == nil {
		return c, nil
	}
	// A fault of the host's own must not be remembered as one of KVM's.
	if err := machine.CheckHost(); err != nil {
		return c, err
	}
	c = chooser{
		kvm:             OpenKVM,
		haveFirecracker: func() bool { return k.config.FindFirecracker() != "" },
		install:         func() error { return k.downloadFirecracker(ctx) },
		probe:           func(name string) error { return k.probe(ctx, name) },
	}.choose(k.config.VMM == "auto")
	if ctx.Err() != nil {
		return c, ctx.Err()
	}
	c.Format, c.Time = choiceFormat, time.Now()
	return c, atomicfile.WriteJSON(k.choicePath(ctx), c, 0o644)
}

// probe boots a guest on KVM. Opening /dev/kvm proves little: some nested hosts
// create VMs and then cannot run them.
func (k *Kit) probe(ctx context.Context, name string) (err error) {
	fmt.Fprintf(k.config.Cache.Progress, "Probing %s with KVM (once)\n", name)
	driver, err := k.config.newDriver(ctx, name, false)
	if err != nil {
		return err
	}
	dir := filepath.Join(k.config.Cache.Dir, "probe")
	host, err := machine.OpenHost(ctx, filepath.Join(dir, "machines"), driver)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, host.Clear(), os.RemoveAll(dir)) }()
	kernel, err := k.Boot(dir)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, probeDeadline)
	defer cancel()
	m, err := host.Boot(ctx, k.Hardware(1, 256, 64), kernel)
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("no answer within %s", probeDeadline)
	}
	if err != nil {
		return err
	}
	return m.Destroy()
}
