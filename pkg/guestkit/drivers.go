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
	dir := c.FindFirecracker()
	if dir == "" {
		return nil, errors.New("firecracker and jailer are missing; put them in AIRLOCK_FIRECRACKER_DIR")
	}
	return firecracker.New(ctx, dir)
}

// FindFirecracker returns the folder with firecracker and jailer, or "".
func (c Config) FindFirecracker() string {
	if c.FirecrackerDir != "" {
		dir, _ := filepath.Abs(c.FirecrackerDir)
		return dir
	}
	dirs := []string{c.downloadDir()}
	if path, err := exec.LookPath("firecracker"); err == nil {
		dirs = append(dirs, filepath.Dir(path))
	}
	for _, dir := range dirs {
		if _, err := os.Stat(filepath.Join(dir, "jailer")); err == nil {
			return dir
		}
	}
	return ""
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
	if k.config.FindFirecracker() != "" {
		return nil
	}
	return k.downloadFirecracker(ctx)
}

func (k *Kit) downloadFirecracker(ctx context.Context) error {
	fmt.Fprintf(k.config.Cache.Progress, "Downloading Firecracker %s\n", firecracker.Pinned.Version)
	return firecracker.Pinned.Install(ctx, k.config.downloadDir())
}
