package tenants

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/names"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/sandboxes"
	"github.com/airlock/airlock/services/scheduler/internal/volumes"
)

const (
	maxTokens        = 1000
	defaultTokenLife = time.Hour
)

// Tokens is the API's TokenService.
type Tokens struct {
	airlockv1.UnsafeTokenServiceServer
	DB      *database.DB
	Signers *Signers
}

// CreateToken implements the API's call.
func (t *Tokens) CreateToken(ctx context.Context, req *airlockv1.CreateTokenRequest) (*airlockv1.Key, error) {
	p := db.APIKeyInsertParams{
		TenantID:  callerTenant(ctx),
		SandboxID: req.SandboxId,
		MakerID:   rpcmeta.Get(ctx, rpcmeta.KeyID),
		Port:      req.Port,
	}
	if req.SignsUrls && (!req.Lasting || req.Port != nil || strings.HasPrefix(req.SandboxId, names.VolumePrefix)) {
		return nil, apierr.Invalid.New("signs_urls: only a lasting token of a whole sandbox can")
	}
	if name, forVolume := strings.CutPrefix(req.SandboxId, names.VolumePrefix); forVolume {
		if req.Port != nil {
			return nil, apierr.Invalid.New("port: a volume has none")
		}
		v, err := volumes.Find(ctx, t.DB.Queries, name)
		if err != nil {
			return nil, err
		}
		// By its id, so that it opens no later volume of that name.
		p.SandboxID = names.VolumePrefix + v.ID
	}
	if !req.Lasting {
		p.ExpireTime = new(time.Now().Add(cmp.Or(req.Ttl.AsDuration(), defaultTokenLife)))
		return issue(ctx, t.DB, req, p, func(q *db.Queries) error { return admitToken(ctx, q, p.SandboxID) })
	}
	if req.Ttl != nil {
		return nil, apierr.Invalid.New("give ttl or lasting, not both")
	}
	var key *airlockv1.Key
	err := t.DB.Transact(ctx, func(q *db.Queries) (err error) {
		if err := admitToken(ctx, q, p.SandboxID); err != nil {
			return err
		}
		key, err = t.lastingToken(ctx, q, p, req.SignsUrls)
		return err
	})
	return key, err
}

// admitToken locks the sandbox or volume, and fails if it has no room for another token.
func admitToken(ctx context.Context, q *db.Queries, scope string) (err error) {
	if volume, forVolume := strings.CutPrefix(scope, names.VolumePrefix); forVolume {
		_, err = volumes.FindAndLock(ctx, q, volume)
	} else {
		_, err = sandboxes.FindAndLock(ctx, q, scope)
	}
	if err != nil {
		return err
	}
	count, err := q.TokenCount(ctx, scope)
	if err != nil {
		return err
	}
	if count >= maxTokens {
		return apierr.LimitReached.New("%s has %d tokens already; let some expire", scope, maxTokens)
	}
	return nil
}

// lastingToken follows from the secret of the key that asks, and passes over those that were revoked.
func (t *Tokens) lastingToken(
	ctx context.Context, q *db.Queries, p db.APIKeyInsertParams, signsURLs bool,
) (*airlockv1.Key, error) {
	for n := range maxTokens {
		secret := deriveSecret(ctx, fmt.Sprint("lasting ", n, " ", scopeOf(p.SandboxID, p.Port)), p.Port)
		p.ID = database.NewID(keyPrefix)
		p.Sha256 = hashOf(secret)
		if signsURLs {
			p.Sealed = t.Signers.seal(p.SandboxID, secret)
		}
		row, err := q.APIKeyFind(ctx, p.Sha256)
		if errors.Is(err, pgx.ErrNoRows) {
			row, err = q.APIKeyInsert(ctx, p)
		}
		if err != nil {
			return nil, err
		}
		if row.RevokeTime != nil {
			continue
		}
		if signsURLs {
			err = t.Signers.keep(ctx, q, row, secret)
		}
		key := describeKey(row)
		key.Secret = secret
		return key, err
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
