// Package qemu runs VMs on QEMU's microvm machine, with KVM or emulated.
package qemu

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/sparse"
	"github.com/airlock/airlock/pkg/unixsock"
	"github.com/airlock/airlock/pkg/vmm"
)

// Program is the name of QEMU's executable.
const Program = "qemu-system-x86_64"

const monitorSocket = "qmp.sock"

// Driver implements vmm.Driver.
type Driver struct {
	path string
	info vmm.Info
}

// New finds QEMU on the PATH.
func New(ctx context.Context, emulated bool) (*Driver, error) {
	path, err := exec.LookPath(Program)
	if err == nil {
		path, err = filepath.EvalSymlinks(path)
	}
	if err != nil {
		return nil, fmt.Errorf("QEMU is missing; install the package qemu-system-x86: %w", err)
	}
	out, err := exec.CommandContext(ctx, path, "--version").Output()
	if err != nil {
		return nil, fmt.Errorf("%s --version: %w", path, err)
	}
	_, rest, _ := strings.Cut(string(out), "version ")
	version, _, _ := strings.Cut(strings.ReplaceAll(rest, "\n", " "), " ")
	return &Driver{path: path, info: vmm.Info{Name: "qemu", Version: version, Emulated: emulated, OverheadMiB: 256}}, nil
}

// Info implements vmm.Driver.
func (d *Driver) Info() vmm.Info { return d.info }

// Boot implements vmm.Driver.
func (d *Driver) Boot(ctx context.Context, spec vmm.Spec, kernel vmm.Kernel) (vmm.VM, error) {
	// A booted guest maps an empty file privately, just as a restored one maps
	// its image, so that changed pages are found the same way.
	zeros, err := sparse.Create(filepath.Join(spec.Dir, "zeros"), spec.MemoryBytes())
	if err != nil {
		return nil, err
	}
	zeros.Close()
	args := []string{"-kernel", vmm.JailKernel, "-initrd", vmm.JailInitrd, "-append", d.kernelArgs() + " " + kernel.Args}
	return d.start(ctx, spec, launch{args: args, binds: kernel.Binds(), memory: zeros.Name()}, nil)
}

// Restore implements vmm.Driver.
func (d *Driver) Restore(ctx context.Context, spec vmm.Spec, image vmm.Image) (vmm.VM, error) {
	state, err := os.Open(image.State)
	if err != nil {
		return nil, err
	}
	defer state.Close()
	// Through a pipe, since newer QEMUs refuse a regular file here.
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer r.Close()
	go func() {
		_, _ = io.Copy(w, state) // QEMU reports a short stream.
		w.Close()
	}()
	return d.start(ctx, spec, launch{args: []string{"-S", "-incoming", "defer"}, memory: image.Memory, state: r}, func(v *vm) error {
		return v.monitor.load(ctx, fmt.Sprint("fd:", stateFD))
	})
}

// Adopt implements vmm.Driver.
func (d *Driver) Adopt(spec vmm.Spec, process *confine.Process) vmm.VM { return newVM(spec, process) }

func (d *Driver) start(ctx context.Context, spec vmm.Spec, l launch, then func(*vm) error) (vmm.VM, error) {
	_ = os.Remove(filepath.Join(spec.Dir, monitorSocket)) // An earlier VMM of the machine may have left it.
	// We listen on QEMU's behalf, so there is no socket to wait for.
	listener, err := unixsock.Listen(filepath.Join(spec.Dir, monitorSocket))
	if err != nil {
		return nil, err
	}
	l.monitor, err = listener.File()
	if err = errors.Join(err, listener.Close()); err != nil {
		return nil, err
	}
	process, err := d.launch(spec, l)
	l.monitor.Close()
	if err != nil {
		return nil, err
	}
	v := newVM(spec, process)
	if err = v.monitor.call(ctx, "query-status", nil, nil); err == nil && then != nil {
		err = then(v)
	}
	if err != nil {
		v.Kill()
		return nil, err
	}
	return v, nil
}
