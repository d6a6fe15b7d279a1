package collector

import (
	"context"
	"errors"
	"time"

	"github.com/airlock/airlock/services/scheduler/internal/database"
)

const (
	// keyLife is how long idempotency keys, and tokens that have ended, are kept.
	keyLife = 24 * time.Hour
	// transientLife is the time to attach a transient secret in.
	transientLife = 10 * time.Minute
	// deletedRowLife is above keyLife, since a create's key points at its row. Events
	// and entries of the egress log are kept as long.
	deletedRowLife = 7 * 24 * time.Hour
)

// Rows prunes the record.
type Rows struct {
	DB        *database.DB
	AuditLife time.Duration
}

// Prune goes on with the other tables where one fails.
func (r *Rows) Prune(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, time.Hour)
	defer cancel()
	now := time.Now()
	return errors.Join(
		inBatches(ctx, r.DB.IdempotencyKeyPrune, now.Add(-keyLife)),
		inBatches(ctx, r.DB.TokenPrune, now.Add(-keyLife)),
		inBatches(ctx, r.DB.TokenPruneLasting, now.Add(-keyLife)),
		inBatches(ctx, r.DB.SecretPruneTransient, now.Add(-transientLife)),
		inBatches(ctx, r.DB.EgressLogPrune, now.Add(-deletedRowLife).UnixNano()),
		inBatches(ctx, r.DB.SandboxPrune, now.Add(-deletedRowLife)),
		inBatches(ctx, r.DB.BuildPrune, now.Add(-deletedRowLife)),
		inBatches(ctx, r.DB.AuditPrune, now.Add(-r.AuditLife).UnixMicro()),
	)
}

// inBatches repeats a deletion, so that no one transaction is long.
func inBatches[T any](ctx context.Context, prune func(context.Context, T) (int64, error), before T) error {
	for {
		deleted, err := prune(ctx, before)
		if err != nil || deleted == 0 {
			return err
		}
	}
}
