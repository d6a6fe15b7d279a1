package sandboxes

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// Directory tells gateways where sandboxes are.
type Directory struct {
	db          *database.DB
	driver      *Driver
	transitions *Transitions
}

// Locate implements the gateways' call.
func (d *Directory) Locate(ctx context.Context, req *fleetv1.LocateRequest) (*fleetv1.LocateResponse, error) {
	id := req.SandboxId
	if !IsID(id) {
		return nil, errNoSandbox(id)
	}
	row, err := d.db.SandboxLocate(ctx, db.SandboxLocateParams{ID: id, TenantID: req.Tenant})
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, errNoSandbox(id)
	}
	if err != nil {
		return nil, err
	}
	if err := unusable(db.Sandbox{
		ID:             id,
		State:          row.State,
		Worker:         row.Worker,
		FailureReason:  row.FailureReason,
		DiskGeneration: row.DiskGeneration,
		DiskStored:     row.DiskStored,
		RestartDueTime: row.RestartDueTime,
	}); err != nil {
		return nil, err
	}
	// Whether one that is still being created can take calls is its worker's to say.
	takesCalls := row.State == lifecycle.Running || row.State == lifecycle.Creating
	if takesCalls || req.EvenPaused && lifecycle.Placed(row.State) {
		return &fleetv1.LocateResponse{Worker: row.Worker, Address: row.Address, Generation: row.Generation}, nil
	}
	return nil, apierr.Asleep.New("sandbox %s is %s", id, row.State)
}

// Wake joins a resume that is under way, so that many callers cause one.
func (d *Directory) Wake(ctx context.Context, req *fleetv1.WakeRequest) (*fleetv1.LocateResponse, error) {
	ctx = AsTenant(ctx, req.Tenant)
	row, err := Find(ctx, d.db.Queries, req.SandboxId)
	if err != nil {
		return nil, err
	}
	switch row.State {
	case lifecycle.Running:
		_, err = d.driver.align(ctx, row).Wait(ctx) // Its worker may know otherwise.
	case lifecycle.Resuming, lifecycle.Restarting:
		_, err = d.transitions.awaitStep(ctx, row, row.Step)
	default:
		_, err = d.transitions.request(ctx, req, row.ID, func(c *change, full []string) (*fleetv1.Ticket, error) {
			asleep := c.State == lifecycle.Paused || c.State == lifecycle.Suspended
			if asleep && !c.WakeOnUse && !c.WantsResume {
				return nil, apierr.NotRunning.New(
					"sandbox %s is %s, and does not wake on use; `airlock resume %[1]s` wakes it", c.ID, c.State)
			}
			return c.beginResume(ctx, d.driver.view, false, full)
		})
	}
	if err != nil {
		return nil, err
	}
	return d.Locate(ctx, &fleetv1.LocateRequest{Tenant: req.Tenant, SandboxId: req.SandboxId})
}
