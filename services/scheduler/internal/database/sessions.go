package database

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

var errSharedSessions = errors.New("AIRLOCK_DATABASE_URL leads to a pooler that shares sessions, such as PgBouncer " +
	"with pool_mode = transaction, under which Airlock's locks do not hold; use pool_mode = session, or Postgres itself")

// CheckSessions refuses a server on which a connection does not keep one session to itself.
func CheckSessions(ctx context.Context, pool *pgxpool.Pool) error {
	// Not the pool's own connections, of which there may be only one.
	first, err := pgx.ConnectConfig(ctx, pool.Config().ConnConfig)
	if err != nil {
		return err
	}
	defer first.Close(ctx)
	second, err := pgx.ConnectConfig(ctx, pool.Config().ConnConfig)
	if err != nil {
		return err
	}
	defer second.Close(ctx)

	before, err := backendOf(ctx, first)
	if err != nil {
		return err
	}
	// Such a pooler now gives this transaction the session that the first has left, or else gives the first another.
	if _, err := second.Exec(ctx, "BEGIN"); err != nil {
		return err
	}
	other, err := backendOf(ctx, second)
	if err != nil {
		return err
	}
	if other == before {
		return errSharedSessions
	}
	after, err := backendOf(ctx, first)
	if err != nil {
		return err
	}
	if after != before {
		return errSharedSessions
	}
	return nil
}

// backendOf prepares no statement, since that is among what such a pooler breaks.
func backendOf(ctx context.Context, conn *pgx.Conn) (pid int, err error) {
	err = conn.QueryRow(ctx, "SELECT pg_backend_pid()", pgx.QueryExecModeSimpleProtocol).Scan(&pid)
	return pid, err
}
