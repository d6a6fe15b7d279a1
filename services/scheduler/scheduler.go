// Package scheduler owns the record of every sandbox, places each on a worker,
// and reconciles the fleet with the record. Postgres is the truth: every step
// is written there first, and whatever is cut short is finished by the next
// report of the worker concerned.
package scheduler

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/singleflight"
	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/objects"
	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

// scheduler serves gateways, which have authenticated the caller and checked
// each request's fields against the rules in its .proto file.
type scheduler struct {
	airlockv1.UnimplementedSandboxServiceServer
	airlockv1.UnimplementedSnapshotServiceServer
	airlockv1.UnimplementedPoolServiceServer
	airlockv1.UnimplementedEgressServiceServer
	airlockv1.UnimplementedUsageServiceServer
	airlockv1.UnimplementedTokenServiceServer
	airlockv1.UnimplementedAuditServiceServer
	airlockv1.UnimplementedTenantServiceServer
	airlockv1.UnimplementedKeyServiceServer
	airlockv1.UnimplementedWorkerServiceServer
	airlockv1.UnimplementedTemplateServiceServer
	airlockv1.UnimplementedBuildServiceServer
	fleetv1.UnimplementedBuilderServiceServer
	fleetv1.UnimplementedIdentityServiceServer
	fleetv1.UnimplementedEgressLogServiceServer
	fleetv1.UnimplementedDirectoryServiceServer

	config
	postgres *pgxpool.Pool
	db       *db.Queries
	bus      *bus.Bus
	fleet    *fleet
	store    objects.Store
	// life ends with the scheduler. Lifecycle work does not end with its caller.
	life context.Context
	work singleflight.Group
	// logged holds the sandboxes whose egress logs have grown since they were last trimmed.
	logged sync.Map
	// hearing holds a token for each report in hand.
	hearing     chan struct{}
	lastRoots   atomic.Pointer[[][]byte]
	buildQueued daemon.Nudge
	// taking keeps two builders from both seeing room for one more of a tenant's builds.
	taking  sync.Mutex
	uploads uploads
}

// Run serves until ctx ends.
func Run(ctx context.Context) error {
	config, err := configFromEnv()
	if err != nil {
		return err
	}
	store, err := objects.Open(ctx, config.blobURL)
	if err != nil {
		return err
	}
	name := strings.ToLower(rand.Text())
	identity, err := config.authority.Identity(mtls.Scheduler, name, config.identityLife)
	if err != nil {
		return err
	}
	go identity.KeepFresh(ctx, func(context.Context) ([]byte, error) {
		return config.authority.Issue(mtls.Scheduler, name, config.identityLife)
	})
	s := &scheduler{
		config: config, life: ctx, fleet: newFleet(), store: store, hearing: make(chan struct{}, maxHearing),
		buildQueued: daemon.NewNudge(), uploads: uploads{totals: map[string]uploadTotal{}},
	}
	if s.postgres, err = record.Open(ctx, config.databaseURL); err != nil {
		return err
	}
	defer s.postgres.Close()
	if err := migrate(ctx, s.postgres); err != nil {
		return fmt.Errorf("migrate the database: %w", err)
	}
	s.db = db.New(s.postgres)
	if err := s.addFirstKey(ctx, config.firstKey); err != nil {
		return err
	}
	if s.bus, err = bus.Connect(config.natsURL, identity); err != nil {
		return err
	}
	defer s.bus.Close()
	if err := errors.Join(s.bus.OnBeat(s.fleet.hearBeat), s.bus.OnReport(s.hear)); err != nil {
		return err
	}
	s.bus.RollCall()
	s.offerMetrics()
	s.keepHouse(ctx)
	go s.keepCollecting(ctx)
	// Last, so that gateways turn to other schedulers until now.
	listener, err := daemon.Listen(ctx, config.listen)
	if err != nil {
		return err
	}
	daemon.Ready("address", listener.Addr())
	return daemon.Serve(ctx, s.newServer(identity), listener)
}

func (s *scheduler) newServer(identity *mtls.Identity) *grpc.Server {
	server := identity.NewServer(mtls.Callers{
		fleetv1.EgressLogService_ServiceDesc.ServiceName: {mtls.Egress},
		fleetv1.IdentityService_ServiceDesc.ServiceName:  {mtls.Gateway, mtls.Broker, mtls.Worker, mtls.Egress, mtls.Builder},
		fleetv1.BuilderService_ServiceDesc.ServiceName:   {mtls.Builder},
	}, grpc.ChainUnaryInterceptor(record.HideCauses), grpc.ChainStreamInterceptor(record.HideStreamCauses))
	airlockv1.RegisterSandboxServiceServer(server, s)
	airlockv1.RegisterSnapshotServiceServer(server, s)
	airlockv1.RegisterEgressServiceServer(server, s)
	airlockv1.RegisterUsageServiceServer(server, s)
	airlockv1.RegisterTokenServiceServer(server, s)
	airlockv1.RegisterAuditServiceServer(server, s)
	airlockv1.RegisterTenantServiceServer(server, s)
	airlockv1.RegisterKeyServiceServer(server, s)
	airlockv1.RegisterPoolServiceServer(server, s)
	airlockv1.RegisterWorkerServiceServer(server, s)
	airlockv1.RegisterTemplateServiceServer(server, s)
	airlockv1.RegisterBuildServiceServer(server, s)
	fleetv1.RegisterBuilderServiceServer(server, s)
	fleetv1.RegisterDirectoryServiceServer(server, s)
	fleetv1.RegisterEgressLogServiceServer(server, s)
	fleetv1.RegisterIdentityServiceServer(server, s)
	return server
}
