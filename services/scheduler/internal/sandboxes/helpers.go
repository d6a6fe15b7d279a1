package sandboxes

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
	"github.com/airlock/airlock/services/scheduler/internal/volumes"
)

const (
	// helperLife is how long a helper outlasts its gateway's last word.
	helperLife = time.Minute
	// helperPatience is how long a call waits for the helpers of others.
	helperPatience = 45 * time.Second
)

// Helpers makes the sandboxes that serve a volume's files, since no host parses a guest's filesystem.
// Each serves one call, and has the default shape, so that the pool has one ready.
type Helpers struct {
	db          *database.DB
	driver      *Driver
	creator     *Creator
	transitions *Transitions
}

// OpenVolume implements the gateways' call.
func (h *Helpers) OpenVolume(ctx context.Context, req *fleetv1.OpenVolumeRequest) (*fleetv1.OpenVolumeResponse, error) {
	ctx = AsTenant(ctx, req.Tenant)
	v, err := volumes.Find(ctx, h.db.Queries, req.Volume)
	if err != nil {
		return nil, err
	}
	if req.CommitFirst && !req.Write {
		if err := h.commitWriter(ctx, v); err != nil {
			return nil, err
		}
	}
	mount := volumes.Mount{VolumeID: v.ID, Name: v.Name, Path: guest.VolumeRoot, ReadOnly: !req.Write}
	var helper *airlockv1.Sandbox
	err = volumes.AwaitHelpers(ctx, helperPatience, func() (err error) {
		helper, err = h.create(ctx, mount)
		return err
	})
	if err != nil {
		return nil, err
	}
	// Its start may have used up its time.
	_, err = h.KeepVolumeOpen(ctx, &fleetv1.KeepVolumeOpenRequest{Tenant: req.Tenant, SandboxId: helper.Id})
	return &fleetv1.OpenVolumeResponse{SandboxId: helper.Id}, err
}

// commitWriter leaves alone a writer that has no VM in reach.
func (h *Helpers) commitWriter(ctx context.Context, v db.Volume) error {
	writer, err := h.db.VolumeGetWriter(ctx, v.ID)
	if errors.Is(err, pgx.ErrNoRows) {
		return nil
	}
	if err != nil || writer.Helper || writer.State != lifecycle.Running && writer.State != lifecycle.Paused {
		return err
	}
	if err := h.transitions.commitVolumes(ctx, writer.ID); !apierr.NoSandbox.Has(err) {
		return err
	}
	return nil
}

func (h *Helpers) create(ctx context.Context, mount volumes.Mount) (*airlockv1.Sandbox, error) {
	req := withShape(&airlockv1.CreateSandboxRequest{
		Ttl:         durationpb.New(helperLife),
		IdlePause:   durationpb.New(0),
		IdleSuspend: durationpb.New(0),
	}, template.Base, shape.Default)
	return h.creator.onAnyWorker(ctx, maxStartAttempts, func(failedOn []string) (db.Sandbox, error) {
		p, err := newRow(ctx, req)
		if err != nil {
			return db.Sandbox{}, err
		}
		p.Helper = true
		p.Mounts = volumes.Mounts{mount}.Encode()
		return h.creator.place(ctx, p, fleet.Need{Shape: shape.Default, Avoid: failedOn})
	})
}

// KeepVolumeOpen implements the gateways' call.
func (h *Helpers) KeepVolumeOpen(
	ctx context.Context, req *fleetv1.KeepVolumeOpenRequest,
) (*fleetv1.KeepVolumeOpenResponse, error) {
	helper := db.Sandbox{ID: req.SandboxId, TenantID: req.Tenant}
	_, err := h.driver.updateAny(ctx, helper, func(_ context.Context, c *change) error {
		c.postponeDeadline(helperLife)
		return nil
	})
	return &fleetv1.KeepVolumeOpenResponse{}, err
}

// CloseVolume implements the gateways' call. A helper that it fails to delete goes at its deadline.
func (h *Helpers) CloseVolume(ctx context.Context, req *fleetv1.CloseVolumeRequest) (*fleetv1.CloseVolumeResponse, error) {
	ctx = AsTenant(ctx, req.Tenant)
	var err error
	if req.Commit {
		err = h.transitions.commitVolumes(ctx, req.SandboxId)
	}
	_, _ = h.transitions.DeleteSandbox(ctx, &airlockv1.DeleteSandboxRequest{Id: req.SandboxId, DiscardUncommitted: true})
	return &fleetv1.CloseVolumeResponse{}, err
}
