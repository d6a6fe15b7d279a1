package record

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
)

const healthDeadline = 2 * time.Second

// Problem is for a health check. It is empty if the database answers.
func Problem(ctx context.Context, pool *pgxpool.Pool) string {
	// A service whose connections are all in use is busy, and to shun it would make the others more so.
	if stat := pool.Stat(); stat.AcquiredConns() == stat.MaxConns() {
		return ""
	}
	ctx, cancel := context.WithTimeout(ctx, healthDeadline)
	defer cancel()
	if pool.Ping(ctx) != nil {
		return "the database does not answer"
	}
	return ""
}
