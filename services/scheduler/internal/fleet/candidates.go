package fleet

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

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

// sampleSize is how many workers of a large fleet are compared, so that a choice
// costs the same in any fleet, and schedulers seldom make the same one.
const sampleSize = 32

var (
	// ErrNoWorker means that none has been heard yet. AwaitWorker waits for one.
	ErrNoWorker = errors.New("no worker has been heard")
	// ErrOldWorkers is for a template that no worker is new enough to start.
	ErrOldWorkers = apierr.WrongState.New("no worker runs a release that has templates; ask the operator to upgrade one")
	errNoVolumes  = apierr.WrongState.New("no worker that could take the sandbox runs a release that has volumes; " +
		"ask the operator to upgrade one")
	// errUnfit keeps a worker's own words for operators.
	errUnfit = apierr.NoCapacity.New("no worker that could take the sandbox is fit to start it; " +
		"try again later, or ask the operator what `airlock worker ls` says")
)

// ErrNoRoom is the error for a fleet that is full.
func ErrNoRoom(sh shape.Shape) error {
	return apierr.NoCapacity.New("no worker has room for %d vCPUs and %d MiB of memory; "+
		"suspend or delete a sandbox, ask for a smaller one, or try again later", sh.CPUs, sh.MemoryMiB)
}

// Need is what a worker must be able to hold.
type Need struct {
	Shape shape.Shape
	// Capture is what the sandbox starts from, if not from its template.
	Capture *db.Capture
	// FromDisk gives up the capture's memory, so any platform will do.
	FromDisk bool
	// Grows is set if the disk is to be larger than the sandbox's or the snapshot's has been.
	Grows bool
	// Volumes is set if it is to have any. Those of a capture count anyway.
	Volumes bool
	// StaysOn is the worker on which the sandbox has room already.
	StaysOn string
	// SharedOn is the only worker that has the capture, which is not stored yet.
	SharedOn string
	// Avoid lists the workers on which this start has failed.
	Avoid []string

	// evenUnfit asks what would do once every worker is fit again.
	evenUnfit bool
}

// Candidate is a worker that could hold a sandbox.
type Candidate struct {
	Name, VMM string
	Emulated  bool
	// HasRoom is what the view says. The database has the last word.
	HasRoom bool
}

// PlatformOf is what a capture's memory is bound to.
func PlatformOf(capture db.Capture) *snapshotv1.Platform {
	platform := new(snapshotv1.Platform)
	_ = proto.Unmarshal(capture.Platform, platform) // An empty one fits no worker.
	return platform
}

// AwaitCandidates is Candidates, with patience for a worker that is starting.
func (v *View) AwaitCandidates(ctx context.Context, n Need) ([]Candidate, error) {
	for {
		ranked, err := v.Candidates(n)
		if !errors.Is(err, ErrNoWorker) {
			return ranked, err
		}
		if err := v.AwaitWorker(ctx); err != nil {
			return nil, err
		}
	}
}

// Candidates lists the workers, best first, or says why none would do. It does not wait.
func (v *View) Candidates(n Need) ([]Candidate, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if n.Capture != nil && !n.Grows {
		// A large disk was accepted once, so now only what it holds must fit.
		held := int32(n.Capture.SizeBytes >> 20)
		n.Shape.DiskMiB = min(n.Shape.DiskMiB, max(shape.Default.DiskMiB, held))
	}
	if len(v.all) > 2*sampleSize {
		ranked, _ := n.rank(v.sample(n))
		if len(ranked) > 0 && ranked[0].HasRoom {
			return ranked, nil
		}
	}
	if !slices.ContainsFunc(v.all, (*member).known) {
		return nil, ErrNoWorker
	}
	if ranked, _ := n.rank(v.all); len(ranked) > 0 {
		return ranked, nil
	}
	// Trying again is only worth it if a worker that is unfit would otherwise do.
	n.evenUnfit = true
	ranked, incompatible := n.rank(v.all)
	switch {
	case len(ranked) > 0:
		return nil, errUnfit
	case incompatible != nil:
		return nil, incompatible
	}
	return nil, v.whyNone(n)
}

// sample always has the workers that hold the sandbox or its snapshot.
func (v *View) sample(n Need) []*member {
	var some []*member
	if n.Capture != nil {
		for _, m := range v.all {
			if m.name == n.StaysOn || m.name == n.SharedOn || len(some) < sampleSize && m.snapshots[n.Capture.Digest] {
				some = append(some, m)
			}
		}
	}
	for range sampleSize {
		m := v.all[rand.N(len(v.all))]
		if !slices.Contains(some, m) {
			some = append(some, m)
		}
	}
	return some
}

func (m *member) canStart(name string) bool {
	return slices.Contains(m.beat.Templates, name) || template.IsDigest(name) && m.beat.BaseSum != ""
}

// mayUse lets a sandbox stay on a worker that is draining, but start on none that is unfit.
func (n Need) mayUse(m *member) bool {
	if !m.known() || m.beat.Unfit != "" && !n.evenUnfit || slices.Contains(n.Avoid, m.name) {
		return false
	}
	if n.SharedOn != "" && m.name != n.SharedOn {
		return false
	}
	return !m.closed || m.name == n.StaysOn
}

