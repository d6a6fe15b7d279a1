// Package worker runs one host's VMs and pools. It is the only service that is
// root. It takes orders from the scheduler, reports what it holds, and relays
// the gateway's calls to the guests' agents.
package worker

import (
	"context"
	"crypto/rand"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/grpcmeter"
	"github.com/airlock/airlock/pkg/lease"
)

// Parts are all that a worker acts on.
type Parts struct {
	Host      Host
	Origins   Origins
	Snapshots Snapshots
	Bus       bus.WorkerSide
}

// Worker is a running worker.
type Worker struct {
	config Config
	// incarnation tells this run of the worker from all others.
	incarnation string
	host        Host
	origins     Origins
	snapshots   Snapshots
	pools       *pools
	egress      *egressLine
	fitness     *fitness
	// arriving bounds the replies that guests have begun and not finished.
	arriving *budget.Budget
	// life ends when the worker is told to stop. Work does not end with its order.
	life               context.Context
	quit               context.CancelCauseFunc
	loops              sync.WaitGroup
	lease              lease.Lease
	beatNow, reportNow daemon.Nudge
	// heard is closed, by markHeard, once a scheduler has answered.
	heard     chan struct{}
	markHeard func()
	displaced atomic.Bool
	// leaving is set once it has begun to give up its sandboxes.
	leaving atomic.Bool
	// shortestIdle is the shortest idle rule of its sandboxes, in milliseconds. Zero means unknown.
	shortestIdle atomic.Int64
	// short is set while its VMs hold most of the memory that there really is, and pressed while nearly all.
	short, pressed     atomic.Bool
	pagingOut, tidying sync.Mutex

	mu        sync.Mutex
	sandboxes map[string]*sandbox
	// ended has the sandboxes of which only a disk is left. A later generation may run beside one.
	ended map[Placement]*sandbox
	// finished answers late and repeated orders for placements that are over.
	finished map[Placement]tombstone
}

// Start adopts the host's sandboxes, and runs a worker until ctx ends or the operator removes it.
func Start(ctx context.Context, config Config, parts Parts) (*Worker, error) {
	w := &Worker{
		config:      config,
		incarnation: rand.Text(),
		host:        parts.Host,
		origins:     parts.Origins,
		snapshots:   parts.Snapshots,
		lease:       lease.Lease{Clock: parts.Host.Uptime},
		arriving:    grpcmeter.NewBudget(),
		beatNow:     daemon.NewNudge(),
		reportNow:   daemon.NewNudge(),
		heard:       make(chan struct{}),
		sandboxes:   map[string]*sandbox{},
		ended:       map[Placement]*sandbox{},
		finished:    map[Placement]tombstone{},
	}
	w.life, w.quit = context.WithCancelCause(ctx)
	w.markHeard = sync.OnceFunc(func() { close(w.heard) })
	w.egress = &egressLine{dial: w.host.DialEgress, lease: &w.lease, onChange: w.beatNow.Send,
		wanted: map[string]*served{}}
	w.origins.LendNetwork(w.egress.lend)
	w.fitness = &fitness{origins: w.origins, onChange: w.beatNow.Send, testNow: daemon.NewNudge()}
	w.pools = newPools(w.origins, w.fitness, config.Capacity.MemoryMib, w.beatNow)
	if err := w.join(parts.Bus); err != nil {
		w.quit(nil)
		return nil, err
	}
	reporter := bus.Reporter{BeatNow: w.beatNow, ReportNow: w.reportNow, Describe: w.describe, Obey: w.heed}
	w.loops.Go(func() { reporter.Run(w.life, parts.Bus) })
	w.loops.Go(func() { w.pools.run(w.life) })
	w.loops.Go(func() { w.egress.keepUp(w.life) })
	w.loops.Go(func() { w.fitness.run(w.life) })
	if config.realMemoryBytes() > 0 {
		w.loops.Go(w.watchMemory)
	}
	return w, nil
}

// join takes orders only once it knows the sandboxes that they may be for.
func (w *Worker) join(b bus.WorkerSide) error {
	if err := w.adopt(); err != nil {
		return err
	}
	if err := b.OnOrder(w.config.Name, w.obey); err != nil {
		return err
	}
	return b.OnRollCall(w.reportNow.Send)
}

// Wait returns once the worker has stopped. That is an error only if the operator removed it.
func (w *Worker) Wait() error {
	w.loops.Wait()
	if cause := context.Cause(w.life); errors.Is(cause, errRemoved) {
		return cause
	}
	return nil
}
