package worker

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/origin"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/pkg/shape"
)

const (
	// refillDelay lets a claim's first command go before the refill that it caused.
	refillDelay = 100 * time.Millisecond
	// retryDelay spaces the attempts to fill a pool that has failed.
	retryDelay = 10 * time.Second
	// A pool keeps, within its bounds, as many VMs as were asked for in demandWindow.
	demandWindow = 15 * time.Second
)

// pools keeps warm VMs in the memory that sandboxes leave free. VMs only ever
// leave a pool, so no tenant gets one that another has touched.
type pools struct {
	origins   Origins
	fitness   *fitness
	wake      daemon.Nudge
	beatNow   daemon.Nudge
	preparing sync.WaitGroup

	mu sync.Mutex
	// freeMiB is the capacity less that of sandboxes and warm VMs. It is negative
	// until the warm VMs that must give way have gone.
	freeMiB int32
	pools   map[shape.Shape]*pool
}

// bounds are the least and the most that a pool keeps, and of what if not of our own template.
type bounds struct {
	least, most int
	stored      *origin.Stored
}

type pool struct {
	bounds
	// asked has the times of the latest creates, oldest first.
	asked   []time.Time
	ready   []VM
	problem string
	retryAt time.Time
	// stopPreparing is set while its origin is being made.
	stopPreparing context.CancelFunc
}

func (p *pool) size() int {
	for len(p.asked) > 0 && (len(p.asked) > p.most || time.Since(p.asked[0]) > demandWindow) {
		p.asked = p.asked[1:]
	}
	return max(p.least, len(p.asked))
}

func newPools(origins Origins, fitness *fitness, capacityMiB int32, beatNow daemon.Nudge) *pools {
	return &pools{origins: origins, fitness: fitness, wake: daemon.NewNudge(), beatNow: beatNow, freeMiB: capacityMiB,
		pools: map[shape.Shape]*pool{}}
}

// reserve counts a sandbox's memory, and giveBack undoes that.
func (ps *pools) reserve(mib int32) { ps.giveBack(-mib) }

func (ps *pools) giveBack(mib int32) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	ps.freeMiB += mib
	ps.wake.Send()
}

func (ps *pools) setSizes(sizes map[shape.Shape]bounds) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	for sh := range sizes {
		if ps.pools[sh] == nil {
			ps.pools[sh] = new(pool)
		}
	}
	for sh, p := range ps.pools {
		if p.bounds = sizes[sh]; p.most == 0 && p.stopPreparing != nil {
			p.stopPreparing()
		}
	}
	ps.wake.Send()
}

// take returns a paused VM, or nil.
func (ps *pools) take(sh shape.Shape) VM {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	p := ps.pools[sh]
	if p == nil {
		return nil
	}
	p.asked = append(p.asked, time.Now())
	if ps.wake.Send(); len(p.ready) == 0 {
		return nil
	}
	return ps.remove(sh, 0)
}

func (ps *pools) remove(sh shape.Shape, i int) VM {
	p := ps.pools[sh]
	m := p.ready[i]
	p.ready = slices.Delete(p.ready, i, i+1)
	ps.freeMiB += sh.MemoryMiB
	return m
}

// run makes one VM at a time, so that refilling never takes more than a core.
func (ps *pools) run(ctx context.Context) {
	for ctx.Err() == nil {
		ps.trim()
		if sh, ok := ps.neediest(); ok {
			ps.fill(ctx, sh)
			continue
		}
		select {
		case <-ps.wake:
			daemon.Sleep(ctx, refillDelay)
		case <-ctx.Done():
		}
	}
	ps.setSizes(nil)
	ps.preparing.Wait()
	ps.trim()
}

// trim destroys the VMs that have died, are not wanted or must make room.
func (ps *pools) trim() {
	for m := ps.surplus(); m != nil; m = ps.surplus() {
		if err := m.Destroy(); err != nil {
			slog.Error("a pooled VM was not cleaned up", "error", err)
		}
		ps.beatNow.Send()
	}
}

func (ps *pools) surplus() VM {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	maps.DeleteFunc(ps.pools, func(_ shape.Shape, p *pool) bool { return p.most == 0 && len(p.ready) == 0 && p.stopPreparing == nil })
	for sh, p := range ps.pools {
		for i, m := range p.ready {
			if i >= p.size() || ps.freeMiB < 0 || m.Ended() {
				return ps.remove(sh, i)
			}
		}
	}
	return nil
}

// neediest picks the emptiest pool that has room for one more.
func (ps *pools) neediest() (best shape.Shape, found bool) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	for sh, p := range ps.pools {
		wants := len(p.ready) < p.size() && sh.MemoryMiB <= ps.freeMiB && time.Now().After(p.retryAt) && p.stopPreparing == nil
		if wants && (!found || len(p.ready) < len(ps.pools[best].ready)) {
			best, found = sh, true
		}
	}
	return best, found
}

func (ps *pools) fill(ctx context.Context, sh shape.Shape) {
	ps.mu.Lock()
	p := ps.pools[sh] // Only this goroutine deletes pools.
	stored, wanted := p.stored, p.most > 0
	ps.mu.Unlock()
	if !wanted {
		return
	}
	if stored != nil && !ps.origins.Prepared(sh, stored) {
		ps.prepare(ctx, sh, p, stored)
		return
	}
	m, err := ps.warm(ctx, sh, stored)
	defer ps.beatNow.Send()
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if p.note(ctx, sh, err); err == nil {
		p.ready = append(p.ready, m)
		ps.freeMiB -= sh.MemoryMiB
	}
}

func (p *pool) note(ctx context.Context, sh shape.Shape, err error) {
	if p.problem = ""; err == nil {
		return
	}
	if ctx.Err() == nil {
		slog.Error("a pool was not filled", "shape", sh, "error", err)
	}
	p.problem, p.retryAt = rawtext.Encode(apierr.Message(err)), time.Now().Add(retryDelay)
}

// prepare works beside the refills, since a download or a start command may take long.
func (ps *pools) prepare(ctx context.Context, sh shape.Shape, p *pool, stored *origin.Stored) {
	ctx, cancel := context.WithTimeout(ctx, originDeadline)
	ps.mu.Lock()
	defer ps.mu.Unlock()
	p.stopPreparing = cancel
	ps.freeMiB -= sh.MemoryMiB
	ps.preparing.Go(func() {
		defer cancel()
		err := ps.origins.Prepare(ctx, sh, stored)
		defer ps.beatNow.Send()
		defer ps.giveBack(sh.MemoryMiB)
		ps.mu.Lock()
		defer ps.mu.Unlock()
		p.stopPreparing = nil
		p.note(ctx, sh, err)
	})
}

func (ps *pools) warm(ctx context.Context, sh shape.Shape, stored *origin.Stored) (VM, error) {
	bounded, cancel := context.WithTimeout(ctx, startDeadline)
	defer cancel()
	vm, err := ps.origins.Warm(bounded, sh, stored)
	if ctx.Err() == nil {
		ps.fitness.noteStart(err)
	}
	return vm, err
}

func (ps *pools) report() []*fleetv1.Report_Pool {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	var report []*fleetv1.Report_Pool
	for sh, p := range ps.pools {
		problem := p.problem
		if problem == "" && len(p.ready) < p.least && sh.MemoryMiB > ps.freeMiB {
			problem = "the worker has no free memory for more"
		}
		report = append(report, &fleetv1.Report_Pool{Shape: sh.Proto(), Ready: int32(len(p.ready)), Problem: problem})
	}
	return report
}