// rank also gives the reason, if a worker was left out for its platform.
func (n Need) rank(members []*member) (ranked []Candidate, incompatible error) {
	var saved *snapshotv1.Platform
	if n.Capture != nil {
		saved = PlatformOf(*n.Capture)
	}
	workers := make([]placement.Worker, 0, len(members))
	beats := make(map[string]*fleetv1.Report, len(members))
	for _, m := range members {
		if !n.mayUse(m) {
			continue
		}
		w := placement.Worker{
			Name:           m.name,
			Capacity:       m.capacity(),
			Used:           m.used,
			LargestDiskMiB: m.beat.Capacity.GetDiskMib(),
			RealMemoryMiB:  m.beat.Capacity.GetRealMemoryMib(),
			DiskHeldMiB:    m.beat.Capacity.GetDiskHeldMib(),
			DiskFreeMiB:    m.beat.Capacity.GetDiskFreeMib(),
			Holds:          m.name == n.StaysOn,
			Suspect:        m.missed || time.Since(m.heard) > 2*bus.BeatInterval,
			HasOrigin: slices.ContainsFunc(m.beat.Origins, func(origin *fleetv1.Shape) bool {
				return shape.FromProto(origin) == n.Shape
			}),
		}
		if (n.Volumes || n.Capture != nil && n.Capture.Mounts != nil) && !m.beat.HasVolumes {
			incompatible = errNoVolumes
		} else if n.Capture == nil {
			w.CanStart = m.canStart(n.Shape.Template)
			w.HasWarmVM = m.warm[n.Shape] > 0
		} else if err := snapshot.CheckFormat(saved, m.beat.Platform); err != nil {
			incompatible = err
		} else if err := n.checkMemory(saved, m.beat); err != nil {
			incompatible = err
		} else {
			w.CanStart = true
			w.HasSnapshot = m.snapshots[n.Capture.Digest]
		}
		workers = append(workers, w)
		beats[m.name] = m.beat
	}
	for _, w := range placement.Rank(workers, n.Shape) {
		beat := beats[w.Name]
		ranked = append(ranked, Candidate{Name: w.Name, VMM: beat.Vmm, Emulated: beat.Emulated, HasRoom: w.HasRoom(n.Shape)})
	}
	return ranked, incompatible
}

// checkMemory fails if the sandbox needs saved memory that a worker cannot run.
func (n Need) checkMemory(saved *snapshotv1.Platform, beat *fleetv1.Report) error {
	if n.FromDisk {
		return nil
	}
	if n.SharedOn != "" {
		return nil // The parent runs there.
	}
	return snapshot.CheckPlatform(saved, beat.Platform, beat.OtherVmmVersions...)
}

// AllReadFormat reports whether every worker that is heard reads manifests of a format.
func (v *View) AllReadFormat(format int32) bool {
	all := true
	v.eachLive(func(m *member) { all = all && m.beat.GetPlatform().GetManifestFormat() >= format })
	return all
}

// HasQuarantined reports whether a worker that is heard has a VM that the record does not know.
func (v *View) HasQuarantined() (has bool) {
	quarantined := func(s *fleetv1.SandboxStatus) bool { return s.Phase == fleetv1.SandboxStatus_QUARANTINED }
	v.eachLive(func(m *member) { has = has || slices.ContainsFunc(m.beat.GetSandboxes(), quarantined) })
	return has
}

// CheckRoom fails unless some worker seems to have room now, and the fleet as a
// whole has room for what is promised besides.
func (v *View) CheckRoom(n Need, promised placement.Resources) error {
	lacking := promised.With(n.Shape)
	v.eachLive(func(m *member) {
		if n.mayUse(m) {
			lacking = lacking.Less(m.capacity().Less(m.used))
		}
	})
	ranked, err := v.Candidates(n)
	if errors.Is(err, ErrNoWorker) {
		return ErrNoRoom(n.Shape)
	}
	if err != nil {
		return err
	}
	if lacking != (placement.Resources{}) || !slices.ContainsFunc(ranked, func(c Candidate) bool { return c.HasRoom }) {
		return ErrNoRoom(n.Shape)
	}
	return nil
}

// whyNone explains an empty ranking. It needs v.mu.
func (v *View) whyNone(n Need) error {
	var open, able bool
	var cpus, memory, disk int32
	for _, m := range v.all {
		if !n.mayUse(m) {
			continue
		}
		open = true
		able = able || m.canStart(n.Shape.Template)
		cpus = max(cpus, m.beat.Capacity.GetCpus())
		memory = max(memory, cmp.Or(m.beat.Capacity.GetRealMemoryMib(), m.beat.Capacity.GetMemoryMib()))
		disk = max(disk, m.beat.Capacity.GetDiskMib())
	}
	switch {
	case !open:
		return apierr.NoCapacity.New("every worker is closed to new sandboxes; try again later")
	case n.Capture == nil && !able:
		return ErrOldWorkers
	case disk == 0:
		return apierr.NoCapacity.New("every worker's disk is nearly full; delete a sandbox, or ask the operator to free space")
	}
	return apierr.Invalid.New(
		"no worker is large enough for %s; the largest offer %d vCPUs, %d MiB of memory and %d MiB of disk",
		n.Shape, cpus, memory, disk)
}
