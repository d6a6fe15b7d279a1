package scheduler

import (
	"context"

	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// Vacate goes round again, for the sandboxes that work in progress has started meanwhile.
func (s *scheduler) Vacate(ctx context.Context, req *fleetv1.VacateRequest) (*fleetv1.VacateResponse, error) {
	for {
		var group errgroup.Group
		group.SetLimit(16)
		vacant := true
		for _, worker := range req.Workers {
			rows, err := s.db.SandboxListForWorker(ctx, worker)
			if err != nil {
				return nil, err
			}
			for _, row := range rows {
				vacant = false
				group.Go(func() error { return s.putAway(asTenant(ctx, row.TenantID), row.ID) })
			}
		}
		if err := group.Wait(); err != nil || vacant {
			return &fleetv1.VacateResponse{}, err
		}
	}
}

// putAway suspends a sandbox, or sees its deletion through.
func (s *scheduler) putAway(ctx context.Context, id string) error {
	_, why := s.SuspendSandbox(ctx, &airlockv1.SuspendSandboxRequest{Id: id})
	row, err := s.db.SandboxGet(ctx, db.SandboxGetParams{ID: id, TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant)})
	if err == nil && row.State == lifecycle.Deleting {
		row, err = s.drive(ctx, row).await(ctx)
	}
	if err != nil || !lifecycle.Placed(row.State) {
		return err
	}
	return why
}
