package sandboxes

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
	"github.com/airlock/airlock/services/scheduler/internal/volumes"
)

// Volumes is the API's VolumeService.
type Volumes struct {
	airlockv1.UnsafeVolumeServiceServer
	volumes.Catalog
	driver      *Driver
	transitions *Transitions
}

// CommitVolumes implements the API's call.
func (v *Volumes) CommitVolumes(
	ctx context.Context, req *airlockv1.CommitVolumesRequest,
) (*airlockv1.CommitVolumesResponse, error) {
	if err := v.transitions.commitVolumes(ctx, req.SandboxId); err != nil {
		return nil, err
	}
	rows, err := v.DB.VolumeListWrittenBy(ctx, req.SandboxId)
	if err != nil {
		return nil, err
	}
	described, err := volumes.Describe(ctx, v.DB.Queries, rows...)
	return &airlockv1.CommitVolumesResponse{Volumes: described}, err
}

// commitVolumes heeds no idempotency key, since one more commit does no harm.
func (t *Transitions) commitVolumes(ctx context.Context, id string) error {
	ctx = AsTenant(ctx, tenantOf(ctx))
	req := &airlockv1.CommitVolumesRequest{SandboxId: id}
	ticket, row, err := t.begin(ctx, req, id, func(c *change, _ []string) (*fleetv1.Ticket, error) {
		if err := c.planCommit(ctx); err != nil || c.PendingCaptureID == nil {
			return new(fleetv1.Ticket), err
		}
		return &fleetv1.Ticket{ImageId: *c.PendingCaptureID}, nil
	})
	if err != nil || ticket.ImageId == 0 {
		return err
	}
	t.driver.driveCapture(ctx, row) // The capture goes ahead even if the caller has just left.
	// It is pruned once it has been stored.
	if _, err := t.driver.awaitCapture(ctx, id, ticket.ImageId); !errors.Is(err, pgx.ErrNoRows) {
		return err
	}
	return nil
}

// planCommit begins no capture of a sandbox that is in the store, since that was a commit.
func (c *change) planCommit(ctx context.Context) error {
	switch {
	case !writesVolumes(c.Sandbox):
		return apierr.WrongState.New("sandbox %s is no volume's writer; `airlock get %[1]s` shows what it has", c.ID)
	case c.PendingCaptureID != nil:
		return errBusy
	case c.Helper && (c.State != lifecycle.Running || c.Epoch > 1):
		return apierr.Interrupted.New("the sandbox that served the call was stopped, and nothing was written; try again")
	case c.State == lifecycle.Lost:
		return unusable(c.Sandbox)
	case lifecycle.Placed(c.State):
		return c.beginCommit(ctx)
	case c.DiskGeneration > 0:
		if err := c.beginStoringDisk(ctx, diskOf(c.Sandbox)); err != nil || c.PendingCaptureID != nil {
			return err
		}
		return apierr.WrongState.New("the disk of sandbox %s has gone with its worker", c.ID)
	case c.State == lifecycle.Failed && !c.DiskStored:
		return unusable(c.Sandbox)
	}
	return nil
}

// storeCommit records a pending capture that has only volumes.
func (c *change) storeCommit(ctx context.Context, captured *fleetv1.SandboxStatus_Captured) error {
	if err := c.recordCapture(ctx, captured, true); err != nil {
		return err
	}
	// The last checkpoint's memory no longer fits the volumes, so another is due at once.
	c.CheckpointTime = time.Time{}
	c.CheckpointStep = -1
	return nil
}

// ResizeVolume implements the API's call.
func (v *Volumes) ResizeVolume(ctx context.Context, req *airlockv1.ResizeVolumeRequest) (*airlockv1.Volume, error) {
	err := v.DB.Once(ctx, req, new(emptypb.Empty), func(q *db.Queries) (proto.Message, error) {
		row, err := volumes.FindAndLock(ctx, q, req.Id)
		if err != nil {
			return nil, err
		}
		if req.SizeMib < row.SizeMib {
			return nil, apierr.Invalid.New("a volume can only grow, and %q has %d MiB", row.Name, row.SizeMib)
		}
		if err := q.VersionCheckQuota(ctx, row.TenantID); err != nil {
			return nil, err
		}
		return &emptypb.Empty{}, q.VolumeGrow(ctx, db.VolumeGrowParams{ID: row.ID, SizeMib: req.SizeMib})
	})
	if err != nil {
		return nil, cmp.Or(record.OverQuota(err), err)
	}
	grown, err := v.GetVolume(ctx, &airlockv1.GetVolumeRequest{Id: req.Id})
	if err != nil || grown.WriterId == "" {
		return grown, err
	}
	return grown, apierr.Partly(v.growWriter(AsTenant(ctx, tenantOf(ctx)), grown.WriterId))
}

// growWriter tells the VM that a sandbox has once it is at rest. Any later one starts with the new size.
func (v *Volumes) growWriter(ctx context.Context, id string) error {
	wait := func(*change, []string) (*fleetv1.Ticket, error) { return nothingToDo() }
	_, row, err := v.transitions.begin(ctx, &airlockv1.GetSandboxRequest{Id: id}, id, wait)
	if apierr.NoSandbox.Has(err) || apierr.NotRunning.Has(err) {
		return nil
	}
	if err != nil || !lifecycle.Placed(row.State) {
		return err
	}
	sized, err := volumesToStart(ctx, v.DB.Queries, row)
	if err != nil {
		return err
	}
	grow := &fleetv1.Order_GrowVolumes{Volumes: sized}
	_, err = v.driver.send(ctx, row, &fleetv1.Order{Action: &fleetv1.Order_GrowVolumes_{GrowVolumes: grow}})
	return err
}
