// Package broker keeps secrets, the keys of snapshots and the interception CA's root.
// It is the only reader of secrets: it puts one into a request itself, dials the
// host itself, and hides the value in the answer. So neither a guest nor anything
// on its worker ever holds one. It also signs and sends webhooks.
package broker

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/kube"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/settings"
	"github.com/airlock/airlock/services/broker/internal/db"
	"github.com/airlock/airlock/services/broker/internal/tokens"
	"github.com/airlock/airlock/services/broker/internal/vault"
	"github.com/airlock/airlock/services/broker/internal/webhooks"
)

// schemaPatience is how long the scheduler may take to migrate the database.
const schemaPatience = 2 * time.Minute

type broker struct {
	airlockv1.UnimplementedSecretServiceServer
	airlockv1.UnimplementedWebhookServiceServer
	airlockv1.UnimplementedRotationServiceServer
	fleetv1.UnimplementedAuthorityServiceServer
	fleetv1.UnimplementedKeyServiceServer
	fleetv1.UnimplementedTemplateKeyServiceServer

	postgres *pgxpool.Pool
	db       *db.Queries
	vault    *vault.Vault
	dialer   *outbound.Dialer
	tokens   *tokens.Source
	pools    pools
}

// Run serves until ctx ends.
func Run(ctx context.Context) (err error) {
	b := new(broker)
	var listen, forwardListen, databaseURL string
	var keys vault.Place
	var identity *mtls.Identity
	var errs [6]error
	listen, errs[0] = settings.Required("AIRLOCK_BROKER_LISTEN")
	forwardListen, errs[1] = settings.Required("AIRLOCK_BROKER_FORWARD_LISTEN")
	databaseURL, errs[2] = settings.Required("AIRLOCK_DATABASE_URL")
	keys, errs[3] = placeOfKeys()
	identity, errs[4] = mtls.FromEnv(ctx, mtls.Broker)
	b.dialer, errs[5] = outbound.FromEnv()
	if err := errors.Join(errs[:]...); err != nil {
		return err
	}
	if b.postgres, err = record.Open(ctx, databaseURL); err != nil {
		return err
	}
	defer b.postgres.Close()
	b.db = db.New(b.postgres)
	if err := b.openVault(ctx, keys); err != nil {
		return err
	}
	b.tokens = tokens.New(b.postgres, b.vault, b.dialer)
	defer b.tokens.Close()
	calls, err1 := daemon.Listen(ctx, listen)
	requests, err2 := daemon.Listen(ctx, forwardListen)
	if err := errors.Join(err1, err2); err != nil {
		return err
	}

	server := identity.NewServer(mtls.Callers{
		fleetv1.AuthorityService_ServiceDesc.ServiceName:   {mtls.Egress},
		fleetv1.KeyService_ServiceDesc.ServiceName:         {mtls.Worker},
		fleetv1.TemplateKeyService_ServiceDesc.ServiceName: {mtls.Worker, mtls.Scheduler},
	}, grpc.ChainUnaryInterceptor(record.HideCauses, mtls.Removed(b.db.WorkerIsRemoved).Unary))
	airlockv1.RegisterSecretServiceServer(server, b)
	airlockv1.RegisterWebhookServiceServer(server, b)
	airlockv1.RegisterRotationServiceServer(server, b)
	fleetv1.RegisterAuthorityServiceServer(server, b)
	fleetv1.RegisterKeyServiceServer(server, b)
	fleetv1.RegisterTemplateKeyServiceServer(server, b)
	daemon.CheckHealthWith(func() string { return record.Problem(ctx, b.postgres) })
	daemon.Ready("address", calls.Addr())
	return b.serve(ctx, identity, server, calls, requests)
}

func (b *broker) serve(
	ctx context.Context, identity *mtls.Identity, server *grpc.Server, calls, requests net.Listener,
) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return daemon.Serve(ctx, server, calls) })
	group.Go(func() error { return b.serveRequests(ctx, identity, requests) })
	group.Go(func() error {
		(&webhooks.Sender{DB: b.db, Vault: b.vault, Dialer: b.dialer}).Run(ctx)
		return nil
	})
	return group.Wait()
}

func placeOfKeys() (vault.Place, error) {
	if name := os.Getenv("AIRLOCK_MASTER_KEY_SECRET"); name != "" {
		cluster, err := kube.InCluster()
		return vault.Secret{Cluster: cluster, Name: name}, err
	}
	path, err := settings.Required("AIRLOCK_MASTER_KEY_FILE")
	return vault.File(path), err
}

// openVault makes a master key only for a database that has nothing sealed, and
// checks the key against what is.
func (b *broker) openVault(ctx context.Context, keys vault.Place) error {
	roots, err := b.db.AuthorityList(ctx)
	for deadline := time.Now().Add(schemaPatience); err != nil && time.Now().Before(deadline) && daemon.Sleep(ctx, 100*time.Millisecond); {
		roots, err = b.db.AuthorityList(ctx)
	}
	if err != nil {
		return fmt.Errorf("read the database: %w", err)
	}
	// Brokers that share the file take turns, so that one makes it.
	if err = pgx.BeginFunc(ctx, b.postgres, func(tx pgx.Tx) (err error) {
		if err = b.db.WithTx(tx).Lock(ctx); err == nil {
			b.vault, err = vault.Open(keys, len(roots) == 0)
		}
		return err
	}); err == nil {
		err = b.ensureRoot(ctx)
	}
	if err != nil {
		return fmt.Errorf("%w; the master key and the database must be restored together", err)
	}
	return nil
}

// change is a transaction that gives a call's answer.
type change func(*db.Queries) (proto.Message, error)

// mutate runs a change once per idempotency key, and alone.
func (b *broker) mutate(ctx context.Context, req, resp proto.Message, c change) error {
	return b.once(ctx, req, resp, (*db.Queries).Lock, c)
}

// changeSecret is mutate for a change of one secret or webhook, which others need not wait for.
func (b *broker) changeSecret(ctx context.Context, req, resp proto.Message, c change) error {
	return b.once(ctx, req, resp, (*db.Queries).LockShared, c)
}

func (b *broker) once(
	ctx context.Context, req, resp proto.Message, lock func(*db.Queries, context.Context) error, c change,
) error {
	fingerprint := b.vault.Blind(rpcmeta.Fingerprint(req))
	return record.Once(ctx, b.postgres, fingerprint, resp, func(tx pgx.Tx) (proto.Message, error) {
		q := b.db.WithTx(tx)
		if err := lock(q, ctx); err != nil {
			return nil, err
		}
		return c(q)
	})
}
