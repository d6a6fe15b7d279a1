package tenants

import (
	"context"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

// maxKeyChanges bounds one answer. A gateway that is further behind checks all of its keys again.
const maxKeyChanges = 20_000

// GetKeyEpoch implements the gateways' call.
func (a *Authenticator) GetKeyEpoch(
	ctx context.Context, req *fleetv1.GetKeyEpochRequest,
) (*fleetv1.GetKeyEpochResponse, error) {
	epoch, err := a.DB.KeyEpochGet(ctx)
	if err != nil {
		return nil, err
	}
	if req.Since == 0 || req.Since >= epoch {
		return &fleetv1.GetKeyEpochResponse{Epoch: epoch}, nil
	}
	span := db.KeyChangeListParams{After: req.Since, Until: epoch, PageSize: maxKeyChanges}
	steps, err := a.DB.KeyChangeList(ctx, span)
	if err != nil {
		return nil, err
	}
	resp := &fleetv1.GetKeyEpochResponse{Epoch: epoch, Changes: changesBetween(req.Since, epoch, steps)}
	resp.RemovedWorkers, err = a.DB.WorkerListRemoved(ctx)
	return resp, err
}

// changesBetween gives nil unless the steps lead from one epoch to the other without a gap.
func changesBetween(from, to int64, steps []db.KeyChange) *fleetv1.KeyChanges {
	changes := new(fleetv1.KeyChanges)
	reached := from
	for _, step := range steps {
		if step.Previous != reached {
			return nil
		}
		reached = step.Epoch
		switch {
		case step.KeyID != "":
			changes.KeyIds = append(changes.KeyIds, step.KeyID)
		case step.TenantID != "":
			changes.Tenants = append(changes.Tenants, step.TenantID)
		default:
			changes.SandboxIds = append(changes.SandboxIds, step.SandboxID)
		}
	}
	if reached != to {
		return nil
	}
	return changes
}
