// Package workers keeps the record's side of the fleet: it answers workers' reports,
// gives up those that are lost, and serves the operator's calls about them.
package workers

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/jobs"
	"github.com/airlock/airlock/services/scheduler/internal/paging"
	"github.com/airlock/airlock/services/scheduler/internal/sandboxes"
)

// Service is the API's WorkerService.
type Service struct {
	airlockv1.UnsafeWorkerServiceServer
	*sandboxes.Adopter
	*Identities

	DB     *database.DB
	View   *fleet.View
	Bus    bus.SchedulerSide
	Jobs   *jobs.Runner
	Mover  *sandboxes.Mover
	Losses *Losses
}

func errNoSuchWorker(name string) error {
	return apierr.NoWorker.New("there is no worker %q; `airlock worker ls` lists them", name)
}

// ListWorkers implements the API's call.
func (s *Service) ListWorkers(
	ctx context.Context, req *airlockv1.ListWorkersRequest,
) (*airlockv1.ListWorkersResponse, error) {
	size := paging.Size(req.PageSize)
	rows, err := s.DB.WorkerList(ctx, db.WorkerListParams{After: req.PageToken, PageSize: size + 1})
	if err != nil {
		return nil, err
	}
	resp := new(airlockv1.ListWorkersResponse)
	rows, resp.NextPageToken = paging.Cut(rows, size, func(last db.Worker) string { return last.Name })
	for _, row := range rows {
		resp.Workers = append(resp.Workers, s.describe(row))
	}
	return resp, nil
}

func (s *Service) describe(row db.Worker) *airlockv1.Worker {
	w := &airlockv1.Worker{
		Name:       row.Name,
		State:      airlockv1.Worker_SILENT,
		Draining:   row.Draining,
		Address:    row.Address,
		ReportTime: timestamppb.New(row.ReportTime),
		Capacity:   &airlockv1.Worker_Resources{Cpus: row.Cpus, MemoryMib: row.MemoryMib, Sandboxes: row.Sandboxes},
		Used: &airlockv1.Worker_Resources{Cpus: row.UsedCpus, MemoryMib: row.UsedMemoryMib,
			Sandboxes: row.UsedSandboxes},
	}
	if row.Lost {
		w.State = airlockv1.Worker_LOST
		return w
	}
	beat, snapshots := s.View.LastBeat(row.Name)
	if beat == nil {
		return w
	}
	w.State = airlockv1.Worker_READY
	if beat.Unfit != "" {
		w.State = airlockv1.Worker_UNFIT
		w.Problem = beat.Unfit
	}
	w.Vmm = beat.Vmm
	w.VmmVersion = beat.Platform.GetVmmVersion()
	w.Emulated = beat.Emulated
	w.DiskHeldBytes = beat.Capacity.GetDiskHeldMib() << 20
	w.DiskFreeBytes = beat.Capacity.GetDiskFreeMib() << 20
	w.Templates = beat.Templates
	w.CachedSnapshots = int32(snapshots)
	for _, pool := range beat.Pools {
		w.WarmVms += pool.Ready
	}
	for _, status := range beat.Sandboxes {
		w.UnknownSandboxes = append(w.UnknownSandboxes, status.SandboxId)
	}
	return w
}

// DrainWorker implements the API's call.
func (s *Service) DrainWorker(
	ctx context.Context, req *airlockv1.DrainWorkerRequest,
) (*airlockv1.DrainWorkerResponse, error) {
	if err := s.setDraining(ctx, req.Name, true); err != nil {
		return nil, err
	}
	return jobs.Start(ctx, s.Jobs, "drain "+req.Name, func(ctx context.Context) (*airlockv1.DrainWorkerResponse, error) {
		return s.Mover.MoveAll(ctx, req.Name)
	}).Wait(ctx)
}

// UndrainWorker implements the API's call.
func (s *Service) UndrainWorker(ctx context.Context, req *airlockv1.UndrainWorkerRequest) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, s.setDraining(ctx, req.Name, false)
}

func (s *Service) setDraining(ctx context.Context, name string, draining bool) error {
	changed, err := s.DB.WorkerSetDraining(ctx, db.WorkerSetDrainingParams{Name: name, Draining: draining})
	if err != nil {
		return err
	}
	if changed == 0 {
		return errNoSuchWorker(name)
	}
	w, err := s.DB.WorkerGet(ctx, name)
	if err != nil {
		return err
	}
	s.View.NoteWorker(w)
	s.Bus.RollCall() // A draining worker keeps no pools.
	return nil
}

// DeleteWorker implements the API's call.
func (s *Service) DeleteWorker(ctx context.Context, req *airlockv1.DeleteWorkerRequest) (*emptypb.Empty, error) {
	resp := new(emptypb.Empty)
	err := s.DB.Once(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		w, err := q.WorkerLock(ctx, req.Name)
		beat, _ := s.View.LastBeat(req.Name)
		switch {
		case errors.Is(err, pgx.ErrNoRows), w.Removed:
			return nil, errNoSuchWorker(req.Name)
		case err != nil:
			return nil, err
		case req.Force:
			return &emptypb.Empty{}, remove(ctx, q, req.Name)
		case w.UsedSandboxes > 0 && !w.Lost:
			return nil, apierr.WrongState.New(
				"worker %s has %d sandboxes; drain it first, or wait until it shows as lost", w.Name, w.UsedSandboxes)
		case len(beat.GetSandboxes()) > 0:
			return nil, apierr.WrongState.New(
				"worker %s has VMs that the record does not know; adopt or discard them first", w.Name)
		}
		disks, err := q.SandboxListKeptDisks(ctx, w.Name)
		if err != nil {
			return nil, err
		}
		if len(disks) > 0 && !w.Lost {
			return nil, apierr.WrongState.New(
				"worker %s has the disks of %d failed sandboxes; drain it first", w.Name, len(disks))
		}
		return &emptypb.Empty{}, remove(ctx, q, req.Name)
	})
	if err != nil {
		return nil, err
	}
	s.View.NoteRemoved(req.Name)
	s.Bus.RollCall()
	return resp, s.Losses.giveUp(ctx, req.Name)
}

// remove also has gateways ask, and so drop their routes to the worker.
func remove(ctx context.Context, q *db.Queries, worker string) error {
	if err := q.WorkerRemove(ctx, worker); err != nil {
		return err
	}
	return q.KeyEpochAdvance(ctx, db.KeyEpochAdvanceParams{})
}
