package main

import (
	"context"
	"errors"
	"io/fs"
	"math"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/daemon"
)

// holdings are what the stack has at rest.
type holdings struct{ heapMiB, descriptors, goroutines, diskMiB, vms float64 }

// atRest takes the least of each over a time in which the collector runs, since garbage is not held.
func (b *bench) atRest(ctx context.Context) (least holdings, err error) {
	if err := b.stack.FillPool(ctx, poolSize); err != nil {
		return least, err
	}
	const heap, descriptors, goroutines = "go_memstats_heap_alloc_bytes", "process_open_fds", "go_goroutines"
	least = holdings{heapMiB: math.Inf(1), descriptors: math.Inf(1), goroutines: math.Inf(1), vms: float64(len(b.stack.Cgroups().Children()))}
	for range 300 {
		now, err := gauges(ctx, heap, descriptors, goroutines)
		if daemon.Sleep(ctx, 50*time.Millisecond); err != nil {
			return least, err
		}
		least.heapMiB, least.descriptors, least.goroutines = min(least.heapMiB, now[heap]/mib), min(least.descriptors, now[descriptors]), min(least.goroutines, now[goroutines])
	}
	err = filepath.WalkDir(b.stack.Home+"/worker", func(_ string, d fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := d.Info()
		if err == nil {
			st := info.Sys().(*syscall.Stat_t)
			least.diskMiB += float64(st.Blocks) * 512 / mib / float64(st.Nlink)
		}
		return err
	})
	return least, err
}

// soak has two callers go as fast as they can. That outruns the pool, so it compares the misses.
func (b *bench) soak(ctx context.Context) error {
	run := func(n int) *samples {
		got := new(samples)
		_ = each(slices.Repeat([]*airlockv1.Sandbox{{}}, n), func(*airlockv1.Sandbox) error { b.cycle(ctx, time.Now(), false, got); return nil })
		return got
	}
	if err := b.stack.FillPool(ctx, poolSize); err != nil {
		return err
	}
	run(20) // Connections and caches come into being.
	before, err1 := b.atRest(ctx)
	got := run(b.scaled(2000))
	after, err2 := b.atRest(ctx)
	if err := errors.Join(err1, err2); err != nil {
		return err
	}
	times := got.millis[missedAndTrue]
	first := b.report.add("soak: create and first true, first tenth", "ms", times[:len(times)/10])
	b.report.atMost("soak: last tenth / first tenth", b.report.add("soak: create and first true, last tenth", "ms", times[len(times)-len(times)/10:])/first, 1.1)
	b.report.atMost("soak: failures", got.failures(), 0)
	b.report.atMost("soak: growth of the services' heaps, MiB", after.heapMiB-before.heapMiB, 4)
	b.report.atMost("soak: growth of their descriptors", after.descriptors-before.descriptors, 4)
	b.report.atMost("soak: growth of their goroutines", after.goroutines-before.goroutines, 4)
	b.report.atMost("soak: growth of the worker's folder, MiB", after.diskMiB-before.diskMiB, 1)
	b.report.atMost("soak: growth of the number of VMs", after.vms-before.vms, 0)
	return nil
}
