// Package firecracker runs VMs on Firecracker, under its jailer and with its
// seccomp filters on.
package firecracker

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"golang.org/x/mod/semver"

	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/vmm"
)

// Driver implements vmm.Driver.
type Driver struct {
	firecracker, jailer string
	info                vmm.Info
}

// New uses the programs firecracker and jailer in dir.
func New(ctx context.Context, dir string) (*Driver, error) {
	d := &Driver{firecracker: filepath.Join(dir, "firecracker"), jailer: filepath.Join(dir, "jailer")}
	version, err := versionOf(ctx, d.firecracker)
	if err != nil {
		return nil, err
	}
	jailerVersion, err := versionOf(ctx, d.jailer)
	if err != nil {
		return nil, err
	}
	if version != jailerVersion {
		return nil, fmt.Errorf("%s holds Firecracker %s but jailer %s; they must come from one release", dir, version, jailerVersion)
	}
	d.info = vmm.Info{Name: "firecracker", Version: version, OverheadMiB: 128}
	return d, nil
}

func versionOf(ctx context.Context, program string) (string, error) {
	out, err := exec.CommandContext(ctx, program, "--version").Output()
	if err != nil {
		return "", fmt.Errorf("%s --version: %w", program, err)
	}
	fields := strings.Fields(string(out))
	if len(fields) < 2 {
		return "", fmt.Errorf("%s --version printed %q", program, out)
	}
	return strings.TrimPrefix(fields[1], "v"), nil
}

// Oldest is the first release that has free-page reporting, and whose diff snapshots of over 3 GiB are sound.
const Oldest = "1.14.2"

// Compare orders two versions, as Info gives them.
func Compare(a, b string) int { return semver.Compare("v"+a, "v"+b) }

// Dir is the folder of its programs.
func (d *Driver) Dir() string { return filepath.Dir(d.firecracker) }

// Info implements vmm.Driver.
func (d *Driver) Info() vmm.Info { return d.info }

// Boot implements vmm.Driver.
func (d *Driver) Boot(ctx context.Context, spec vmm.Spec, kernel vmm.Kernel) (vmm.VM, error) {
	return d.start(ctx, spec, kernel.Binds(), func(a *api) error {
		return a.boot(ctx, spec, vmm.CommonKernelArgs+" reboot=k "+kernel.Args)
	})
}

// Restore implements vmm.Driver.
func (d *Driver) Restore(ctx context.Context, spec vmm.Spec, image vmm.Image) (vmm.VM, error) {
	return d.start(ctx, spec, image.Binds(), func(a *api) error { return a.load(ctx) })
}

// Adopt implements vmm.Driver.
func (d *Driver) Adopt(spec vmm.Spec, process *confine.Process) vmm.VM { return newVM(spec, process) }

// start runs the jailer, which becomes Firecracker. The namespaces and the
// cgroup are ours, as for every driver; the jailer adds the chroot, the device
// nodes and the change of user. Its chroot lies on the view's tmpfs, so the VMM
// cannot fill the host's disk and leaves nothing there.
func (d *Driver) start(ctx context.Context, spec vmm.Spec, binds []confine.Bind, configure func(*api) error) (vmm.VM, error) {
	const id = "vm"
	view, err := spec.PrepareJail()
	if err != nil {
		return nil, err
	}
	view.Binds = append(view.Binds, binds...)
	for i := range view.Binds {
		view.Binds[i].Target = filepath.Join("firecracker", id, "root", view.Binds[i].Target)
	}
	// The jailer names the chroot after the program, with links resolved.
	view.Binds = append(view.Binds, confine.Bind{Source: d.firecracker, Target: "bin/firecracker"})
	uid := fmt.Sprint(spec.UID)
	process, err := confine.Start(confine.Command{
		Path: d.jailer,
		Args: []string{
			"jailer", "--id", id, "--uid", uid, "--gid", uid,
			"--exec-file", filepath.Join(view.At, "bin/firecracker"), "--chroot-base-dir", view.At,
			"--", "--api-sock", apiSocket, "--level", "Error",
		},
		Files: []*os.File{nil, spec.Console, spec.Console},
		Net:   spec.Net.File(), Cgroup: &spec.Cgroup, View: view, Isolate: true,
	})
	if err != nil {
		return nil, err
	}
	v := newVM(spec, process)
	if err = v.api.await(ctx); err == nil {
		err = configure(v.api)
	}
	if err == nil {
		err = v.api.limitDisks(ctx, spec)
	}
	if err != nil {
		v.Kill()
		return nil, err
	}
	return v, nil
}
