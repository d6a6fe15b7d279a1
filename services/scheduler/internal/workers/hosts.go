package workers

import (
	"context"
	"log/slog"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/objects"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/jobs"
	"github.com/airlock/airlock/services/scheduler/internal/sandboxes"
)

// Hosts does what workers ask for themselves.
type Hosts struct {
	fleetv1.UnsafeHostServiceServer
	DB    *database.DB
	Store objects.Store
	Jobs  *jobs.Runner
	Mover *sandboxes.Mover
}

// SignWrite implements the fleet's call.
func (h *Hosts) SignWrite(ctx context.Context, req *fleetv1.SignWriteRequest) (*fleetv1.SignWriteResponse, error) {
	storeID, err := h.DB.StoreID(ctx)
	if err != nil {
		return nil, err
	}
	if !snapshot.IsObjectKey(storeID, req.Key) {
		return nil, apierr.Forbidden.New("that is not a key for a worker to write")
	}
	permit, err := objects.Sign(ctx, h.Store, req.Key)
	if err != nil {
		return nil, apierr.StoreFailed.New("%v", err)
	}
	return &fleetv1.SignWriteResponse{Url: permit.URL, Headers: permit.Headers}, nil
}

// Evacuate believes the caller in nothing but its certificate.
func (h *Hosts) Evacuate(ctx context.Context, _ *fleetv1.EvacuateRequest) (*fleetv1.EvacuateResponse, error) {
	worker := mtls.NameOf(mtls.Peer(ctx))
	return jobs.Start(ctx, h.Jobs, "evacuate "+worker, func(ctx context.Context) (*fleetv1.EvacuateResponse, error) {
		slog.InfoContext(ctx, "a worker is stopping, and gives up its sandboxes", "worker", worker)
		return &fleetv1.EvacuateResponse{}, h.Mover.Evacuate(ctx, worker)
	}).Wait(ctx)
}
