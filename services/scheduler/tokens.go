package scheduler

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/ports"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

const (
	maxTokens        = 1000
	defaultTokenLife = time.Hour
)

func (s *scheduler) CreateToken(ctx context.Context, req *airlockv1.CreateTokenRequest) (*airlockv1.Key, error) {
	p := db.APIKeyInsertParams{TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant), SandboxID: req.SandboxId, MakerID: rpcmeta.Get(ctx, rpcmeta.KeyID), Port: req.Port}
	check := func(q *db.Queries) error {
		if _, err := findAndLock(ctx, q, req.SandboxId); err != nil {
			return err
		}
		if n, err := q.APIKeyCount(ctx, db.APIKeyCountParams{TenantID: p.TenantID, SandboxID: p.SandboxID}); err != nil || n >= maxTokens {
			return cmp.Or(err, apierr.LimitReached.New("sandbox %s has %d tokens already; let some expire", p.SandboxID, maxTokens))
		}
		return nil
	}
	switch {
	case !req.Lasting:
		p.ExpireTime = new(time.Now().Add(cmp.Or(req.Ttl.AsDuration(), defaultTokenLife)))
		return s.issue(ctx, req, p, check)
	case req.Ttl != nil:
		return nil, apierr.Invalid.New("give ttl or lasting, not both")
	}
	var key *airlockv1.Key
	err := pgx.BeginFunc(ctx, s.postgres, func(tx pgx.Tx) (err error) {
		q := s.db.WithTx(tx)
		if err = check(q); err == nil {
			key, err = lastingToken(ctx, q, p)
		}
		return err
	})
	return key, err
}

// lastingToken follows from the secret of the key that asks, and passes over those that were revoked.
func lastingToken(ctx context.Context, q *db.Queries, p db.APIKeyInsertParams) (*airlockv1.Key, error) {
	for n := range maxTokens {
		secret := deriveSecret(ctx, fmt.Sprint("lasting ", n, " ", scopeOf(p.SandboxID, p.Port)), p.Port)
		p.ID, p.Sha256 = newKeyID(), sumOf(secret)
		row, err := q.APIKeyFind(ctx, p.Sha256)
		if errors.Is(err, pgx.ErrNoRows) {
			row, err = q.APIKeyInsert(ctx, p)
		}
		if key := describeKey(row); err != nil || row.RevokeTime == nil {
			key.Secret = secret
			return key, err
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

// admitPublic answers as if everyone had a token for its public ports.
func (s *scheduler) admitPublic(ctx context.Context, id string) (*fleetv1.AuthenticateResponse, error) {
	row, err := s.db.SandboxGetPublic(ctx, storable(id))
	if errors.Is(err, pgx.ErrNoRows) || err == nil && len(row.PublicPorts) == 0 {
		err = apierr.Unauthenticated.New("it has no public port")
	}
	resp := &fleetv1.AuthenticateResponse{Tenant: row.TenantID, KeyId: "public", SandboxId: scopeOf(id, new(int32)), PublicPorts: row.PublicPorts}
	if row.MaxRequestsPerSecond != nil {
		resp.RequestsPerSecond = *row.MaxRequestsPerSecond
	}
	return resp, err
}

func checkPorts(ranges []string) ([]string, error) {
	for _, text := range ranges {
		if _, _, err := ports.ParseRange(text); err != nil {
			return nil, apierr.Invalid.New("public_ports: %v", err)
		}
	}
	return append([]string{}, ranges...), nil
}
