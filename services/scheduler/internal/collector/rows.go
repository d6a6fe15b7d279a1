package collector

import (
	"context"
	"errors"
	"time"

	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

const (
	// keyLife is how long idempotency keys, and tokens that have ended, are kept.
	keyLife = 24 * time.Hour
	// keyChangeLife is how long a gateway can be away, and still learn which keys have changed.
	keyChangeLife = time.Hour
	// approvalLife is how long after its time has run out a request can be approved for good.
	approvalLife = time.Hour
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
		inBatches(ctx, r.pruneSecrets, now.Add(-transientLife)),
		inBatches(ctx, r.DB.ApprovalPrune, now.Add(-approvalLife)),
		inBatches(ctx, r.DB.KeyChangePrune, now.Add(-keyChangeLife).UnixMicro()),
		inBatches(ctx, r.DB.EgressLogPrune, now.Add(-deletedRowLife).UnixNano()),
		inBatches(ctx, r.DB.SandboxPrune, now.Add(-deletedRowLife)),
		inBatches(ctx, r.DB.BuildPrune, now.Add(-deletedRowLife)),
		inBatches(ctx, r.DB.AuditPrune, now.Add(-r.AuditLife).UnixMicro()),
	)
}

// pruneSecrets deletes transient secrets that no sandbox has. It looks again once they
// are locked, since the first look can miss a sandbox that was being created.
func (r *Rows) pruneSecrets(ctx context.Context, before time.Time) (deleted int64, err error) {
	err = r.DB.Transact(ctx, func(q *db.Queries) error {
		unused, err := q.SecretLockUnused(ctx, before)
		if err != nil || len(unused) == 0 {
			return err
		}
		var locked db.SecretDeleteUnusedParams
		for _, secret := range unused {
			locked.Tenants = append(locked.Tenants, secret.TenantID)
			locked.Names = append(locked.Names, secret.Name)
		}
		deleted, err = q.SecretDeleteUnused(ctx, locked)
		return err
	})
	return deleted, err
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
