package main

import (
	"context"
	"errors"
	"io/fs"
	"math"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/daemon"
)

// scaled is a count that follows -n, and is the full one by default.
func (b *bench) scaled(full int) int { return max(10, full*b.samples/defaultSamples) }

// each does something to all sandboxes, two at a time.
func each(all []*airlockv1.Sandbox, do func(*airlockv1.Sandbox) error) error {
	var group errgroup.Group
	group.SetLimit(2)
	for _, sb := range all {
		if sb != nil {
			group.Go(func() error { return do(sb) })
		}
	}
	return group.Wait()
}

// burst asks for a whole pool at once.
func (b *bench) burst(ctx context.Context) error {
	const one, whole = "create in a burst", "the whole burst"
	made, got, docker := make([]*airlockv1.Sandbox, b.scaled(100)), new(samples), b.dockerRun(ctx)
	misses := 0.0
	for range 3 {
		if err := b.stack.FillPool(ctx, int32(len(made))); err != nil {
			return err
		}
		for i := 0; i < blockSize && docker != nil; i++ {
			start := time.Now()
			got.note(dockerRun+", beside that pool", start, docker())
		}
		var all sync.WaitGroup
		start := time.Now()
		for i := range made {
			all.Go(func() {
				var err error
				made[i], err = b.create(ctx)
				got.note(one, start, err)
			})
		}
		all.Wait()
		got.note(whole, start, nil)
		for _, sb := range made {
			if !sb.GetPoolHit() {
				misses++
			}
		}
		if err := each(made, func(sb *airlockv1.Sandbox) error {
			return errors.Join(runTrue(ctx, b.stack.Client, sb.Id), b.remove(ctx, sb))
		}); err != nil {
			return err
		}
	}
	of := b.report.addAll(got, one, whole, dockerRun+", beside that pool")
	b.report.atMost("burst: failures and pool misses", misses, 0)
	b.report.atMost("burst: until all are answered / docker run", of[whole].P50/of[dockerRun+", beside that pool"].P50, 2)
	return nil
}

// holdings are what the stack has at rest.
type holdings struct{ heapMiB, descriptors, goroutines, diskMiB float64 }

// atRest takes the least of each over a time in which the collector runs, since garbage is not held.
func (b *bench) atRest(ctx context.Context) (least holdings, err error) {
	if err := b.stack.FillPool(ctx, poolSize); err != nil {
		return least, err
	}
	const heap, descriptors, goroutines = "go_memstats_heap_alloc_bytes", "process_open_fds", "go_goroutines"
	least = holdings{math.Inf(1), math.Inf(1), math.Inf(1), 0}
	for range 300 {
		now, err := gauges(ctx, heap, descriptors, goroutines)
		if daemon.Sleep(ctx, 50*time.Millisecond); err != nil {
			return least, err
		}
		least = holdings{min(least.heapMiB, now[heap]/mib), min(least.descriptors, now[descriptors]), min(least.goroutines, now[goroutines]), 0}
	}
	return least, filepath.WalkDir(b.stack.Home+"/worker", func(_ string, d fs.DirEntry, err error) error {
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
}

// soak has two callers go as fast as they can, so nearly all are pool misses.
func (b *bench) soak(ctx context.Context) error {
	run := func(n int) *samples {
		got := new(samples)
		_ = each(slices.Repeat([]*airlockv1.Sandbox{{}}, n), func(*airlockv1.Sandbox) error { b.cycle(ctx, got); return nil })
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
	return nil
}

// use is the resident memory and the CPU time of some processes.
func use(processes []*confine.Process) (residentMiB, seconds float64, err error) {
	for _, p := range processes {
		proc, err := procfs.NewProc(p.PID())
		if err != nil {
			return 0, 0, err
		}
		status, err1 := proc.NewStatus()
		stat, err2 := proc.Stat()
		if err := errors.Join(err1, err2); err != nil {
			return 0, 0, err
		}
		residentMiB, seconds = residentMiB+float64(status.RssAnon)/mib, seconds+stat.CPUTime()
	}
	return residentMiB, seconds, nil
}

// load is the share of a core that each group of processes takes over half a minute, in percent.
func load(ctx context.Context, groups ...[]*confine.Process) (percent []float64, err error) {
	const window = 30 * time.Second
	percent = make([]float64, len(groups))
	for _, sign := range []float64{-1, 1} {
		for i, group := range groups {
			_, seconds, failed := use(group)
			percent[i], err = percent[i]+sign*100*seconds/window.Seconds(), errors.Join(err, failed)
		}
		if sign < 0 {
			daemon.Sleep(ctx, window)
		}
	}
	return percent, err
}

// idle measures what many sandboxes cost the services, running and then paused.
func (b *bench) idle(ctx context.Context) error {
	var ours, vmms []*confine.Process
	for _, name := range services {
		p, err := b.stack.Service(name)
		if ours = append(ours, p); err != nil {
			return err
		}
	}
	err := b.stack.FillPool(ctx, 0)
	empty, err1 := load(ctx, ours)
	before, _, err2 := use(ours)
	if err := errors.Join(err, err1, err2); err != nil {
		return err
	}
	all := make([]*airlockv1.Sandbox, b.scaled(200))
	for i := range all {
		if all[i], err = b.create(ctx); err != nil {
			return err
		}
		vmm, err := b.stack.VMM(all[i].Id)
		if vmms = append(vmms, vmm); err != nil || runTrue(ctx, b.stack.Client, all[i].Id) != nil {
			return errors.Join(errors.New("a sandbox did not run true"), err)
		}
	}
	after, _, err1 := use(ours)
	theirs, _, err2 := use(vmms)
	err = each(all, func(sb *airlockv1.Sandbox) error {
		return failure(b.stack.Client.PauseSandbox(ctx, &airlockv1.PauseSandboxRequest{Id: sb.Id}))
	})
	paused, err3 := load(ctx, ours, vmms)
	if err := errors.Join(err, err1, err2, err3); err != nil {
		return err
	}
	n := float64(len(all))
	b.report.add("idle: private memory of a VMM and its guest", "MiB", []float64{theirs / n})
	b.report.atMost("idle: the services' memory per sandbox, MiB", (after-before)/n, 2)
	b.report.atMost("paused: all VMMs' CPU, % of a core", paused[1], 1)
	b.report.atMost("paused: the services' CPU beyond that with none, % of a core", paused[0]-empty[0], 1)
	return each(all, func(sb *airlockv1.Sandbox) error { return b.remove(ctx, sb) })
}
