package scheduler

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/services/scheduler/internal/placement"
)

const (
	// silence is how long after its last report a worker is still offered work.
	silence = 5 * bus.ReportInterval
	// workerPatience is how long a call waits for a worker that may be restarting.
	workerPatience = 10 * time.Second
)

// fleet is this scheduler's view of the workers, from their last reports.
type fleet struct {
	mu      sync.Mutex
	workers map[string]*member
	changed chan struct{}
}

type member struct {
	report *fleetv1.Report
	heard  time.Time
	used   placement.Resources
	warm   map[shape.Shape]int32
}

func newFleet() *fleet { return &fleet{workers: map[string]*member{}, changed: make(chan struct{})} }

func (f *fleet) update(report *fleetv1.Report, used placement.Resources) {
	m := &member{report: report, heard: time.Now(), used: used, warm: map[shape.Shape]int32{}}
	for _, p := range report.Pools {
		m.warm[shape.FromProto(p.Shape)] = p.Ready
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.workers[report.Worker] = m
	close(f.changed)
	f.changed = make(chan struct{})
}

// placed corrects the view until the worker's next report.
func (f *fleet) placed(worker string, sh shape.Shape) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if m := f.workers[worker]; m != nil {
		m.used = m.used.With(sh)
		m.warm[sh] = max(0, m.warm[sh]-1)
	}
}

// live needs f.mu.
func (f *fleet) live() map[string]*member {
	maps.DeleteFunc(f.workers, func(_ string, m *member) bool { return time.Since(m.heard) > silence })
	return f.workers
}

// candidate is a worker that could hold a shape.
type candidate struct {
	name, vmm string
	emulated  bool
}

// candidates ranks the workers for a shape, or says why none could ever do.
func (f *fleet) candidates(ctx context.Context, sh shape.Shape) ([]candidate, error) {
	impatient := time.After(workerPatience)
	for {
		f.mu.Lock()
		if len(f.live()) > 0 {
			defer f.mu.Unlock()
			return f.rank(sh)
		}
		changed := f.changed
		f.mu.Unlock()
		select {
		case <-changed:
		case <-impatient:
			return nil, apierr.Unavailable.New("no worker is running; try again, or ask the operator to look at the worker's log")
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (f *fleet) rank(sh shape.Shape) ([]candidate, error) {
	view := make([]placement.Worker, 0, len(f.workers))
	for name, m := range f.workers {
		c := m.report.Capacity
		view = append(view, placement.Worker{
			Name: name, Used: m.used, LargestDiskMiB: c.GetDiskMib(), HasWarmVM: m.warm[sh] > 0,
			Capacity:    placement.Resources{CPUs: c.GetCpus(), MemoryMiB: c.GetMemoryMib(), Sandboxes: c.GetSandboxes()},
			HasTemplate: slices.Contains(m.report.Templates, sh.Template),
			HasOrigin:   slices.ContainsFunc(m.report.Origins, func(o *fleetv1.Shape) bool { return shape.FromProto(o) == sh }),
		})
	}
	var ranked []candidate
	for _, w := range placement.Rank(view, sh) {
		report := f.workers[w.Name].report
		ranked = append(ranked, candidate{w.Name, report.Vmm, report.Emulated})
	}
	if ranked == nil {
		return nil, f.whyNone(sh)
	}
	return ranked, nil
}

func (f *fleet) whyNone(sh shape.Shape) error {
	var templates []string
	var cpus, memory, disk int32
	for _, m := range f.workers {
		templates = append(templates, m.report.Templates...)
		c := m.report.Capacity
		cpus, memory, disk = max(cpus, c.GetCpus()), max(memory, c.GetMemoryMib()), max(disk, c.GetDiskMib())
	}
	if slices.Sort(templates); !slices.Contains(templates, sh.Template) {
		return apierr.NoTemplate.New("there is no template %q; choose from: %s", sh.Template, strings.Join(slices.Compact(templates), ", "))
	}
	if disk == 0 {
		return apierr.NoCapacity.New("every worker's disk is nearly full; delete a sandbox, or ask the operator to free space")
	}
	return apierr.Invalid.New("no worker is large enough for %s; the largest offer %d vCPUs, %d MiB of memory and %d MiB of disk", sh, cpus, memory, disk)
}

// poolState sums a pool over the fleet.
func (f *fleet) poolState(sh shape.Shape) (ready int32, problem string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for name, m := range f.live() {
		ready += m.warm[sh]
		for _, p := range m.report.Pools {
			if p.Problem != "" && shape.FromProto(p.Shape) == sh {
				problem = max(problem, name+": "+p.Problem)
			}
		}
	}
	return ready, problem
}

// hears reports whether a worker has reported lately.
func (f *fleet) hears(worker string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	m := f.workers[worker]
	return m != nil && time.Since(m.heard) <= silence
}

// policyVersion is the last that a placement was reported to have.
func (f *fleet) policyVersion(p stay) int64 {
	f.mu.Lock()
	defer f.mu.Unlock()
	if m := f.workers[p.worker]; m != nil {
		for _, status := range m.report.Sandboxes {
			if status.SandboxId == p.id && status.Generation == p.generation {
				return status.PolicyVersion
			}
		}
	}
	return 0
}
