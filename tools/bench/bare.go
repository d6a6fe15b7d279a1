package main

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/guestkit"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/origin"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/testenv"
	"github.com/airlock/airlock/pkg/vmm"
)

// bare is the same VMM, guest and confinement, driven from this process with no
// service, record or store around it.
type bare struct {
	host   *machine.Host
	hw     machine.Hardware
	dir    string
	kernel vmm.Kernel
	// origin is a guest that was saved as a template's is.
	origin string
}

// withBare also gives a guest that has been restored, as a sandbox's has.
func (b *bench) withBare(ctx context.Context, measure func(*bare, *machine.Machine) error) (err error) {
	config, err := testenv.Config()
	if err != nil {
		return err
	}
	kit, err := guestkit.Prepare(ctx, config)
	if err != nil {
		return err
	}
	v := &bare{hw: kit.Hardware(int(shape.Default.CPUs), int(shape.Default.MemoryMiB), int(shape.Default.DiskMiB)), dir: filepath.Join(b.dir, "bare")}
	if v.host, err = machine.OpenHost(ctx, filepath.Join(v.dir, "machines"), kit.Driver); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, v.host.Clear(), os.RemoveAll(v.dir)) }()
	if v.kernel, err = kit.Boot(v.dir); err != nil {
		return err
	}
	m, err := v.host.Boot(ctx, v.hw, v.kernel)
	if err != nil {
		return err
	}
	if err := errors.Join(origin.Preload(ctx, m), m.Sync(ctx)); err != nil {
		return err
	}
	v.origin, err = v.save(ctx, m)
	if err = errors.Join(err, m.Destroy()); err != nil {
		return err
	}
	if m, err = v.restoreAndRun(ctx, v.origin); err != nil {
		return err
	}
	return measure(v, m)
}

// save leaves the guest running.
func (v *bare) save(ctx context.Context, m *machine.Machine) (string, error) {
	dir, err := os.MkdirTemp(v.dir, "saved")
	if err == nil {
		err = m.Pause(ctx)
	}
	if err == nil {
		_, err = m.Save(ctx, dir)
	}
	return dir, errors.Join(err, m.Resume(ctx))
}

func (v *bare) restoreAndRun(ctx context.Context, saved string) (*machine.Machine, error) {
	m, err := v.host.Restore(ctx, v.hw, saved, false)
	if err != nil {
		return nil, err
	}
	return m, runTrue(ctx, airlockv1.NewProcessServiceClient(m.Agent()), "bare")
}
