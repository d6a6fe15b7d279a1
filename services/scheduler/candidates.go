package scheduler

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/placement"
)

// need is what a worker must be able to hold.
type need struct {
	shape shape.Shape
	// image is what it starts from, if not from the template.
	image    *db.Image
	fromDisk bool
	// staysOn is the worker on which it has room already.
	staysOn string
}

// candidate is a worker that could hold it.
type candidate struct {
	name, vmm string
	emulated  bool
}

// awaitCandidates is candidates, with patience for a worker that is starting.
func (f *fleet) awaitCandidates(ctx context.Context, n need) ([]candidate, error) {
	for {
		ranked, err := f.candidates(n)
		if !errors.Is(err, errNoWorker) {
			return ranked, err
		}
		if err := f.awaitWorker(ctx); err != nil {
			return nil, err
		}
	}
}

// candidates ranks the workers, or says why none could ever do. It does not wait.
func (f *fleet) candidates(n need) ([]candidate, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.live()) == 0 {
		return nil, errNoWorker
	}
	var saved *snapshotv1.Platform
	if n.image != nil {
		// A large disk was accepted once, so now only what it holds must fit.
		saved, n.shape.DiskMiB = platformOf(*n.image), min(n.shape.DiskMiB, max(shape.Default.DiskMiB, int32(n.image.SizeBytes>>20)))
	}
	var incompatible error
	view := make([]placement.Worker, 0, len(f.workers))
	for name, m := range f.workers {
		c := m.report.Capacity
		w := placement.Worker{
			Name: name, Used: m.used, LargestDiskMiB: c.GetDiskMib(), Holds: name == n.staysOn,
			Capacity:  placement.Resources{CPUs: c.GetCpus(), MemoryMiB: c.GetMemoryMib(), Sandboxes: c.GetSandboxes()},
			HasOrigin: slices.ContainsFunc(m.report.Origins, func(o *fleetv1.Shape) bool { return shape.FromProto(o) == n.shape }),
		}
		if n.image == nil {
			w.CanStart, w.HasWarmVM = slices.Contains(m.report.Templates, n.shape.Template), m.warm[n.shape] > 0
		} else if err := snapshot.CheckPlatform(saved, m.report.Platform); err == nil || n.fromDisk {
			w.CanStart, w.HasSnapshot = true, slices.Contains(m.snapshots, n.image.Digest)
		} else {
			incompatible = err
		}
		view = append(view, w)
	}
	var ranked []candidate
	for _, w := range placement.Rank(view, n.shape) {
		report := f.workers[w.Name].report
		ranked = append(ranked, candidate{w.Name, report.Vmm, report.Emulated})
	}
	if ranked == nil {
		return nil, cmp.Or(incompatible, f.whyNone(n))
	}
	return ranked, nil
}

func (f *fleet) whyNone(n need) error {
	var templates []string
	var cpus, memory, disk int32
	for _, m := range f.workers {
		templates = append(templates, m.report.Templates...)
		c := m.report.Capacity
		cpus, memory, disk = max(cpus, c.GetCpus()), max(memory, c.GetMemoryMib()), max(disk, c.GetDiskMib())
	}
	if slices.Sort(templates); n.image == nil && !slices.Contains(templates, n.shape.Template) {
		return apierr.NoTemplate.New("there is no template %q; choose from: %s", n.shape.Template, strings.Join(slices.Compact(templates), ", "))
	}
	if disk == 0 {
		return apierr.NoCapacity.New("every worker's disk is nearly full; delete a sandbox, or ask the operator to free space")
	}
	return apierr.Invalid.New("no worker is large enough for %s; the largest offer %d vCPUs, %d MiB of memory and %d MiB of disk", n.shape, cpus, memory, disk)
}
