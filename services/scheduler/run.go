package scheduler

import (
	"context"
	"crypto/rand"
	"strings"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/objects"
	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/services/scheduler/internal/sandboxes"
)

// callers names who may call the services that are not for gateways.
var callers = mtls.Callers{
	fleetv1.EgressLogService_ServiceDesc.ServiceName: {mtls.Egress},
	fleetv1.AskService_ServiceDesc.ServiceName:       {mtls.Egress},
	fleetv1.IdentityService_ServiceDesc.ServiceName:  {mtls.Gateway, mtls.Broker, mtls.Worker, mtls.Egress, mtls.Builder},
	fleetv1.BuilderService_ServiceDesc.ServiceName:   {mtls.Builder},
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
	s, err := Start(ctx, env.Config, Connections{Postgres: postgres, Bus: nats, Store: store})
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
	daemon.Ready("address", listener.Addr())
	return daemon.Serve(ctx, s.newServer(identity), listener)
}

func (s *Scheduler) newServer(identity *mtls.Identity) *grpc.Server {
	server := identity.NewServer(callers,
		grpc.ChainUnaryInterceptor(record.HideCauses), grpc.ChainStreamInterceptor(record.HideStreamCauses))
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
