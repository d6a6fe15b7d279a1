package scheduler

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/pressly/goose/v3"
	"github.com/pressly/goose/v3/lock"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
)

//go:embed sql/migrations/*.sql
var migrationFiles embed.FS

const (
	// databasePatience is how long Postgres may take to come up at our start.
	databasePatience = time.Minute
	// queryDeadline bounds one step of background work.
	queryDeadline = 15 * time.Second
)

func openDatabase(ctx context.Context, url string) (*pgxpool.Pool, error) {
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		return nil, fmt.Errorf("AIRLOCK_DATABASE_URL: %w", err)
	}
	if config.ConnConfig.ConnectTimeout == 0 {
		config.ConnConfig.ConnectTimeout = queryDeadline
	}
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	deadline := time.Now().Add(databasePatience)
	for err = pool.Ping(ctx); mayRecover(err) && time.Now().Before(deadline) && daemon.Sleep(ctx, 20*time.Millisecond); {
		err = pool.Ping(ctx)
	}
	if err == nil {
		err = migrate(ctx, pool)
	}
	if err != nil {
		pool.Close()
		return nil, fmt.Errorf("open the database: %w", err)
	}
	return pool, nil
}

// mayRecover is false for refusals, such as that of a wrong password.
func mayRecover(err error) bool {
	const startingUp = "57P03"
	refusal, refused := errors.AsType[*pgconn.PgError](err)
	return err != nil && (!refused || refusal.Code == startingUp)
}

func migrate(ctx context.Context, pool *pgxpool.Pool) error {
	files, err := fs.Sub(migrationFiles, "sql/migrations")
	if err != nil {
		return err
	}
	locker, err := lock.NewPostgresSessionLocker(lock.WithLockTimeout(1, 300))
	if err != nil {
		return err
	}
	provider, err := goose.NewProvider(goose.DialectPostgres, stdlib.OpenDBFromPool(pool), files, goose.WithSessionLocker(locker))
	if err != nil {
		return err
	}
	defer provider.Close()
	if _, err := provider.Up(ctx); err != nil {
		return err
	}
	have, want, err := provider.GetVersions(ctx)
	if err == nil && have > want {
		err = fmt.Errorf("its schema has version %d, and this release knows only %d; run a later release", have, want)
	}
	return err
}

func violates(err error, constraint string) bool {
	refusal, ok := errors.AsType[*pgconn.PgError](err)
	return ok && refusal.ConstraintName == constraint
}

// hideCauses logs the errors that were not written for callers, and answers
// with one that was.
func hideCauses(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	resp, err := handler(ctx, req)
	if _, public := apierr.KindOf(err); err == nil || public {
		return resp, err
	}
	if ctx.Err() != nil {
		return nil, status.FromContextError(ctx.Err()).Err()
	}
	slog.Error("a call failed", "method", info.FullMethod, "error", err)
	if _, unreachable := errors.AsType[*pgconn.ConnectError](err); unreachable {
		return nil, apierr.Interrupted.New("the database cannot be reached; try again with the same idempotency key")
	}
	return nil, apierr.Interrupted.New("the scheduler could not finish the call (its log says why); try again with the same idempotency key")
}
