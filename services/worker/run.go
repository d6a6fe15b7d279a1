package worker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"runtime/debug"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/guestkit"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/objects"
	"github.com/airlock/airlock/pkg/origin"
	"github.com/airlock/airlock/pkg/relay"
	"github.com/airlock/airlock/pkg/view"
	"github.com/airlock/airlock/services/worker/internal/snapshots"
)

// Run serves until it is told to stop, as the environment says.
// Sandboxes keep running for the next worker to adopt, unless it is to drain.
func Run(told context.Context) error { return run(told, false) }

// Drain adopts the host's sandboxes only to give them up, as a worker that was stopping when it died would have.
func Drain(told context.Context) error { return run(told, true) }

func run(told context.Context, onlyDrain bool) error {
	env, err := readEnvironment()
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.WithoutCancel(told))
	defer stop()
	stopsAtOnce := context.AfterFunc(told, stop)
	defer stopsAtOnce()
	identity, err := mtls.FromEnv(ctx, mtls.Worker)
	if err != nil {
		return err
	}
	listener, err := daemon.Listen(ctx, env.listen)
	if err != nil {
		return err
	}
	defer listener.Close()
	if err := env.introduce(identity, listener.Addr()); err != nil {
		return err
	}
	if env.egressIdentity != "" {
		go provideEgressIdentity(ctx, identity, env)
	}
	schedulers, err := identity.Dial(env.schedulers, mtls.Scheduler)
	if err != nil {
		return err
	}
	defer schedulers.Close()
	scheduler := fleetv1.NewHostServiceClient(schedulers)
	store, err := openStore(ctx, env, scheduler)
	if err != nil {
		return err
	}
	broker, err := identity.Dial(env.broker, mtls.Broker)
	if err != nil {
		return err
	}
	defer broker.Close()
	parts, host, err := openHost(ctx, env, store, broker)
	if err != nil {
		return err
	}
	defer host.Close()
	if env.realMemoryBytes() > 0 {
		go host.GuardMemory(ctx, env.realMemoryBytes())
	}
	nats, err := bus.Connect(env.natsURL, identity)
	if err != nil {
		return err
	}
	defer nats.Close()
	parts.Bus = nats

	w, err := Start(ctx, env.Config, parts)
	if err != nil {
		return err
	}
	drain := func() {
		w.leave(scheduler)
		stop()
	}
	if onlyDrain {
		go drain()
	} else if env.drainOnStop && stopsAtOnce() {
		defer context.AfterFunc(told, drain)()
	}
	server := identity.NewServer(relayCallers(), relay.ServerOption)
	relay.Register(server, w.relay, relay.InSandbox...)
	debug.FreeOSMemory() // Building the initramfs took more than serving ever will.
	daemon.CheckHealthWith(w.health)
	daemon.Ready("worker", env.Name, "address", env.Address)
	err = daemon.Serve(w.life, server, listener)
	stop()
	return errors.Join(err, w.Wait())
}

// openHost gives all parts but the bus, and the host that is to be closed after them.
func openHost(
	ctx context.Context, env environment, store objects.Store, broker *grpc.ClientConn,
) (Parts, *machine.Host, error) {
	if err := view.Check(); err != nil {
		return Parts{}, nil, err
	}
	kitConfig, err := guestkit.FromEnv(os.Stderr)
	if err != nil {
		return Parts{}, nil, err
	}
	kit, err := guestkit.Prepare(ctx, kitConfig)
	if err != nil {
		return Parts{}, nil, err
	}
	slog.Info("using " + kit.Why)
	if err := kit.HoldVersions(ctx); err != nil {
		slog.Warn("this version of the VMM was not kept, so keep its programs yourself when you upgrade it", "error", err)
	}
	host, err := machine.OpenHost(ctx, machinesDir(env.dir), kit.Driver)
	if err != nil {
		return Parts{}, nil, fmt.Errorf("take the worker's folder: %w", err)
	}
	host.DiskRate = env.diskRate
	host.FillLimit = env.CacheBytes
	host.StallLimit = env.stallLimit
	origins, err := origin.Open(filepath.Join(env.dir, "origins"), host, kit)
	if err != nil {
		return Parts{}, nil, errors.Join(err, host.Close())
	}
	host.HardwareOf = origins.HardwareOf
	if err := host.SlowAbove(env.realMemoryBytes()); err != nil {
		return Parts{}, nil, errors.Join(err, host.Close())
	}
	cached, err := snapshots.Open(filepath.Join(env.dir, "cache"), env.CacheBytes, host, origins)
	if err != nil {
		return Parts{}, nil, errors.Join(err, host.Close())
	}
	return Parts{
		Host:      linuxHost{machines: host, egressSocket: env.egressSocket},
		Origins:   &linuxOrigins{Store: origins, objects: store, broker: fleetv1.NewTemplateKeyServiceClient(broker)},
		Snapshots: linuxSnapshots{Store: cached, objects: store, broker: fleetv1.NewKeyServiceClient(broker)},
	}, host, nil
}

func machinesDir(workerDir string) string { return filepath.Join(workerDir, "machines") }

// Clear ends the VMs of the stopped worker whose folder is dir, and keeps the disks of those that
// are sandboxes. Unless force is set, it leaves sandboxes' VMs running, and says how many they are.
func Clear(ctx context.Context, dir string, force bool) (left int, err error) {
	host, err := machine.OpenHost(ctx, machinesDir(dir), nil)
	if err != nil {
		return 0, err
	}
	left, err = host.ClearUnkept()
	if !force && (left > 0 || err != nil) {
		return left, errors.Join(err, host.Close())
	}
	return 0, errors.Join(err, host.RetireAll())
}
