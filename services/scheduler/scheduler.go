// Package scheduler owns the record of every sandbox, places each on a worker,
// and reconciles the fleet with the record. Postgres is the truth: every step
// is written there first, and whatever is cut short is finished by the next
// report of the worker concerned.
package scheduler

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"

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
	"github.com/airlock/airlock/pkg/settings"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

// scheduler serves gateways, which have authenticated the caller and checked
// each request's fields against the rules in its .proto file.
type scheduler struct {
	airlockv1.UnimplementedSandboxServiceServer
	airlockv1.UnimplementedSnapshotServiceServer
	airlockv1.UnimplementedPoolServiceServer
	airlockv1.UnimplementedEgressServiceServer
	fleetv1.UnimplementedEgressLogServiceServer
	fleetv1.UnimplementedDirectoryServiceServer

	postgres *pgxpool.Pool
	db       *db.Queries
	bus      *bus.Bus
	fleet    *fleet
	// life ends with the scheduler. Lifecycle work does not end with its caller.
	life context.Context
	work singleflight.Group
	// logged holds the sandboxes whose egress logs have grown since they were last trimmed.
	logged sync.Map
}

// Run serves until ctx ends.
func Run(ctx context.Context) error {
	address, err1 := settings.Required("AIRLOCK_SCHEDULER_LISTEN")
	databaseURL, err2 := settings.Required("AIRLOCK_DATABASE_URL")
	natsURL, err3 := settings.Required("AIRLOCK_NATS_URL")
	identity, err4 := mtls.FromEnv()
	blobURL, err5 := settings.Required("AIRLOCK_BLOB_URL")
	grace, err6 := settings.Duration("AIRLOCK_BLOB_GRACE", defaultGrace)
	if err := errors.Join(err1, err2, err3, err4, err5, err6); err != nil {
		return err
	}
	store, err := objects.Open(ctx, blobURL)
	if err != nil {
		return err
	}
	listener, err := daemon.Listen(ctx, address)
	if err != nil {
		return err
	}
	defer listener.Close()
	s, err := start(ctx, databaseURL, natsURL)
	if err != nil {
		return err
	}
	defer s.close()
	if err := s.addFirstKey(ctx, os.Getenv("AIRLOCK_FIRST_KEY_SHA256")); err != nil {
		return err
	}
	go s.keepHouse(ctx)
	go s.keepCollecting(ctx, store, grace)

	server := identity.NewServer([]mtls.Role{mtls.Gateway, mtls.Egress}, grpc.ChainUnaryInterceptor(
		mtls.Reserve(fleetv1.EgressLogService_ServiceDesc.ServiceName, mtls.Egress), record.HideCauses))
	airlockv1.RegisterEgressServiceServer(server, s)
	fleetv1.RegisterEgressLogServiceServer(server, s)
	airlockv1.RegisterSandboxServiceServer(server, s)
	airlockv1.RegisterSnapshotServiceServer(server, s)
	airlockv1.RegisterPoolServiceServer(server, s)
	fleetv1.RegisterDirectoryServiceServer(server, s)
	slog.Info("serving", "address", listener.Addr())
	return daemon.Serve(ctx, server, listener)
}

func start(ctx context.Context, databaseURL, natsURL string) (s *scheduler, err error) {
	s = &scheduler{life: ctx, fleet: newFleet()}
	if s.postgres, err = record.Open(ctx, databaseURL); err != nil {
		return nil, err
	}
	if err := migrate(ctx, s.postgres); err != nil {
		s.postgres.Close()
		return nil, fmt.Errorf("migrate the database: %w", err)
	}
	s.db = db.New(s.postgres)
	if s.bus, err = bus.Connect(natsURL, "scheduler"); err != nil {
		s.postgres.Close()
		return nil, err
	}
	if err := s.bus.OnReport(s.hear); err != nil {
		s.close()
		return nil, err
	}
	s.bus.RollCall()
	return s, nil
}

func (s *scheduler) close() {
	s.bus.Close()
	s.postgres.Close()
}

func (s *scheduler) addFirstKey(ctx context.Context, sha256Hex string) error {
	if sha256Hex == "" {
		return nil
	}
	sum, err := hex.DecodeString(sha256Hex)
	if err != nil || len(sum) != 32 {
		return errors.New("AIRLOCK_FIRST_KEY_SHA256: want 64 hex digits")
	}
	if err := s.db.APIKeyAddOperator(ctx, sum); err != nil {
		return fmt.Errorf("store the first key: %w", err)
	}
	return nil
}
