package qemu

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/sparse"
	"github.com/airlock/airlock/pkg/vmm"
)

type vm struct {
	spec    vmm.Spec
	process *confine.Process
	monitor *monitor
	// taken are the sums of the last Snapshot, and saved those of the last that was kept. An adopted VM starts with none.
	taken, saved pageSums
}

func newVM(spec vmm.Spec, process *confine.Process) *vm {
	return &vm{spec: spec, process: process, monitor: &monitor{path: filepath.Join(spec.Dir, monitorSocket)}}
}

func (v *vm) Process() *confine.Process { return v.process }

func (v *vm) Pause(ctx context.Context) error { return v.monitor.call(ctx, "stop", nil, nil) }

func (v *vm) Resume(ctx context.Context) error { return v.monitor.call(ctx, "cont", nil, nil) }

func (v *vm) GrowDisk(ctx context.Context, n int, bytes int64) error {
	return v.monitor.call(ctx, "block_resize", map[string]any{"device": fmt.Sprint("disk", n), "size": bytes}, nil)
}

func (v *vm) Kill() {
	v.process.Kill()
	v.Release()
}

func (v *vm) Release() { v.monitor.close() }

func (v *vm) Snapshot(ctx context.Context, state string, memory *os.File) ([]sparse.Extent, error) {
	status, err := v.monitor.status(ctx)
	if err != nil {
		return nil, err
	}
	if status == "running" {
		return nil, vmm.ErrNotPaused
	}
	// The command needs no Xen. It saves every device and leaves memory out.
	if err := v.monitor.call(ctx, "xen-save-devices-state", map[string]any{"filename": vmm.JailCaptureState, "live": false}, nil); err != nil {
		return nil, err
	}
	if err := v.spec.CollectState(state); err != nil {
		return nil, err
	}
	from, written, err := writtenPages(v.process.PID(), v.spec.MemoryBytes())
	if err != nil {
		return nil, err
	}
	changed, sums, err := copyChanged(memory, from, written, v.saved)
	v.taken = sums
	return changed, err
}

func (v *vm) MarkSaved() error {
	v.saved = v.taken
	return nil
}
