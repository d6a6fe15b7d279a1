// Package worker runs one host's VMs and pools. It is the only service that is
// root. It takes orders from the scheduler, reports what it holds, and relays
// the gateway's calls to the guests' agents.
package worker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/singleflight"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/guestkit"
	"github.com/airlock/airlock/pkg/lease"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/objects"
	"github.com/airlock/airlock/pkg/origin"
	"github.com/airlock/airlock/pkg/relay"
	"github.com/airlock/airlock/services/worker/internal/images"
)

type worker struct {
	config  config
	host    *machine.Host
	origins *origin.Store
	pools   *pools
	shelf   *images.Shelf
	store   objects.Store
	broker  fleetv1.KeyServiceClient
	bus     *bus.Bus
	egress  *egressLine
	// life ends when the worker is told to stop. Work does not end with its order.
	life               context.Context
	quit               context.CancelCauseFunc
	lease              lease.Lease
	beatNow, reportNow daemon.Nudge
	// heard is closed, by markHeard, once a scheduler has answered.
	heard      chan struct{}
	markHeard  func()
	displaced  atomic.Bool
	tidying    sync.Mutex
	publishing singleflight.Group

	mu        sync.Mutex
	sandboxes map[string]*sandbox
	// finished answers late and repeated orders for placements that are over.
	finished map[placement]tombstone
}

// Run serves until ctx ends. Sandboxes keep running, for the next worker to adopt.
func Run(ctx context.Context) error {
	config, err := configFromEnv()
	if err != nil {
		return err
	}
	ctx, quit := context.WithCancelCause(ctx)
	defer quit(nil)
	identity, err := mtls.FromEnv(ctx, mtls.Worker)
	if err != nil {
		return err
	}
	listener, err := daemon.Listen(ctx, config.listen)
	if err != nil {
		return err
	}
	defer listener.Close()
	if err := config.introduce(identity, listener.Addr()); err != nil {
		return err
	}
	if config.egressIdentity != "" {
		go provideEgressIdentity(ctx, identity, config)
	}
	w := &worker{
		config: config, life: ctx, quit: quit, beatNow: daemon.NewNudge(), reportNow: daemon.NewNudge(),
		sandboxes: map[string]*sandbox{}, finished: map[placement]tombstone{},
	}
	w.heard = make(chan struct{})
	w.markHeard = sync.OnceFunc(func() { close(w.heard) })
	w.egress = &egressLine{path: config.egressSocket, lease: &w.lease, wanted: map[string]*served{}}
	if w.store, err = objects.Open(ctx, config.blobURL); err != nil {
		return err
	}
	broker, err := identity.Dial(config.broker, mtls.Broker)
	if err != nil {
		return err
	}
	defer broker.Close()
	w.broker = fleetv1.NewKeyServiceClient(broker)
	if err := w.openHost(ctx, os.Stderr); err != nil {
		return err
	}
	defer w.host.Close()
	if w.bus, err = bus.Connect(config.natsURL, identity); err != nil {
		return err
	}
	defer w.bus.Close()
	w.pools = newPools(w.origins, config.capacity.MemoryMib, w.beatNow)
	if err := w.adopt(); err != nil {
		return err
	}
	if err := errors.Join(w.bus.OnOrder(config.name, w.obey), w.bus.OnRollCall(w.reportNow.Send)); err != nil {
		return err
	}

	return w.serve(ctx, identity, listener)
}

func (w *worker) serve(ctx context.Context, identity *mtls.Identity, listener net.Listener) error {
	var loops sync.WaitGroup
	defer loops.Wait()
	defer w.quit(nil)
	loops.Go(func() { w.pools.run(ctx) })
	loops.Go(func() { w.egress.keepUp(ctx) })
	loops.Go(func() {
		bus.Reporter{BeatNow: w.beatNow, ReportNow: w.reportNow, Describe: w.describe, Obey: w.heed}.Run(ctx, w.bus)
	})
	server := identity.NewServer(relayCallers(), relay.ServerOption)
	relay.Register(server, w.relay, relay.InSandbox...)
	debug.FreeOSMemory() // Building the initramfs took more than serving ever will.
	daemon.Ready("worker", w.config.name, "address", w.config.address)
	err := daemon.Serve(ctx, server, listener)
	if errors.Is(context.Cause(ctx), errRemoved) {
		return context.Cause(ctx)
	}
	return err
}

func (w *worker) openHost(ctx context.Context, progress io.Writer) error {
	kitConfig, err := guestkit.FromEnv(progress)
	if err != nil {
		return err
	}
	kit, err := guestkit.Prepare(ctx, kitConfig)
	if err != nil {
		return err
	}
	slog.Info("using " + kit.Why)
	if w.host, err = machine.OpenHost(ctx, machinesDir(w.config.dir), kit.Driver); err != nil {
		return fmt.Errorf("take the worker's folder: %w", err)
	}
	w.host.DiskRate = w.config.diskRate
	if w.origins, err = origin.Open(filepath.Join(w.config.dir, "origins"), w.host, kit); err != nil {
		return err
	}
	w.shelf, err = images.Open(filepath.Join(w.config.dir, "cache"), int64(w.config.cacheMiB)<<20, w.host, w.origins)
	return err
}

func machinesDir(workerDir string) string { return filepath.Join(workerDir, "machines") }

// Clear ends the VMs of the stopped worker whose folder is dir. Unless force is
// set, it leaves those that are sandboxes, and says how many they are.
func Clear(ctx context.Context, dir string, force bool) (left int, err error) {
	host, err := machine.OpenHost(ctx, machinesDir(dir), nil)
	if err != nil {
		return 0, err
	}
	if !force {
		if left, err = host.ClearUnkept(); left > 0 || err != nil {
			return left, errors.Join(err, host.Close())
		}
	}
	return 0, host.Clear()
}
