package scheduler

import (
	"cmp"
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// unknownOn finds one of the VMs that a worker keeps in quarantine.
func (s *scheduler) unknownOn(worker, id string) (*fleetv1.Report, *fleetv1.SandboxStatus, error) {
	beat, _ := s.fleet.lastBeat(worker)
	if beat == nil {
		return nil, nil, apierr.NoWorker.New("no worker %q is being heard; `airlock worker ls` lists them", worker)
	}
	for _, status := range beat.Sandboxes {
		if status.SandboxId == id {
			return beat, status, nil
		}
	}
	return nil, nil, apierr.NoSandbox.New("worker %s has no unknown sandbox %q; `airlock worker ls` lists those that it has", worker, id)
}

func (s *scheduler) DiscardSandbox(ctx context.Context, req *airlockv1.DiscardSandboxRequest) (*emptypb.Empty, error) {
	_, status, err := s.unknownOn(req.Name, req.SandboxId)
	if err == nil {
		order := &fleetv1.Order{Action: &fleetv1.Order_Destroy_{Destroy: &fleetv1.Order_Destroy{Quarantined: true}}}
		_, err = s.insist(ctx, stay{req.SandboxId, req.Name, status.Generation}, order)
	}
	return &emptypb.Empty{}, err
}

func (s *scheduler) AdoptSandbox(ctx context.Context, req *airlockv1.AdoptSandboxRequest) (*emptypb.Empty, error) {
	resp, tenant := new(emptypb.Empty), ""
	err := s.mutate(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		beat, status, err := s.unknownOn(req.Name, req.SandboxId)
		if err != nil {
			return nil, err
		}
		tenant = status.Tenant
		return &emptypb.Empty{}, adopt(ctx, q, beat, status)
	})
	switch {
	case violates(err, "worker_capacity"):
		return nil, apierr.WrongState.New("worker %s is draining, or has no room for it", req.Name)
	case violates(err, "sandboxes_tenant_id_fkey"):
		return nil, apierr.NoTenant.New("sandbox %s is of the tenant %q, which the record lacks; create that first", req.SandboxId, tenant)
	case violates(err, "sandboxes_pkey"):
		return nil, apierr.WrongState.New("worker %s and the record do not agree on whose sandbox %s is", req.Name, req.SandboxId)
	case err != nil || tenant == "":
		return resp, err
	}
	// The record's rules are in force before it can run again.
	row, err := s.db.SandboxGet(ctx, db.SandboxGetParams{ID: req.SandboxId, TenantID: tenant})
	if err == nil {
		_, err = s.confirm(ctx, row).await(ctx)
	}
	return resp, cmp.Or(err, s.enforce(ctx, tenant, req.SandboxId))
}

func adopt(ctx context.Context, q *db.Queries, beat *fleetv1.Report, status *fleetv1.SandboxStatus) error {
	sh := shape.FromProto(status.Shape)
	if err := q.TenantHoldSandboxes(ctx, status.Tenant); err != nil {
		return err
	}
	row, err := q.SandboxLock(ctx, db.SandboxLockParams{ID: status.SandboxId, TenantID: status.Tenant})
	// The worker has left this VM's room out of its capacity.
	if err := q.WorkerWiden(ctx, db.WorkerWidenParams{Name: beat.Worker, Cpus: sh.CPUs, MemoryMib: sh.MemoryMiB}); err != nil {
		return err
	}
	if errors.Is(err, pgx.ErrNoRows) {
		return q.SandboxInsertAdopted(ctx, db.SandboxInsertAdoptedParams{
			ID: status.SandboxId, TenantID: status.Tenant, Template: sh.Template, Cpus: sh.CPUs, MemoryMib: sh.MemoryMiB, DiskMib: sh.DiskMiB,
			Worker: beat.Worker, Generation: status.Generation, Vmm: beat.Vmm, Emulated: beat.Emulated,
		})
	}
	if err != nil {
		return err
	}
	if _, _, ok := lifecycle.Next(row.State, row.State, lifecycle.Adopt); !ok {
		return apierr.WrongState.New("sandbox %s is %s; only one that is suspended or has failed can be given this VM in place of what it has", row.ID, row.State)
	}
	c := newChange(q, row)
	c.setGeneration(status.Generation)
	c.Worker, c.Vmm, c.Emulated, c.ImageID = beat.Worker, beat.Vmm, beat.Emulated, nil
	c.FailureReason, c.FailureConsole, c.ExpireTime = "", "", nil
	return cmp.Or(c.apply(ctx, lifecycle.Adopt, nil), c.save(ctx))
}
