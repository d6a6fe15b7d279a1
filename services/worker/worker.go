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
	"os"
	"path/filepath"
	"runtime/debug"
	"sync"

	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/guestkit"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/origin"
	"github.com/airlock/airlock/pkg/relay"
)

type worker struct {
	config  config
	host    *machine.Host
	origins *origin.Store
	pools   *pools
	bus     *bus.Bus
	egress  *egressLine
	// life ends when the worker is told to stop. Work does not end with its order.
	life     context.Context
	reportUp daemon.Nudge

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
	identity, err := mtls.FromEnv()
	if err != nil {
		return err
	}
	listener, err := daemon.Listen(ctx, config.listen)
	if err != nil {
		return err
	}
	defer listener.Close()
	if config.address == "" {
		config.address = listener.Addr().String()
	}
	w := &worker{config: config, life: ctx, reportUp: daemon.NewNudge(), sandboxes: map[string]*sandbox{}, finished: map[placement]tombstone{}}
	w.egress = &egressLine{path: config.egressSocket, wanted: map[string]*served{}}
	if err := w.openHost(ctx, os.Stderr); err != nil {
		return err
	}
	defer w.host.Close()
	if w.bus, err = bus.Connect(config.natsURL, "worker "+config.name); err != nil {
		return err
	}
	defer w.bus.Close()
	w.pools = newPools(w.origins, config.capacity.MemoryMib, w.reportUp)
	if err := w.adopt(); err != nil {
		return err
	}
	if err := errors.Join(w.bus.OnOrder(config.name, w.obey), w.bus.OnRollCall(w.reportUp.Send)); err != nil {
		return err
	}

	var loops sync.WaitGroup
	defer loops.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	loops.Go(func() { w.pools.run(ctx) })
	loops.Go(func() { w.egress.keepUp(ctx) })
	loops.Go(func() { w.reportLoop(ctx) })
	server := identity.NewServer([]mtls.Role{mtls.Gateway}, relay.ServerOption)
	relay.Register(server, w.relay, relay.InSandbox...)
	debug.FreeOSMemory() // Building the initramfs took more than serving ever will.
	slog.Info("serving", "worker", config.name, "address", config.address, "adopted", len(w.sandboxes))
	return daemon.Serve(ctx, server, listener)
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
	w.origins, err = origin.Open(filepath.Join(w.config.dir, "origins"), w.host, kit)
	return err
}

func machinesDir(workerDir string) string { return filepath.Join(workerDir, "machines") }

// DestroyAll ends every VM of the stopped worker whose folder is dir.
func DestroyAll(ctx context.Context, dir string) error {
	host, err := machine.OpenHost(ctx, machinesDir(dir), nil)
	if err != nil {
		return err
	}
	return host.Clear()
}
