package tenants

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/sandboxes"
)

const (
	maxTokens        = 1000
	defaultTokenLife = time.Hour
)

// Tokens is the API's TokenService.
type Tokens struct {
	airlockv1.UnsafeTokenServiceServer
	DB *database.DB
}

// CreateToken implements the API's call.
func (t *Tokens) CreateToken(ctx context.Context, req *airlockv1.CreateTokenRequest) (*airlockv1.Key, error) {
	p := db.APIKeyInsertParams{
		TenantID:  callerTenant(ctx),
		SandboxID: req.SandboxId,
		MakerID:   rpcmeta.Get(ctx, rpcmeta.KeyID),
		Port:      req.Port,
	}
	if !req.Lasting {
		p.ExpireTime = new(time.Now().Add(cmp.Or(req.Ttl.AsDuration(), defaultTokenLife)))
		return issue(ctx, t.DB, req, p, func(q *db.Queries) error { return admitToken(ctx, q, req.SandboxId) })
	}
	if req.Ttl != nil {
		return nil, apierr.Invalid.New("give ttl or lasting, not both")
	}
	var key *airlockv1.Key
	err := t.DB.Transact(ctx, func(q *db.Queries) (err error) {
		if err := admitToken(ctx, q, req.SandboxId); err != nil {
			return err
		}
		key, err = lastingToken(ctx, q, p)
		return err
	})
	return key, err
}

// admitToken locks the sandbox, and fails if it has no room for another token.
func admitToken(ctx context.Context, q *db.Queries, sandbox string) error {
	row, err := sandboxes.FindAndLock(ctx, q, sandbox)
	if err != nil {
		return err
	}
	count, err := q.TokenCount(ctx, row.ID)
	if err != nil {
		return err
	}
	if count >= maxTokens {
		return apierr.LimitReached.New("sandbox %s has %d tokens already; let some expire", row.ID, maxTokens)
	}
	return nil
}

// lastingToken follows from the secret of the key that asks, and passes over those that were revoked.
func lastingToken(ctx context.Context, q *db.Queries, p db.APIKeyInsertParams) (*airlockv1.Key, error) {
	for n := range maxTokens {
		secret := deriveSecret(ctx, fmt.Sprint("lasting ", n, " ", scopeOf(p.SandboxID, p.Port)), p.Port)
		p.ID = database.NewID(keyPrefix)
		p.Sha256 = hashOf(secret)
		row, err := q.APIKeyFind(ctx, p.Sha256)
		if errors.Is(err, pgx.ErrNoRows) {
			row, err = q.APIKeyInsert(ctx, p)
		}
		if err != nil {
			return nil, err
		}
		if row.RevokeTime == nil {
			key := describeKey(row)
			key.Secret = secret
			return key, nil
		}
	}
	return nil, apierr.LimitReached.New("sandbox %s has had %d lasting tokens; use one with a ttl", p.SandboxID, maxTokens)
}

// scopeOf is what AuthenticateResponse says of a token.
func scopeOf(sandbox string, port *int32) string {
	if port == nil {
		return sandbox
	}
	return fmt.Sprint(sandbox, ":", *port)
}
