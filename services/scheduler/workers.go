package scheduler

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

func errNoSuchWorker(name string) error {
	return apierr.NoWorker.New("there is no worker %q; `airlock worker ls` lists them", name)
}

func (s *scheduler) ListWorkers(ctx context.Context, req *airlockv1.ListWorkersRequest) (*airlockv1.ListWorkersResponse, error) {
	size := pageSize(req.PageSize)
	rows, err := s.db.WorkerList(ctx, db.WorkerListParams{After: req.PageToken, PageSize: size + 1})
	resp := new(airlockv1.ListWorkersResponse)
	if len(rows) > int(size) {
		rows, resp.NextPageToken = rows[:size], rows[size-1].Name
	}
	for _, row := range rows {
		resp.Workers = append(resp.Workers, s.describeWorker(row))
	}
	return resp, err
}

func (s *scheduler) describeWorker(row db.Worker) *airlockv1.Worker {
	w := &airlockv1.Worker{
		Name: row.Name, State: airlockv1.Worker_SILENT, Draining: row.Draining, Address: row.Address, ReportTime: timestamppb.New(row.ReportTime),
		Capacity: &airlockv1.Worker_Resources{Cpus: row.Cpus, MemoryMib: row.MemoryMib, Sandboxes: row.Sandboxes},
		Used:     &airlockv1.Worker_Resources{Cpus: row.UsedCpus, MemoryMib: row.UsedMemoryMib, Sandboxes: row.UsedSandboxes},
	}
	beat, snapshots := s.fleet.lastBeat(row.Name)
	if row.Lost {
		w.State = airlockv1.Worker_LOST
	} else if beat != nil {
		w.State, w.Vmm, w.VmmVersion, w.Emulated = airlockv1.Worker_READY, beat.Vmm, beat.Platform.GetVmmVersion(), beat.Emulated
		w.Templates, w.CachedSnapshots = beat.Templates, int32(snapshots)
		for _, pool := range beat.Pools {
			w.WarmVms += pool.Ready
		}
		for _, status := range beat.Sandboxes {
			w.UnknownSandboxes = append(w.UnknownSandboxes, status.SandboxId)
		}
	}
	return w
}

func (s *scheduler) DeleteWorker(ctx context.Context, req *airlockv1.DeleteWorkerRequest) (*emptypb.Empty, error) {
	resp := new(emptypb.Empty)
	err := s.mutate(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		w, err := q.WorkerLock(ctx, req.Name)
		beat, _ := s.fleet.lastBeat(req.Name)
		switch {
		case errors.Is(err, pgx.ErrNoRows), w.Removed:
			return nil, errNoSuchWorker(req.Name)
		case err != nil:
			return nil, err
		case w.UsedSandboxes > 0 && !w.Lost:
			return nil, apierr.WrongState.New("worker %s has %d sandboxes; drain it first, or wait until it shows as lost", w.Name, w.UsedSandboxes)
		case len(beat.GetSandboxes()) > 0:
			return nil, apierr.WrongState.New("worker %s has VMs that the record does not know; adopt or discard them first", w.Name)
		}
		return &emptypb.Empty{}, q.WorkerRemove(ctx, req.Name)
	})
	if err != nil {
		return nil, err
	}
	s.fleet.with(req.Name, func(m *member) { m.closed = true })
	s.bus.RollCall()
	return resp, s.lose(ctx, req.Name)
}
