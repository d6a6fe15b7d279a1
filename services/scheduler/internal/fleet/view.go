// Package fleet is one scheduler's side of the workers: what it has heard of them,
// which of them could take a sandbox, and the orders that it sends them.
package fleet

import (
	"cmp"
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/placement"
)

const (
	// silence is how long after its last heartbeat a worker is still offered work.
	silence = 5 * bus.BeatInterval
	// workerPatience is how long a call waits for a worker that may be restarting.
	workerPatience = 10 * time.Second
	// MaxListeningGap is the longest that a check may take, or lie behind the last one,
	// for this scheduler to count as having listened throughout.
	MaxListeningGap = 5 * time.Second
)

// View is what the workers' heartbeats say, and what the record said a moment ago.
// It may be stale, so the database has the last word on every placement.
type View struct {
	mu      sync.Mutex
	workers map[string]*member
	// all has the same members, for sampling.
	all []*member
	// removed has the workers whose heartbeats are no longer believed.
	removed map[string]bool
	// changed is closed, and replaced, when a worker may have become available.
	changed chan struct{}
}

type member struct {
	name      string
	beat      *fleetv1.Report
	heard     time.Time
	warm      map[shape.Shape]int32
	snapshots map[string]bool
	// missed is set if an order has reached no one since its last heartbeat.
	missed bool

	// These come from the record, once it has a row.
	recorded, closed bool
	used             placement.Resources
}

func (m *member) live() bool { return time.Since(m.heard) <= silence }

func (m *member) known() bool { return m.recorded && m.live() }

// open reports whether the worker takes new sandboxes.
func (m *member) open() bool { return m.known() && !m.closed && m.beat.Unfit == "" }

func (m *member) capacity() placement.Resources {
	c := m.beat.Capacity
	return placement.Resources{CPUs: c.GetCpus(), MemoryMiB: c.GetMemoryMib(), Sandboxes: c.GetSandboxes()}
}

// NewView makes a view of no workers.
func NewView() *View {
	return &View{workers: map[string]*member{}, removed: map[string]bool{}, changed: make(chan struct{})}
}

// with calls visit on a worker's member, if there is one.
func (v *View) with(worker string, visit func(*member)) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if m := v.workers[worker]; m != nil {
		visit(m)
	}
}

// eachLive calls visit for every worker that is heard, and has not been removed.
func (v *View) eachLive(visit func(*member)) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, m := range v.all {
		if m.live() && !v.removed[m.name] {
			visit(m)
		}
	}
}

// announce wakes those who wait for a worker. It needs v.mu.
func (v *View) announce() {
	close(v.changed)
	v.changed = make(chan struct{})
}

// NoteBeat takes in a heartbeat.
func (v *View) NoteBeat(beat *fleetv1.Report) {
	warm := map[shape.Shape]int32{}
	for _, p := range beat.Pools {
		warm[shape.FromProto(p.Shape)] = p.Ready
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	m := v.workers[beat.Worker]
	if m == nil {
		m = &member{name: beat.Worker, snapshots: map[string]bool{}}
		v.workers[m.name] = m
		v.all = append(v.all, m)
	}
	if !m.live() {
		v.announce()
	}
	m.beat = beat
	m.heard = time.Now()
	m.missed = false
	m.warm = warm
	if beat.HasSnapshots {
		clear(m.snapshots)
		for _, digest := range beat.Snapshots {
			m.snapshots[digest] = true
		}
	}
}

// NoteLoads takes in rows of the record.
func (v *View) NoteLoads(rows ...db.WorkerListLoadsRow) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, row := range rows {
		if row.Removed {
			v.removed[row.Name] = true
		}
		m := v.workers[row.Name]
		if m == nil {
			continue
		}
		if !m.recorded {
			v.announce()
		}
		m.recorded = true
		m.closed = row.Closed
		m.used = placement.Resources{CPUs: row.UsedCpus, MemoryMiB: row.UsedMemoryMib, Sandboxes: row.UsedSandboxes}
	}
}

// NoteWorker takes in one worker's row.
func (v *View) NoteWorker(w db.Worker) {
	v.NoteLoads(db.WorkerListLoadsRow{
		Name:          w.Name,
		UsedCpus:      w.UsedCpus,
		UsedMemoryMib: w.UsedMemoryMib,
		UsedSandboxes: w.UsedSandboxes,
		Closed:        w.Draining || w.Lost || w.Removed,
		Removed:       w.Removed,
	})
}

