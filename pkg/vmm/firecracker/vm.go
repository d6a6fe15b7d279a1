package firecracker

import (
	"context"
	"os"
	"path/filepath"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"

	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/sparse"
	"github.com/airlock/airlock/pkg/vmm"
)

type vm struct {
	spec    vmm.Spec
	process *confine.Process
	api     *api
}

func newVM(spec vmm.Spec, process *confine.Process) *vm {
	return &vm{spec: spec, process: process, api: newAPI(process)}
}

func (v *vm) Process() *confine.Process { return v.process }

func (v *vm) Pause(ctx context.Context) error { return v.api.setState(ctx, models.VMStatePaused) }

func (v *vm) Resume(ctx context.Context) error { return v.api.setState(ctx, models.VMStateResumed) }

// GrowDisk has Firecracker open the same file again, which is when it reads the size.
func (v *vm) GrowDisk(ctx context.Context, n int, _ int64) error { return v.api.reopenDisk(ctx, n) }

func (v *vm) Kill() {
	v.process.Kill()
	v.Release()
}

func (v *vm) Release() { v.api.http.CloseIdleConnections() }

// Snapshot has Firecracker write each diff over the ones before. It resets its
// tracking every time, so that file is the union since the load or MarkSaved.
func (v *vm) Snapshot(ctx context.Context, state string, memory *os.File) ([]sparse.Extent, error) {
	paused, err := v.api.paused(ctx)
	if err != nil {
		return nil, err
	}
	if !paused {
		return nil, vmm.ErrNotPaused
	}
	exact, err := sparse.ExactHoles(v.spec.Dir)
	if err != nil {
		return nil, err
	}
	// A capture that broke off may have reset the tracking of pages that it
	// never wrote. The marker is a file so that it survives our own death.
	unfinished := filepath.Join(v.spec.Dir, "capture.unfinished")
	kind := models.SnapshotCreateParamsSnapshotTypeDiff
	if _, err := os.Stat(unfinished); err == nil || !exact {
		kind = models.SnapshotCreateParamsSnapshotTypeFull
	}
	if err := os.WriteFile(unfinished, nil, 0o600); err != nil {
		return nil, err
	}
	if err := v.api.capture(ctx, kind); err != nil {
		return nil, err
	}
	if err := os.Remove(unfinished); err != nil {
		return nil, err
	}
	if err := v.spec.CollectState(state); err != nil {
		return nil, err
	}

	union, err := os.Open(filepath.Join(v.spec.Dir, vmm.JailCaptureMemory))
	if err != nil {
		return nil, err
	}
	defer union.Close()
	changed := []sparse.Extent{{Length: v.spec.MemoryBytes()}}
	if exact {
		// The size is the VMM's to change, so it is set right before it is believed.
		if err := os.Truncate(union.Name(), v.spec.MemoryBytes()); err != nil {
			return nil, err
		}
		if changed, err = sparse.Extents(union); err != nil {
			return nil, err
		}
	}
	return changed, sparse.CopyExtents(memory, union, changed)
}

// MarkSaved empties the union of the diffs.
func (v *vm) MarkSaved() error {
	union := filepath.Join(v.spec.Dir, vmm.JailCaptureMemory)
	if err := os.Truncate(union, 0); err != nil {
		return err
	}
	return os.Truncate(union, v.spec.MemoryBytes())
}
