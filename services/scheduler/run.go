package scheduler

import (
	"context"
	"crypto/rand"
	"log/slog"
	"strings"
	"time"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/objects"
	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/services/scheduler/internal/admission"
	"github.com/airlock/airlock/services/scheduler/internal/sandboxes"
)

const healthDeadline = 2 * time.Second

// callers names who may call the services that are not for gateways.
var callers = mtls.Callers{
	fleetv1.EgressLogService_ServiceDesc.ServiceName: {mtls.Egress},
	fleetv1.AskService_ServiceDesc.ServiceName:       {mtls.Egress},
	fleetv1.IdentityService_ServiceDesc.ServiceName:  {mtls.Gateway, mtls.Broker, mtls.Worker, mtls.Egress, mtls.Builder},
	fleetv1.BuilderService_ServiceDesc.ServiceName:   {mtls.Builder},
	fleetv1.HostService_ServiceDesc.ServiceName:      {mtls.Worker},
}

// Run serves until ctx ends, as the environment says.
func Run(ctx context.Context) error {
	env, err := readEnvironment()
	if err != nil {
		return err
	}
	store, err := objects.Open(ctx, env.blobURL)
	if err != nil {
		return err
	}
	identity, err := issueOwnIdentity(ctx, env.Config)
	if err != nil {
		return err
	}
	postgres, err := record.Open(ctx, env.databaseURL)
	if err != nil {
		return err
	}
	defer postgres.Close()
	if err := Migrate(ctx, postgres); err != nil {
		return err
	}
	nats, err := bus.Connect(env.natsURL, identity)
	if err != nil {
		return err
	}
	defer nats.Close()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	to := Connections{Postgres: postgres, Bus: nats, Store: store}
	if env.brokers == "" {
		slog.Warn("AIRLOCK_BROKER_ADDRESS is not set, so templates' disks and uploads are stored unencrypted")
	} else {
		broker, err := identity.Dial(env.brokers, mtls.Broker)
		if err != nil {
			return err
		}
		defer broker.Close()
		to.Broker = fleetv1.NewTemplateKeyServiceClient(broker)
	}
	s, err := Start(ctx, env.Config, to)
	if err != nil {
		return err
	}
	defer s.Close()
	defer stop() // Close waits for the chores' connections.
	s.view.OfferMetrics()
	sandboxes.OfferMetrics(s.db.Logs)

	// Listening comes last, so that gateways turn to other schedulers until now.
	listener, err := daemon.Listen(ctx, env.listen)
	if err != nil {
		return err
	}
	if env.joinListen != "" {
		if err := admission.Start(ctx, env.joinListen, identity, s.workers.Identities); err != nil {
			return err
		}
	}
	daemon.CheckHealthWith(func() string {
		if nats.Ping(healthDeadline) != nil {
			return "NATS does not answer"
		}
		return record.Problem(ctx, postgres)
	})
	daemon.Ready("address", listener.Addr())
	return daemon.Serve(ctx, s.newServer(identity), listener)
}

func (s *Scheduler) newServer(identity *mtls.Identity) *grpc.Server {
	// Not on the pool of logs, whose flood would then hold up workers' writes.
	removed := mtls.Removed(s.db.Tenants.WorkerIsRemoved)
	server := identity.NewServer(callers,
		grpc.ChainUnaryInterceptor(record.HideCauses, removed.Unary),
		grpc.ChainStreamInterceptor(record.HideStreamCauses, removed.Stream))
	s.Register(server)
	return server
}

func issueOwnIdentity(ctx context.Context, c Config) (*mtls.Identity, error) {
	name := strings.ToLower(rand.Text())
	identity, err := c.Authority.Identity(mtls.Scheduler, name, c.IdentityLife)
	if err != nil {
		return nil, err
	}
	go identity.KeepFresh(ctx, func(context.Context) ([]byte, error) {
		return c.Authority.Issue(mtls.Scheduler, name, c.IdentityLife)
	})
	return identity, nil
}
