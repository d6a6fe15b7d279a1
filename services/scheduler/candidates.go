package scheduler

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/template"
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
	hasRoom   bool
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

// sampleSize is how many workers of a large fleet are compared, so that a choice
// costs the same in any fleet, and schedulers seldom make the same one.
const sampleSize = 32

// candidates ranks the workers, or says why none could ever do. It does not wait.
func (f *fleet) candidates(n need) ([]candidate, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if n.image != nil {
		// A large disk was accepted once, so now only what it holds must fit.
		n.shape.DiskMiB = min(n.shape.DiskMiB, max(shape.Default.DiskMiB, int32(n.image.SizeBytes>>20)))
	}
	if len(f.all) > 2*sampleSize {
		if ranked, _ := n.rank(f.sample(n)); len(ranked) > 0 && ranked[0].hasRoom {
			return ranked, nil
		}
	}
	if !slices.ContainsFunc(f.all, (*member).known) {
		return nil, errNoWorker
	}
	ranked, incompatible := n.rank(f.all)
	if ranked == nil {
		return nil, cmp.Or(incompatible, f.whyNone(n))
	}
	return ranked, nil
}

// sample always has the workers that hold the sandbox or its snapshot.
func (f *fleet) sample(n need) (some []*member) {
	for i := 0; n.image != nil && i < len(f.all); i++ {
		if m := f.all[i]; m.name == n.staysOn || len(some) < sampleSize && m.snapshots[n.image.Digest] {
			some = append(some, m)
		}
	}
	for range sampleSize {
		if m := f.all[rand.N(len(f.all))]; !slices.Contains(some, m) {
			some = append(some, m)
		}
	}
	return some
}

func (m *member) canStart(name string) bool {
	return slices.Contains(m.beat.Templates, name) || template.IsDigest(name) && m.beat.BaseSum != ""
}

var errOldWorkers = apierr.WrongState.New("no worker runs a release that has templates; ask the operator to upgrade one")

func (n need) mayUse(m *member) bool { return m.known() && (!m.closed || m.name == n.staysOn) }

func (n need) rank(members []*member) (ranked []candidate, incompatible error) {
	var saved *snapshotv1.Platform
	if n.image != nil {
		saved = platformOf(*n.image)
	}
	view, beats := make([]placement.Worker, 0, len(members)), make(map[string]*fleetv1.Report, len(members))
	for _, m := range members {
		if !n.mayUse(m) {
			continue
		}
		w := placement.Worker{
			Name: m.name, Used: m.used, LargestDiskMiB: m.beat.Capacity.GetDiskMib(), Holds: m.name == n.staysOn,
			Capacity:  m.capacity(),
			HasOrigin: slices.ContainsFunc(m.beat.Origins, func(o *fleetv1.Shape) bool { return shape.FromProto(o) == n.shape }),
			Suspect:   m.missed || time.Since(m.heard) > 2*bus.BeatInterval,
		}
		if n.image == nil {
			w.CanStart, w.HasWarmVM = m.canStart(n.shape.Template), m.warm[n.shape] > 0
		} else if err := snapshot.CheckPlatform(saved, m.beat.Platform); err == nil || n.fromDisk {
			w.CanStart, w.HasSnapshot = true, m.snapshots[n.image.Digest]
		} else {
			incompatible = err
		}
		view, beats[m.name] = append(view, w), m.beat
	}
	for _, w := range placement.Rank(view, n.shape) {
		ranked = append(ranked, candidate{w.Name, beats[w.Name].Vmm, beats[w.Name].Emulated, w.HasRoom(n.shape)})
	}
	return ranked, incompatible
}

// canPlace reports whether some worker seems to have room now, and the fleet as a
// whole for what is promised besides.
func (f *fleet) canPlace(n need, promised placement.Resources) error {
	short := promised.With(n.shape)
	f.eachLive(func(m *member) {
		if n.mayUse(m) {
			short = short.Less(m.capacity().Less(m.used))
		}
	})
	ranked, err := f.candidates(n)
	fits := short == placement.Resources{} && slices.ContainsFunc(ranked, func(c candidate) bool { return c.hasRoom })
	if errors.Is(err, errNoWorker) || err == nil && !fits {
		return errNoRoom(n.shape)
	}
	return err
}

func (f *fleet) whyNone(n need) error {
	var able bool
	var open, cpus, memory, disk int32
	for _, m := range f.all {
		if c := m.beat.Capacity; n.mayUse(m) {
			able = able || m.canStart(n.shape.Template)
			open, cpus, memory, disk = open+1, max(cpus, c.GetCpus()), max(memory, c.GetMemoryMib()), max(disk, c.GetDiskMib())
		}
	}
	if open == 0 {
		return apierr.NoCapacity.New("every worker is closed to new sandboxes; try again later")
	}
	if n.image == nil && !able {
		return errOldWorkers
	}
	if disk == 0 {
		return apierr.NoCapacity.New("every worker's disk is nearly full; delete a sandbox, or ask the operator to free space")
	}
	return apierr.Invalid.New("no worker is large enough for %s; the largest offer %d vCPUs, %d MiB of memory and %d MiB of disk", n.shape, cpus, memory, disk)
}
