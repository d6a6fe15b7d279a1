package scheduler

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

func (s *scheduler) Authenticate(ctx context.Context, req *fleetv1.AuthenticateRequest) (*fleetv1.AuthenticateResponse, error) {
	key, err := s.db.APIKeyGet(ctx, req.KeySha256)
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, apierr.Unauthenticated.New("the API key is not valid; on the stack's machine, `airlock env` prints one that is")
	}
	return &fleetv1.AuthenticateResponse{Tenant: key.TenantID, Operator: key.Operator}, err
}

func (s *scheduler) Locate(ctx context.Context, req *fleetv1.LocateRequest) (*fleetv1.LocateResponse, error) {
	id := req.SandboxId
	if !idForm.MatchString(id) {
		return nil, errNoSandbox(id)
	}
	row, err := s.db.SandboxLocate(ctx, db.SandboxLocateParams{ID: id, TenantID: req.Tenant})
	switch {
	case errors.Is(err, pgx.ErrNoRows), row.State == db.SandboxStateDeleted:
		return nil, errNoSandbox(id)
	case err != nil:
		return nil, err
	case row.State == db.SandboxStateFailed:
		return nil, apierr.NotRunning.New("sandbox %s has failed: %s; `airlock get %[1]s` shows its console", id, row.FailureReason)
	case row.State == db.SandboxStateDeleting:
		return nil, apierr.NotRunning.New("sandbox %s is being deleted", id)
	}
	// Whether one that is still being created can take calls is its worker's to say.
	return &fleetv1.LocateResponse{Worker: row.Worker, Address: row.Address, Generation: row.Generation}, nil
}
