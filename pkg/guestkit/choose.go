package guestkit

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/atomicfile"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/vmm/firecracker"
)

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
	if err := c.kvm(); err != nil {
		return choice{VMM: "qemu", Emulated: true, Because: fmt.Sprintf("KVM is not available (%v)", err)}
	}
	because := "AIRLOCK_VMM asks for it"
	if mayUseFirecracker {
		if because = c.whyNotFirecracker(); because == "" {
			return choice{VMM: "firecracker", Because: "it booted and restored a probe guest"}
		}
	}
	err := c.probe("qemu")
	if err == nil {
		return choice{VMM: "qemu", Because: because}
	}
	emulated := choice{VMM: "qemu", Emulated: true, Because: fmt.Sprintf("KVM did not boot a probe guest (%v)", err)}
	if mayUseFirecracker {
		emulated.Because += ", and " + because
	}
	return emulated
}

// whyNotFirecracker is empty if it works, which it does on some hosts where QEMU cannot use KVM.
func (c chooser) whyNotFirecracker() string {
	if !c.haveFirecracker() {
		if err := c.install(); err != nil {
			return fmt.Sprintf("Firecracker could not be installed (%v)", err)
		}
	}
	if err := c.probe("firecracker"); err != nil {
		return fmt.Sprintf("Firecracker did not boot and restore a probe guest (%v)", err)
	}
	return ""
}

func (k *Kit) chooseVMM(ctx context.Context) (err error) {
	c, note := choice{VMM: "firecracker", Because: "AIRLOCK_VMM asks for it"}, ""
	if k.config.VMM == "firecracker" {
		if err := OpenKVM(); err != nil {
			return fmt.Errorf("AIRLOCK_VMM=firecracker needs KVM: %w", err)
		}
		if found, passedOver := k.config.findFirecracker(ctx); found == nil {
			if err = k.installFirecracker(ctx); err != nil {
				err = errors.Join(passedOver, err)
			}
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
	if _, passedOver := k.config.findFirecracker(ctx); passedOver != nil && k.config.VMM != "qemu" {
		note = " Passed over: " + strings.ReplaceAll(passedOver.Error(), "\n", "; ") + "." + note
	}
	k.Why = fmt.Sprintf("%s %s, %s: %s.%s", info.Name, info.Version, how, c.Because, note)
	return nil
}

// choicePath changes with all that could change the answer.
func (k *Kit) choicePath(ctx context.Context) string {
	var host unix.Utsname
	_ = unix.Uname(&host)
	facts := fmt.Sprint(k.config.VMM, k.Kernel.Digest, k.config.KernelArgs, host.Release, host.Nodename, OpenKVM() == nil)
	facts += firecracker.Pinned.Version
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
		haveFirecracker: func() bool { return k.config.HasFirecracker(ctx) },
		install:         func() error { return k.downloadFirecracker(ctx) },
		probe:           func(name string) error { return k.probe(ctx, name) },
	}.choose(k.config.VMM == "auto")
	if ctx.Err() != nil {
		return c, ctx.Err()
	}
	c.Format, c.Time = choiceFormat, time.Now()
	return c, atomicfile.WriteJSON(k.choicePath(ctx), c, 0o644)
}
