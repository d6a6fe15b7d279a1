package main

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/guestkit"
	"github.com/airlock/airlock/pkg/image"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/pkg/testenv"
	"github.com/airlock/airlock/pkg/vmm"
)

// treeScript leaves an archive of a repository with 20,000 files in the guest's memory.
const treeScript = `set -e; mkdir /dev/shm/tree; cd /dev/shm/tree
python3 -c '
import os
for d in range(200):
    os.mkdir(str(d))
    for f in range(100):
        open(f"{d}/{f}.js", "w").write(f"export const x{d}_{f} = 1;\n" * 60)'
git init -q; git -c core.bigFileThreshold=1 add .
git -c user.name=bench -c user.email=bench@example.com -c gc.auto=0 commit -qm all
tar -cf /dev/shm/tree.tar .; cd /; rm -r /dev/shm/tree`

// treeSteps each reach the disk: two sync, and one starts with nothing cached.
var treeSteps = []struct{ name, script string }{
	{"unpack", "mkdir /root/tree; tar -xf /dev/shm/tree.tar -C /root/tree; sync"},
	{"git status on", "echo 3 >/proc/sys/vm/drop_caches; git -C /root/tree status --short"},
	{"delete", "rm -r /root/tree; sync"},
}

// plainDisk boots VMs on a plain file in place of their view.
type plainDisk struct {
	vmm.Driver
	hw machine.Hardware
}

func (d plainDisk) Boot(ctx context.Context, spec vmm.Spec, kernel vmm.Kernel) (vmm.VM, error) {
	path := filepath.Join(spec.Dir, "plain")
	if err := image.MakeDisk(ctx, path, guest.DiskLabel, d.hw.DiskMiB); err != nil {
		return nil, err
	}
	if err := os.Chown(path, spec.UID, spec.UID); err != nil {
		return nil, err
	}
	spec.Disks = slices.Clone(spec.Disks)
	spec.Disks[slices.IndexFunc(spec.Disks, func(disk vmm.Disk) bool { return disk.Writable })].Path = path
	return d.Driver.Boot(ctx, spec, kernel)
}

// tree times work on many small files, in a guest on a view and in one on a plain file.
func (b *bench) tree(ctx context.Context) (err error) {
	config, err := testenv.Config()
	if err != nil {
		return err
	}
	kit, err := guestkit.Prepare(ctx, config)
	if err != nil {
		return err
	}
	hw := kit.Hardware(1, 1024, 2048)
	kernel, err := kit.Boot(b.dir)
	if err != nil {
		return err
	}
	run := func(m *machine.Machine, script string) error {
		_, err := m.Exec(ctx, &airlockv1.ExecRequest{Command: script, Timeout: durationpb.New(time.Hour)})
		return err
	}
	guests := map[string]*machine.Machine{}
	for name, driver := range map[string]vmm.Driver{"view": kit.Driver, "plain file": plainDisk{kit.Driver, hw}} {
		var host *machine.Host
		if host, err = machine.OpenHost(ctx, filepath.Join(b.dir, "tree", name), driver); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, host.Clear()) }()
		if guests[name], err = host.Boot(ctx, hw, kernel); err != nil {
			return err
		}
		if err := guests[name].Configure(ctx, machine.Identity{Hostname: "tree", Env: template.BaseEnv()}); err != nil {
			return err
		}
		if err := run(guests[name], treeScript); err != nil {
			return err
		}
	}
	times := map[string][]float64{}
	for range max(3, b.samples/6) {
		for name, m := range guests {
			for _, step := range treeSteps {
				start := time.Now()
				if err := run(m, step.script); err != nil {
					return err
				}
				times[step.name+name] = append(times[step.name+name], millisSince(start))
			}
		}
	}
	for _, step := range treeSteps {
		what := step.name + " 20,000 files"
		plain := b.report.add(what+", plain file", "ms", times[step.name+"plain file"])
		b.report.atMost(what+": view / plain file", b.report.add(what+", view", "ms", times[step.name+"view"])/plain, 1.25)
	}
	return nil
}
