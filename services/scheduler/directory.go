package scheduler

import (
	"cmp"
	"context"
	"errors"

	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

func (s *scheduler) Locate(ctx context.Context, req *fleetv1.LocateRequest) (*fleetv1.LocateResponse, error) {
	id := req.SandboxId
	if !idForm.MatchString(id) {
		return nil, errNoSandbox(id)
	}
	row, err := s.db.SandboxLocate(ctx, db.SandboxLocateParams{ID: id, TenantID: req.Tenant})
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, errNoSandbox(id)
	}
	if err = cmp.Or(err, unusable(db.Sandbox{ID: id, State: row.State, Worker: row.Worker, FailureReason: row.FailureReason})); err != nil {
		return nil, err
	}
	// Whether one that is still being created can take calls is its worker's to say.
	if row.State != lifecycle.Running && row.State != lifecycle.Creating && (!req.EvenPaused || !lifecycle.Placed(row.State)) {
		return nil, apierr.Asleep.New("sandbox %s is %s", id, row.State)
	}
	return &fleetv1.LocateResponse{Worker: row.Worker, Address: row.Address, Generation: row.Generation}, nil
}

// Wake joins a resume that is under way, so that many callers cause one.
func (s *scheduler) Wake(ctx context.Context, req *fleetv1.WakeRequest) (*fleetv1.LocateResponse, error) {
	ctx = asTenant(ctx, req.Tenant)
	row, err := find(ctx, req.SandboxId, s.db.SandboxGet)
	switch {
	case err != nil:
	case row.State == lifecycle.Running:
		_, err = s.confirm(ctx, row).await(ctx) // Its worker may know otherwise.
	case row.State == lifecycle.Resuming:
		_, err = s.outcome(ctx, row, row.Step)
	default:
		_, err = s.request(ctx, req, row.ID, func(c *change, full []string) (*fleetv1.Ticket, error) {
			if !c.WakeOnUse && !c.WantsResume && (c.State == lifecycle.Paused || c.State == lifecycle.Suspended) {
				return nil, apierr.NotRunning.New("sandbox %s is %s, and does not wake on use; `airlock resume %[1]s` wakes it", c.ID, c.State)
			}
			return s.planResume(ctx, c, false, full)
		})
	}
	if err != nil {
		return nil, err
	}
	return s.Locate(ctx, &fleetv1.LocateRequest{Tenant: req.Tenant, SandboxId: req.SandboxId})
}