// NotePlaced counts a placement, until the loads are next read from the record.
func (v *View) NotePlaced(worker string, n Need) {
	if worker == n.StaysOn {
		return
	}
	v.with(worker, func(m *member) {
		m.used = m.used.With(n.Shape)
		if n.Capture == nil {
			m.warm[n.Shape] = max(0, m.warm[n.Shape]-1)
		}
	})
}

// NoteCached counts a snapshot that a worker has just taken, until its next report.
func (v *View) NoteCached(worker, digest string) {
	v.with(worker, func(m *member) { m.snapshots[digest] = true })
}

// NoteRemoved closes a worker at once.
func (v *View) NoteRemoved(worker string) {
	v.NoteLoads(db.WorkerListLoadsRow{Name: worker, Closed: true, Removed: true})
}

// Forget drops the workers that have been silent for so long.
func (v *View) Forget(after time.Duration) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.all = slices.DeleteFunc(v.all, func(m *member) bool {
		gone := time.Since(m.heard) > max(after, silence)
		if gone {
			delete(v.workers, m.name)
		}
		return gone
	})
}

// SilentFor is the time since a worker's last heartbeat. It is endless for one that is not in the view.
func (v *View) SilentFor(worker string) time.Duration {
	d := time.Duration(math.MaxInt64)
	v.with(worker, func(m *member) { d = time.Since(m.heard) })
	return d
}

// LastBeat gives a worker's heartbeat, which must not be changed, and the number of
// snapshots in its cache. The heartbeat is nil for a worker that is silent.
func (v *View) LastBeat(worker string) (beat *fleetv1.Report, snapshots int) {
	v.with(worker, func(m *member) {
		if m.live() {
			beat = m.beat
			snapshots = len(m.snapshots)
		}
	})
	return beat, snapshots
}

// Incarnation names the run of a worker that was last heard. It is never empty, so that a
// worker that has not been heard corrects it.
func (v *View) Incarnation(worker string) string {
	beat, _ := v.LastBeat(worker)
	return cmp.Or(beat.GetIncarnation(), "unknown")
}

// Unrecorded lists the workers that are heard, and of which the record has said nothing.
func (v *View) Unrecorded() (names []string) {
	v.eachLive(func(m *member) {
		if !m.recorded {
			names = append(names, m.name)
		}
	})
	return names
}

// Size is the number of workers in the view.
func (v *View) Size() int {
	v.mu.Lock()
	defer v.mu.Unlock()
	return len(v.all)
}

// HasOpenBesides reports whether any other worker takes new sandboxes.
func (v *View) HasOpenBesides(worker string) bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	return slices.ContainsFunc(v.all, func(m *member) bool { return m.name != worker && m.open() })
}

// AwaitWorker waits until any worker has been heard.
func (v *View) AwaitWorker(ctx context.Context) error {
	timeout := time.After(workerPatience)
	for {
		v.mu.Lock()
		heard := slices.ContainsFunc(v.all, (*member).known)
		changed := v.changed
		v.mu.Unlock()
		if heard {
			return nil
		}
		select {
		case <-changed:
		case <-timeout:
			return apierr.Unavailable.New("no worker is running; try again, or ask the operator to look at the worker's log")
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// PoolState sums a pool over the fleet.
func (v *View) PoolState(sh shape.Shape) (ready int32, problem string) {
	v.eachLive(func(m *member) {
		ready += m.warm[sh]
		for _, p := range m.beat.Pools {
			if p.Problem != "" && shape.FromProto(p.Shape) == sh {
				problem = max(problem, m.name+": "+p.Problem)
			}
		}
	})
	return ready, problem
}

// Base picks one worker's "base" disk, and always the same while the fleet stays as it is.
// The checksum is empty if no worker has told of one.
func (v *View) Base() (sum, worker string) {
	v.eachLive(func(m *member) {
		own := m.beat.BaseSum
		if snapshot.IsDigest(own) && (sum == "" || own < sum) {
			sum = own
			worker = m.name
		}
	})
	return sum, worker
}
