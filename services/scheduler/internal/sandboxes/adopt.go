package sandboxes

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// Adopter lets the operator decide on the VMs that the record does not know.
type Adopter struct {
	db       *database.DB
	view     *fleet.View
	orders   *fleet.Orders
	driver   *Driver
	enforcer *Enforcer
}

// findQuarantined finds one of the VMs that a worker keeps in quarantine, and that worker's heartbeat.
func (a *Adopter) findQuarantined(worker, id string) (*fleetv1.Report, *fleetv1.SandboxStatus, error) {
	beat, _ := a.view.LastBeat(worker)
	if beat == nil {
		return nil, nil, apierr.NoWorker.New("no worker %q is being heard; `airlock worker ls` lists them", worker)
	}
	for _, status := range beat.Sandboxes {
		if status.SandboxId == id {
			return beat, status, nil
		}
	}
	return nil, nil, apierr.NoSandbox.New(
		"worker %s has no unknown sandbox %q; `airlock worker ls` lists those that it has", worker, id)
}

// DiscardSandbox implements the API's call.
func (a *Adopter) DiscardSandbox(ctx context.Context, req *airlockv1.DiscardSandboxRequest) (*emptypb.Empty, error) {
	_, status, err := a.findQuarantined(req.Name, req.SandboxId)
	if err != nil {
		return nil, err
	}
	p := fleet.Placement{SandboxID: req.SandboxId, Worker: req.Name, Generation: status.Generation}
	order := &fleetv1.Order{Action: &fleetv1.Order_Destroy_{Destroy: &fleetv1.Order_Destroy{Quarantined: true}}}
	_, err = a.orders.SendUntilAnswered(ctx, p, order)
	return &emptypb.Empty{}, err
}

// AdoptSandbox implements the API's call.
func (a *Adopter) AdoptSandbox(ctx context.Context, req *airlockv1.AdoptSandboxRequest) (*emptypb.Empty, error) {
	resp := new(emptypb.Empty)
	var tenant string // It stays empty in a repeated call.
	err := a.db.Once(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		beat, status, err := a.findQuarantined(req.Name, req.SandboxId)
		if err != nil {
			return nil, err
		}
		tenant = status.Tenant
		return &emptypb.Empty{}, adopt(ctx, q, beat, status)
	})
	switch {
	case workerIsFull(err):
		return nil, apierr.WrongState.New("worker %s is draining, or has no room for it", req.Name)
	case database.Violates(err, "sandboxes_tenant_id_fkey"):
		return nil, apierr.NoTenant.New(
			"sandbox %s is of the tenant %q, which the record lacks; create that first", req.SandboxId, tenant)
	case database.Violates(err, "sandboxes_pkey"):
		return nil, apierr.WrongState.New(
			"worker %s and the record do not agree on whose sandbox %s is", req.Name, req.SandboxId)
	case err != nil || tenant == "":
		return resp, err
	}
	row, err := a.db.SandboxGet(ctx, db.SandboxGetParams{ID: req.SandboxId, TenantID: tenant})
	if err != nil {
		return nil, err
	}
	if _, err := a.driver.align(ctx, row).Wait(ctx); err != nil {
		return nil, err
	}
	// The record's rules are in force before it can run again.
	return resp, a.enforcer.Enforce(ctx, tenant, req.SandboxId)
}

func adopt(ctx context.Context, q *db.Queries, beat *fleetv1.Report, status *fleetv1.SandboxStatus) error {
	sh := shape.FromProto(status.Shape)
	if err := q.TenantHoldSandboxes(ctx, status.Tenant); err != nil {
		return err
	}
	row, err := q.SandboxLock(ctx, db.SandboxLockParams{ID: status.SandboxId, TenantID: status.Tenant})
	recorded := !errors.Is(err, pgx.ErrNoRows)
	if recorded && err != nil {
		return err
	}
	// The worker has left this VM's room out of its capacity.
	err = q.WorkerWiden(ctx, db.WorkerWidenParams{Name: beat.Worker, Cpus: sh.CPUs, MemoryMib: sh.MemoryMiB})
	if err != nil {
		return err
	}
	if !recorded {
		return q.SandboxInsertAdopted(ctx, db.SandboxInsertAdoptedParams{
			ID:         status.SandboxId,
			TenantID:   status.Tenant,
			Template:   sh.Template,
			Cpus:       sh.CPUs,
			MemoryMib:  sh.MemoryMiB,
			DiskMib:    sh.DiskMiB,
			Worker:     beat.Worker,
			Generation: status.Generation,
			Vmm:        beat.Vmm,
			Emulated:   beat.Emulated,
			Mounts:     adoptedMounts(status).Encode(),
		})
	}
	if _, _, ok := lifecycle.Next(row.State, row.State, lifecycle.Adopt); !ok {
		return apierr.WrongState.New(
			"sandbox %s is %s; only one that is suspended or has failed can be given this VM in place of what it has",
			row.ID, row.State)
	}
	c := newChange(q, row)
	c.setGeneration(status.Generation)
	c.setSize(sh)
	c.Worker = beat.Worker
	c.Vmm = beat.Vmm
	c.Emulated = beat.Emulated
	c.StoredCaptureID = nil
	c.KeptCaptureIDs = []int64{unknownCaptures}
	c.ExpireTime = nil
	c.clearFailure()
	if err := c.apply(ctx, lifecycle.Adopt, nil); err != nil {
		return err
	}
	return c.save(ctx)
}
