package scheduler

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/pressly/goose/v3"
	"github.com/pressly/goose/v3/lock"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

//go:embed sql/migrations/*.sql
var migrationFiles embed.FS

// queryDeadline bounds one step of background work.
const queryDeadline = 15 * time.Second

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

// mutate runs a change once per idempotency key.
func (s *scheduler) mutate(ctx context.Context, req, resp proto.Message, change func(*db.Queries) (proto.Message, error)) error {
	return record.Once(ctx, s.postgres, rpcmeta.Fingerprint(req), resp, func(tx pgx.Tx) (proto.Message, error) { return change(s.db.WithTx(tx)) })
}
