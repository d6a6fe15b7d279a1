package placement

import (
	"slices"
	"testing"

	"github.com/airlock/airlock/pkg/shape"
)

func TestRank(t *testing.T) {
	worker := func(name string, usedMiB int32, change func(*Worker)) Worker {
		w := Worker{Name: name, Capacity: Resources{8, 4096, 10}, Used: Resources{MemoryMiB: usedMiB}, LargestDiskMiB: 8192, CanStart: true}
		change(&w)
		return w
	}
	fleet := []Worker{
		worker("no template", 0, func(w *Worker) { w.CanStart = false }),
		worker("too small", 0, func(w *Worker) { w.Capacity.MemoryMiB = 256 }),
		worker("no disk", 0, func(w *Worker) { w.LargestDiskMiB = 0 }),
		worker("warm but full", 4000, func(w *Worker) { w.HasWarmVM = true }),
		worker("no vCPU left", 0, func(w *Worker) { w.Used.CPUs = 8 }),
		worker("snapshot too", 4096, func(w *Worker) { w.HasSnapshot = true }),
		worker("snapshot", 4096, func(w *Worker) { w.HasSnapshot = true }),
		worker("suspect", 0, func(w *Worker) { w.HasWarmVM, w.HasSnapshot, w.Suspect = true, true, true }),
		worker("busy", 2048, func(*Worker) {}),
		worker("idle", 0, func(*Worker) {}),
		worker("origin", 3000, func(w *Worker) { w.HasOrigin = true }),
		worker("warm, just fits", 3584, func(w *Worker) { w.HasWarmVM = true }),
	}
	var got []string
	for _, w := range Rank(fleet, shape.Default) {
		got = append(got, w.Name)
	}
	if want := []string{"snapshot", "warm, just fits", "origin", "idle", "busy", "snapshot too", "warm but full", "no vCPU left", "suspect"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if best := Rank(append(fleet, worker("holds it", 4096, func(w *Worker) { w.Holds = true })), shape.Default)[0]; !best.Holds {
		t.Errorf("%q comes before the worker that holds it", best.Name)
	}
}

func TestWhatSandboxesHoldOfADiskCounts(t *testing.T) {
	worker := func(name string, held, free int64, warm bool) Worker {
		return Worker{
			Name: name, Capacity: Resources{64, 64 << 10, 100}, LargestDiskMiB: 1 << 20, CanStart: true,
			DiskHeldMiB: held, DiskFreeMiB: free, HasWarmVM: warm, HasSnapshot: warm,
		}
	}
	var order []string
	for _, w := range Rank([]Worker{worker("crowded", 95, 5, true), worker("half", 50, 50, false), worker("light", 5, 95, false)}, shape.Default) {
		order = append(order, w.Name)
	}
	if want := []string{"light", "half", "crowded"}; !slices.Equal(order, want) {
		t.Errorf("got %v, want %v", order, want)
	}
}
