// Package database is the scheduler's access to Postgres: its connection pools,
// transactions and migrations. The queries themselves are in package db.
package database

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

// QueryDeadline bounds one step of background work.
const QueryDeadline = 15 * time.Second

// DB runs queries on one connection pool.
type DB struct {
	*db.Queries
	pool *pgxpool.Pool
}

func newDB(pool *pgxpool.Pool) *DB { return &DB{Queries: db.New(pool), pool: pool} }

// Replanned runs queries that are planned each time. A plan that Postgres keeps for a list of ids
// goes on reading the whole table, once that has outgrown the size that it was planned for.
func (d *DB) Replanned() *db.Queries { return db.New(replanning{d.pool}) }

type replanning struct{ *pgxpool.Pool }

func (r replanning) Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error) {
	return r.Pool.Query(ctx, sql, append([]any{pgx.QueryExecModeCacheDescribe}, args...)...)
}

// Transact runs change in a transaction. It must use q alone, and wait for nothing else.
func (d *DB) Transact(ctx context.Context, change func(q *db.Queries) error) error {
	return pgx.BeginFunc(ctx, d.pool, func(tx pgx.Tx) error { return change(d.WithTx(tx)) })
}

// Change is a transaction that gives a call's answer.
type Change func(q *db.Queries) (proto.Message, error)

// Once runs change once for each idempotency key, and puts the answer in resp.
func (d *DB) Once(ctx context.Context, req, resp proto.Message, change Change) error {
	return d.OnceByFingerprint(ctx, rpcmeta.Fingerprint(req), resp, change)
}

// OnceByFingerprint is Once for a call that more than its request tells from others.
func (d *DB) OnceByFingerprint(ctx context.Context, fingerprint []byte, resp proto.Message, change Change) error {
	return record.Once(ctx, d.pool, fingerprint, resp, func(tx pgx.Tx) (proto.Message, error) {
		return change(d.WithTx(tx))
	})
}

// InSession runs work on a connection of its own, whose session locks end with it.
func (d *DB) InSession(ctx context.Context, work func(q *db.Queries) error) error {
	pooled, err := d.pool.Acquire(ctx)
	if err != nil {
		return err
	}
	conn := pooled.Hijack()
	defer conn.Close(context.WithoutCancel(ctx))
	return work(db.New(conn))
}

// Violates reports whether a constraint of that name has refused a change.
func Violates(err error, constraint string) bool {
	refusal, ok := errors.AsType[*pgconn.PgError](err)
	return ok && refusal.ConstraintName == constraint
}

// IsRefusal reports whether Postgres has refused a statement, which then has had no effect.
func IsRefusal(err error) bool {
	refusal, ok := errors.AsType[*pgconn.PgError](err)
	return ok && refusal.SeverityUnlocalized == "ERROR"
}

// IsBadData reports whether Postgres has refused the values themselves, and always will.
func IsBadData(err error) bool {
	const dataException, limitExceeded = "22", "54"
	refusal, ok := errors.AsType[*pgconn.PgError](err)
	return ok && (strings.HasPrefix(refusal.Code, dataException) || strings.HasPrefix(refusal.Code, limitExceeded))
}

// Storable replaces what Postgres's text cannot hold.
func Storable(text string) string { return strings.ReplaceAll(text, "\x00", "?") }

// Timestamp converts a column that may be null.
func Timestamp(t *time.Time) *timestamppb.Timestamp {
	if t == nil {
		return nil
	}
	return timestamppb.New(*t)
}
