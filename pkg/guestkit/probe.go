package guestkit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/vmm"
)

// probeDeadline is several times what a boot takes where KVM works.
const probeDeadline = 8 * time.Second

// probe tries a VMM on KVM. Opening /dev/kvm proves little: some nested hosts
// create VMs and then cannot run them.
func (k *Kit) probe(ctx context.Context, name string) error {
	fmt.Fprintf(k.config.Cache.Progress, "Probing %s with KVM (once)\n", name)
	driver, err := k.config.newDriver(ctx, name, false)
	if err != nil {
		return err
	}
	return k.Probe(ctx, driver, filepath.Join(k.config.Cache.Dir, "probe"), probeDeadline)
}

// Probe boots a guest in a scratch folder, and then restores it, as every create does. The boot may take so long.
func (k *Kit) Probe(ctx context.Context, driver vmm.Driver, dir string, patience time.Duration) (err error) {
	host, err := machine.OpenHost(ctx, filepath.Join(dir, "machines"), driver)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, host.Clear(), os.RemoveAll(dir)) }()
	kernel, err := k.Boot(dir)
	if err != nil {
		return err
	}
	saved, err := os.MkdirTemp(dir, "saved-")
	if err != nil {
		return err
	}
	hw := k.Hardware(1, 256, 64)
	var booted *machine.Machine
	err = within(ctx, patience, func(ctx context.Context) (err error) {
		booted, err = host.Boot(ctx, hw, kernel)
		return err
	})
	if err != nil {
		return err
	}
	err = within(ctx, 4*patience, func(ctx context.Context) error { return saveAndRestore(ctx, host, booted, hw, saved) })
	if err != nil {
		return fmt.Errorf("it booted, and then: %w", err)
	}
	return nil
}

func saveAndRestore(
	ctx context.Context, host *machine.Host, m *machine.Machine, hw machine.Hardware, saved string,
) error {
	err := m.Pause(ctx)
	if err == nil {
		_, err = m.Save(ctx, saved)
	}
	if err := cmp.Or(err, m.Destroy()); err != nil {
		return err
	}
	restored, err := host.Restore(ctx, hw, saved, false)
	if err != nil {
		return err
	}
	return restored.Destroy()
}

func within(ctx context.Context, patience time.Duration, do func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	err := do(ctx)
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("no answer within %s", patience)
	}
	return err
}
