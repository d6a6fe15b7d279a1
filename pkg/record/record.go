// Package record is what the services that open Postgres do alike.
package record

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
)

const (
	// patience is how long Postgres may take to come up at our start.
	patience        = time.Minute
	connectDeadline = 15 * time.Second
	// defaultConnections lets commits share their flushes to disk.
	defaultConnections = 16
)

// Open connects, and waits for a server that is starting.
func Open(ctx context.Context, url string) (*pgxpool.Pool, error) {
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		return nil, fmt.Errorf("AIRLOCK_DATABASE_URL: %w", err)
	}
	if config.ConnConfig.ConnectTimeout == 0 {
		config.ConnConfig.ConnectTimeout = connectDeadline
	}
	if !strings.Contains(url, "pool_max_conns") {
		config.MaxConns = defaultConnections
	}
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	deadline := time.Now().Add(patience)
	for err = pool.Ping(ctx); mayRecover(err) && time.Now().Before(deadline) && daemon.Sleep(ctx, 20*time.Millisecond); {
		err = pool.Ping(ctx)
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

// OverQuota returns the caller's error for a change that a tenant's quota has refused, or nil.
func OverQuota(err error) error {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok && refusal.ConstraintName == "tenant_quota" {
		return apierr.OverQuota.New("%s; free some, or ask the operator for more", refusal.Message)
	}
	return nil
}

// HideCauses logs the errors that were not written for callers, and answers
// with one that was.
func HideCauses(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	resp, err := handler(ctx, req)
	return resp, hideCause(ctx, info.FullMethod, err)
}

// HideStreamCauses is HideCauses for streams.
func HideStreamCauses(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	return hideCause(stream.Context(), info.FullMethod, handler(server, stream))
}

func hideCause(ctx context.Context, method string, err error) error {
	if _, public := apierr.KindOf(err); err == nil || public {
		return err
	}
	if quota := OverQuota(err); quota != nil {
		return quota
	}
	if ctx.Err() != nil {
		return status.FromContextError(ctx.Err()).Err()
	}
	slog.ErrorContext(ctx, "a call failed", "method", method, "error", err)
	if _, unreachable := errors.AsType[*pgconn.ConnectError](err); unreachable {
		return apierr.Interrupted.New("the database cannot be reached; try again with the same idempotency key")
	}
	return apierr.Interrupted.New("a service could not finish the call (its log says why); try again with the same idempotency key")
}
