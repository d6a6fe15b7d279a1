package tenants

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/database"
)

// Authenticator tells gateways whose a key is.
type Authenticator struct{ DB *database.DB }

// Authenticate implements the gateways' call.
func (a *Authenticator) Authenticate(
	ctx context.Context, req *fleetv1.AuthenticateRequest,
) (*fleetv1.AuthenticateResponse, error) {
	if req.PublicSandboxId != "" {
		return a.admitPublic(ctx, req.PublicSandboxId)
	}
	key, err := a.DB.APIKeyGet(ctx, req.KeySha256)
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, apierr.Unauthenticated.New(
			"the API key is not valid, or has been revoked; on the stack's machine, `airlock env` prints its first")
	}
	if err != nil {
		return nil, err
	}
	return &fleetv1.AuthenticateResponse{
		Tenant:            key.TenantID,
		Operator:          key.Operator,
		KeyId:             key.ID,
		MakerId:           key.MakerID,
		SandboxId:         scopeOf(key.SandboxID, key.Port),
		ExpireTime:        database.Timestamp(key.ExpireTime),
		RequestsPerSecond: rateOf(key.MaxRequestsPerSecond),
	}, nil
}

// admitPublic answers as if everyone had a token for a sandbox's public ports.
func (a *Authenticator) admitPublic(ctx context.Context, id string) (*fleetv1.AuthenticateResponse, error) {
	row, err := a.DB.SandboxGetPublic(ctx, database.Storable(id))
	if err != nil && !errors.Is(err, pgx.ErrNoRows) {
		return nil, err
	}
	if len(row.PublicPorts) == 0 {
		return nil, apierr.Unauthenticated.New("it has no public port")
	}
	return &fleetv1.AuthenticateResponse{
		Tenant:            row.TenantID,
		KeyId:             "public",
		SandboxId:         scopeOf(id, new(int32)),
		PublicPorts:       row.PublicPorts,
		RequestsPerSecond: rateOf(row.MaxRequestsPerSecond),
	}, nil
}

// rateOf gives zero for no limit.
func rateOf(quota *int32) int32 {
	if quota == nil {
		return 0
	}
	return *quota
}
