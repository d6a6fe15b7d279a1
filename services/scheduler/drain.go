package scheduler

import (
	"cmp"
	"context"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/telemetry"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
	"github.com/airlock/airlock/services/scheduler/internal/placement"
)

const (
	// maxMoves bounds the sandboxes that one drain moves at a time.
	maxMoves = 8
	// resumeRetry spaces the tries at a resume that no caller asked for.
	resumeRetry = 10 * time.Second
)

func (s *scheduler) setDraining(ctx context.Context, name string, draining bool) error {
	if n, err := s.db.WorkerSetDraining(ctx, db.WorkerSetDrainingParams{Name: name, Draining: draining}); n == 0 {
		return cmp.Or(err, errNoSuchWorker(name))
	}
	w, err := s.db.WorkerGet(ctx, name)
	if err == nil {
		s.noteWorker(w)
		s.bus.RollCall() // For its pools.
	}
	return err
}

func (s *scheduler) UndrainWorker(ctx context.Context, req *airlockv1.UndrainWorkerRequest) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, s.setDraining(ctx, req.Name, false)
}

func (s *scheduler) DrainWorker(ctx context.Context, req *airlockv1.DrainWorkerRequest) (*airlockv1.DrainWorkerResponse, error) {
	if err := s.setDraining(ctx, req.Name, true); err != nil {
		return nil, err
	}
	select {
	case result := <-s.work.DoChan("drain "+req.Name, func() (any, error) { return s.drain(telemetry.Carry(s.life, ctx), req.Name) }):
		return result.Val.(*airlockv1.DrainWorkerResponse), result.Err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// drain needs one round, since the record now lets nothing new onto the worker.
func (s *scheduler) drain(ctx context.Context, worker string) (*airlockv1.DrainWorkerResponse, error) {
	rows, err := s.db.SandboxListForWorker(ctx, worker)
	problems := make([]error, len(rows))
	var group errgroup.Group
	group.SetLimit(maxMoves)
	for i, row := range rows {
		group.Go(func() error {
			problems[i] = s.move(asTenant(ctx, row.TenantID), worker, row.ID)
			return nil
		})
	}
	resp := new(airlockv1.DrainWorkerResponse)
	err = cmp.Or(group.Wait(), err)
	for i, problem := range problems {
		if problem == nil {
			resp.Moved++
		} else {
			resp.Unmoved = append(resp.Unmoved, &airlockv1.DrainWorkerResponse_Unmoved{SandboxId: rows[i].ID, Problem: apierr.ToProblem(problem)})
		}
	}
	return resp, err
}

// move suspends a sandbox, and resumes it if it was running. One that has nowhere
// to go is left running.
func (s *scheduler) move(ctx context.Context, from, id string) error {
	row, err := s.request(ctx, &airlockv1.SuspendSandboxRequest{Id: id}, id, func(c *change, _ []string) (*fleetv1.Ticket, error) {
		if c.Worker != from || !lifecycle.Placed(c.State) {
			return nothingToDo()
		}
		if w, err := c.q.WorkerGet(ctx, from); err != nil || !w.Draining {
			return nil, cmp.Or(err, apierr.WrongState.New("the drain was called off"))
		}
		if c.WantsResume = c.State == lifecycle.Running; c.WantsResume {
			beat, _ := s.fleet.lastBeat(from)
			platform, _ := proto.Marshal(beat.GetPlatform()) // It has just been unmarshalled.
			if err := s.claimRoom(ctx, c, db.Image{Platform: platform}); err != nil && beat != nil {
				return nil, err
			}
		}
		return c.ticket(c.beginSuspend(ctx))
	})
	if err == nil && row.WantsResume {
		_, err = s.resumeUnasked(ctx, row).await(ctx)
	}
	if err != nil {
		if _, gone := find(ctx, id, s.db.SandboxGet); apierr.NoSandbox.Has(gone) {
			return nil
		}
	}
	return err
}

// claimRoom says why a sandbox should not be put away to resume elsewhere. Those
// that ask take turns, and each counts against the next once it wants to resume.
func (s *scheduler) claimRoom(ctx context.Context, c *change, image db.Image) error {
	if err := c.q.RoomLock(ctx); err != nil {
		return err
	}
	promised, err := c.q.RoomPromised(ctx)
	return cmp.Or(err, s.fleet.canPlace(need{shape: shapeOfRow(c.Sandbox), image: &image},
		placement.Resources{CPUs: promised.Cpus, MemoryMiB: promised.MemoryMib, Sandboxes: promised.Sandboxes}))
}

// resumeUnasked wakes a sandbox that a move or a recovery has left suspended.
func (s *scheduler) resumeUnasked(ctx context.Context, row db.Sandbox) job {
	return s.once(ctx, "resume", stayOf(row), 0, func(ctx context.Context) (db.Sandbox, error) {
		ctx = asTenant(ctx, row.TenantID)
		after, why := s.request(ctx, &airlockv1.ResumeSandboxRequest{Id: row.ID}, row.ID, func(c *change, full []string) (*fleetv1.Ticket, error) {
			if !c.WantsResume {
				return nothingToDo()
			}
			return s.planResume(ctx, c, false, full)
		})
		if why == nil {
			return after, nil
		}
		_, err := s.update(ctx, row, func(_ context.Context, c *change) error {
			c.noteProblem(why, 0)
			return nil
		})
		return row, cmp.Or(err, why)
	})
}

func (s *scheduler) resumeWaiting(ctx context.Context) error {
	listing, cancel := context.WithTimeout(ctx, queryDeadline)
	defer cancel()
	rows, err := s.db.SandboxListToResume(listing, time.Now().Add(-resumeRetry))
	for _, row := range rows {
		s.resumeUnasked(ctx, row)
	}
	return err
}
