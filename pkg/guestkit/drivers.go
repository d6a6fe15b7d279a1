package guestkit

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/airlock/airlock/pkg/vmm"
	"github.com/airlock/airlock/pkg/vmm/firecracker"
	"github.com/airlock/airlock/pkg/vmm/qemu"
)

// OpenKVM reports why /dev/kvm cannot be opened.
func OpenKVM() error {
	f, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
	if err != nil {
		return err
	}
	return f.Close()
}

func (c Config) newDriver(ctx context.Context, name string, emulated bool) (vmm.Driver, error) {
	if name == "qemu" {
		return qemu.New(ctx, emulated)
	}
	found, passedOver := c.findFirecracker(ctx)
	if found == nil {
		found = c.earlierFirecracker(ctx)
	}
	if found == nil {
		missing := errors.New("firecracker and jailer are missing; put them in AIRLOCK_FIRECRACKER_DIR")
		return nil, errors.Join(missing, passedOver)
	}
	return found, nil
}

// earlierFirecracker gives the one that was in use before, for when no other can be had.
func (c Config) earlierFirecracker(ctx context.Context) *firecracker.Driver {
	if held := c.heldFirecrackers(ctx); len(held) > 0 && newEnough(held[0]) {
		return held[0]
	}
	return nil
}

func newEnough(d *firecracker.Driver) bool {
	return firecracker.Compare(d.Info().Version, firecracker.Oldest) >= 0
}

// HasFirecracker reports whether there is one that new VMs could run on.
func (c Config) HasFirecracker(ctx context.Context) bool {
	found, _ := c.findFirecracker(ctx)
	return found != nil
}

// firecrackerDirs lists where one may be, best first.
func (c Config) firecrackerDirs() (dirs []string) {
	if c.FirecrackerDir != "" {
		dir, _ := filepath.Abs(c.FirecrackerDir)
		dirs = append(dirs, dir)
	}
	others := []string{c.downloadDir()}
	if path, err := exec.LookPath("firecracker"); err == nil {
		others = append(others, filepath.Dir(path))
	}
	for _, dir := range others {
		if _, err := os.Stat(filepath.Join(dir, "jailer")); err == nil {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}

// findFirecracker gives the best that is new enough, if any, and what was wrong with those before it.
func (c Config) findFirecracker(ctx context.Context) (_ *firecracker.Driver, passedOver error) {
	for _, dir := range c.firecrackerDirs() {
		d, err := firecracker.New(ctx, dir)
		if err == nil && newEnough(d) {
			return d, passedOver
		}
		if err == nil {
			err = fmt.Errorf("the Firecracker in %s is %s, and %s or later is needed", dir, d.Info().Version, firecracker.Oldest)
		}
		passedOver = errors.Join(passedOver, err)
	}
	return nil, passedOver
}

func (c Config) downloadDir() string {
	return filepath.Join(c.Cache.Dir, "firecracker-"+firecracker.Pinned.Version)
}

func (k *Kit) installFirecracker(ctx context.Context) error {
	lock, err := k.config.Cache.Lock(ctx)
	if err != nil {
		return err
	}
	defer lock.Close()
	if k.config.HasFirecracker(ctx) {
		return nil
	}
	return k.downloadFirecracker(ctx)
}

// downloadFirecracker does not fail while an earlier one is held, since QEMU could not run what that has saved.
func (k *Kit) downloadFirecracker(ctx context.Context) error {
	err := k.downloadPinned(ctx)
	if earlier := k.config.earlierFirecracker(ctx); err != nil && earlier != nil {
		fmt.Fprintf(k.config.Cache.Progress, "Staying on Firecracker %s: %v\n", earlier.Info().Version, err)
		return nil
	}
	return err
}

func (k *Kit) downloadPinned(ctx context.Context) error {
	if !k.config.MayDownload {
		return errors.New("AIRLOCK_FIRECRACKER_DOWNLOAD forbids its download")
	}
	fmt.Fprintf(k.config.Cache.Progress, "Downloading Firecracker %s\n", firecracker.Pinned.Version)
	return firecracker.Pinned.Install(ctx, k.config.downloadDir())
}
