package scheduler

import (
	"context"
	"maps"
	"slices"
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
	report    *fleetv1.Report
	heard     time.Time
	used      placement.Resources
	warm      map[shape.Shape]int32
	snapshots []string
}

func newFleet() *fleet { return &fleet{workers: map[string]*member{}, changed: make(chan struct{})} }

func (f *fleet) update(report *fleetv1.Report, used placement.Resources) {
	m := &member{report: report, heard: time.Now(), used: used, warm: map[shape.Shape]int32{}, snapshots: report.Snapshots}
	for _, p := range report.Pools {
		m.warm[shape.FromProto(p.Shape)] = p.Ready
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.workers[report.Worker] = m
	close(f.changed)
	f.changed = make(chan struct{})
}

func (f *fleet) heardFrom(worker string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if m := f.workers[worker]; m != nil {
		m.heard = time.Now()
	}
}

// placed corrects the view until the worker's next report.
func (f *fleet) placed(worker string, n need) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if m := f.workers[worker]; m != nil && worker != n.staysOn {
		if m.used = m.used.With(n.shape); n.image == nil {
			m.warm[n.shape] = max(0, m.warm[n.shape]-1)
		}
	}
}

// live needs f.mu.
func (f *fleet) live() map[string]*member {
	maps.DeleteFunc(f.workers, func(_ string, m *member) bool { return time.Since(m.heard) > silence })
	return f.workers
}

// cached corrects the view likewise, for a snapshot that a worker has just taken.
func (f *fleet) cached(worker, digest string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if m := f.workers[worker]; m != nil {
		m.snapshots = append(slices.Clip(m.snapshots), digest)
	}
}

// awaitWorker waits until any worker has been heard.
func (f *fleet) awaitWorker(ctx context.Context) error {
	for impatient := time.After(workerPatience); ; {
		f.mu.Lock()
		heard, changed := len(f.live()) > 0, f.changed
		f.mu.Unlock()
		if heard {
			return nil
		}
		select {
		case <-changed:
		case <-impatient:
			return apierr.Unavailable.New("no worker is running; try again, or ask the operator to look at the worker's log")
		case <-ctx.Done():
			return ctx.Err()
		}
	}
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
