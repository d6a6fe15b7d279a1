package scheduler

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/placement"
)

const (
	// silence is how long after its last heartbeat a worker is still offered work.
	silence = 5 * bus.BeatInterval
	// workerPatience is how long a call waits for a worker that may be restarting.
	workerPatience = 10 * time.Second
)

// fleet is this scheduler's view of the workers: what their heartbeats say, and
// what the record said a moment ago.
type fleet struct {
	mu      sync.Mutex
	workers map[string]*member
	// all has the same members, for sampling.
	all     []*member
	changed chan struct{}
}

type member struct {
	name      string
	beat      *fleetv1.Report
	heard     time.Time
	missed    bool
	warm      map[shape.Shape]int32
	snapshots map[string]bool

	// These come from the record, once it has a row.
	recorded, closed bool
	used             placement.Resources
}

func (m *member) live() bool { return m != nil && time.Since(m.heard) <= silence }

func (m *member) capacity() placement.Resources {
	c := m.beat.Capacity
	return placement.Resources{CPUs: c.GetCpus(), MemoryMiB: c.GetMemoryMib(), Sandboxes: c.GetSandboxes()}
}

func newFleet() *fleet { return &fleet{workers: map[string]*member{}, changed: make(chan struct{})} }

// with runs change on a worker's member, if there is one.
func (f *fleet) with(worker string, change func(*member)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if m := f.workers[worker]; m != nil {
		change(m)
	}
}

// announce needs f.mu.
func (f *fleet) announce() {
	close(f.changed)
	f.changed = make(chan struct{})
}

func (f *fleet) hearBeat(beat *fleetv1.Report) {
	warm := map[shape.Shape]int32{}
	for _, p := range beat.Pools {
		warm[shape.FromProto(p.Shape)] = p.Ready
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	m := f.workers[beat.Worker]
	if m == nil {
		m = &member{name: beat.Worker, snapshots: map[string]bool{}}
		f.workers[m.name], f.all = m, append(f.all, m)
	}
	if !m.live() {
		f.announce()
	}
	if m.beat, m.heard, m.missed, m.warm = beat, time.Now(), false, warm; beat.HasSnapshots {
		clear(m.snapshots)
		for _, digest := range beat.Snapshots {
			m.snapshots[digest] = true
		}
	}
}

// learn takes in rows of the record.
func (f *fleet) learn(rows ...db.WorkerListLoadsRow) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, row := range rows {
		if m := f.workers[row.Name]; m != nil {
			if !m.recorded {
				f.announce()
			}
			m.recorded, m.closed = true, row.Closed
			m.used = placement.Resources{CPUs: row.UsedCpus, MemoryMiB: row.UsedMemoryMib, Sandboxes: row.UsedSandboxes}
		}
	}
}

// forget drops the workers that have been silent for so long.
func (f *fleet) forget(after time.Duration) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.all = slices.DeleteFunc(f.all, func(m *member) bool {
		gone := time.Since(m.heard) > max(after, silence)
		if gone {
			delete(f.workers, m.name)
		}
		return gone
	})
}

// placed corrects the view until it is next read from the record.
func (f *fleet) placed(worker string, n need) {
	f.with(worker, func(m *member) {
		if worker == n.staysOn {
			return
		}
		if m.used = m.used.With(n.shape); n.image == nil {
			m.warm[n.shape] = max(0, m.warm[n.shape]-1)
		}
	})
}

// cached corrects it likewise, for a snapshot that a worker has just taken.
func (f *fleet) cached(worker, digest string) {
	f.with(worker, func(m *member) { m.snapshots[digest] = true })
}

// missed notes an order that reached no one.
func (f *fleet) missed(worker string) { f.with(worker, func(m *member) { m.missed = true }) }

// silentFor is endless for a worker that is not in the view.
func (f *fleet) silentFor(worker string) time.Duration {
	d := time.Duration(math.MaxInt64)
	f.with(worker, func(m *member) { d = time.Since(m.heard) })
	return d
}

func (f *fleet) hears(worker string) bool { return f.silentFor(worker) <= silence }

// lastBeat is nil for a worker that is silent. It must not be changed.
func (f *fleet) lastBeat(worker string) (beat *fleetv1.Report, snapshots int) {
	f.with(worker, func(m *member) {
		if m.live() {
			beat, snapshots = m.beat, len(m.snapshots)
		}
	})
	return beat, snapshots
}

func (f *fleet) size() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(f.all)
}

// eachLive calls visit for every worker that is heard.
func (f *fleet) eachLive(visit func(*member)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, m := range f.all {
		if m.live() {
			visit(m)
		}
	}
}

// awaitWorker waits until any worker has been heard.
func (f *fleet) awaitWorker(ctx context.Context) error {
	for impatient := time.After(workerPatience); ; {
		f.mu.Lock()
		heard, changed := slices.ContainsFunc(f.all, (*member).known), f.changed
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

func (m *member) known() bool { return m.recorded && m.live() }

// poolState sums a pool over the fleet.
func (f *fleet) poolState(sh shape.Shape) (ready int32, problem string) {
	f.eachLive(func(m *member) {
		ready += m.warm[sh]
		for _, p := range m.beat.Pools {
			if p.Problem != "" && shape.FromProto(p.Shape) == sh {
				problem = max(problem, m.name+": "+p.Problem)
			}
		}
	})
	return ready, problem
}
