// Package placement chooses workers. It does no I/O: a view of the fleet goes
// in, and an order of preference comes out. The view may be stale, so it is the
// database that has the last word on capacity.
package placement

import (
	"cmp"
	"slices"

	"github.com/airlock/airlock/pkg/shape"
)

// Resources is an amount of capacity.
type Resources struct{ CPUs, MemoryMiB, Sandboxes int32 }

// With returns r after adding a sandbox.
func (r Resources) With(s shape.Shape) Resources {
	return Resources{r.CPUs + s.CPUs, r.MemoryMiB + s.MemoryMiB, r.Sandboxes + 1}
}

// Less returns what is left of r, and never less than nothing.
func (r Resources) Less(other Resources) Resources {
	return Resources{max(0, r.CPUs-other.CPUs), max(0, r.MemoryMiB-other.MemoryMiB), max(0, r.Sandboxes-other.Sandboxes)}
}

func (r Resources) within(limit Resources) bool {
	return r.CPUs <= limit.CPUs && r.MemoryMiB <= limit.MemoryMiB && r.Sandboxes <= limit.Sandboxes
}

// Worker is what is known of one worker, with regard to one shape.
type Worker struct {
	Name           string
	Capacity, Used Resources
	// LargestDiskMiB is the most that one more sandbox may have.
	LargestDiskMiB int32
	// RealMemoryMiB, if set, is likewise the most memory. The worker hands out more than it has.
	RealMemoryMiB int32
	// DiskHeldMiB is what its sandboxes really hold of its disk, and DiskFreeMiB what is left for them.
	DiskHeldMiB, DiskFreeMiB int64
	// CanStart says that it has the template, or can run the snapshot.
	CanStart               bool
	HasOrigin              bool
	HasWarmVM, HasSnapshot bool
	// Holds says that the sandbox has its room there already.
	Holds bool
	// Suspect says that it has missed a heartbeat or an order.
	Suspect bool
}

// CouldHold reports whether the worker could run the shape if it were empty.
func (w Worker) CouldHold(s shape.Shape) bool {
	fits := w.RealMemoryMiB == 0 || s.MemoryMiB <= w.RealMemoryMiB
	return w.CanStart && fits && s.DiskMiB <= w.LargestDiskMiB && Resources{}.With(s).within(w.Capacity)
}

// HasRoom reports whether the worker seems able to take the shape now.
func (w Worker) HasRoom(s shape.Shape) bool {
	return w.CouldHold(s) && (w.Holds || w.Used.With(s).within(w.Capacity))
}

// crowded is the share of a worker's disk from which it comes after others, whatever it has at hand.
const crowded = 0.9

func (w Worker) diskLoad() float64 {
	return float64(w.DiskHeldMiB) / float64(max(1, w.DiskHeldMiB+w.DiskFreeMiB))
}

// load is that of memory or of the disk, whichever is fuller.
func (w Worker) load() float64 {
	return max(float64(w.Used.MemoryMiB)/float64(w.Capacity.MemoryMiB), w.diskLoad())
}

// Rank lists the workers that could hold the shape, best first: the one that holds
// it, then with room, then with a disk that is not crowded, then with its snapshot or a warm VM,
// then with an origin, then the least loaded. Those that seem full or away come last,
// since that may have changed.
func Rank(fleet []Worker, s shape.Shape) []Worker {
	ranked := slices.DeleteFunc(slices.Clone(fleet), func(w Worker) bool { return !w.CouldHold(s) })
	slices.SortFunc(ranked, func(a, b Worker) int {
		return cmp.Or(
			trueFirst(a.Holds, b.Holds),
			trueFirst(!a.Suspect, !b.Suspect),
			trueFirst(a.HasRoom(s), b.HasRoom(s)),
			trueFirst(a.diskLoad() < crowded, b.diskLoad() < crowded),
			trueFirst(a.HasSnapshot, b.HasSnapshot),
			trueFirst(a.HasWarmVM, b.HasWarmVM),
			trueFirst(a.HasOrigin, b.HasOrigin),
			cmp.Compare(a.load(), b.load()),
			cmp.Compare(a.Name, b.Name),
		)
	})
	// One try is cheap beside a download, and a suspend has just made room there.
	worthATry := func(w Worker) bool { return w.HasSnapshot && !w.Suspect && w.diskLoad() < crowded || w.Holds }
	if i := slices.IndexFunc(ranked, worthATry); i > 0 {
		best := ranked[i]
		ranked = slices.Insert(slices.Delete(ranked, i, i+1), 0, best)
	}
	return ranked
}

func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	default:
		return 1
	}
}
