package sandboxes

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/jobs"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
	"github.com/airlock/airlock/services/scheduler/internal/placement"
)

const (
	// maxMoves bounds the sandboxes that one drain moves at a time.
	maxMoves = 8
	// maxVacating bounds those that are suspended at a time for a stack that is stopping.
	maxVacating = 16
	// resumeRetry spaces the tries at a resume that no caller asked for.
	resumeRetry = 10 * time.Second
)

// Mover takes sandboxes off their workers, and resumes those that should run elsewhere.
type Mover struct {
	db          *database.DB
	view        *fleet.View
	driver      *Driver
	transitions *Transitions
}

// MoveAll empties a worker that is draining. It needs one round, since the record
// lets nothing new onto that worker.
func (m *Mover) MoveAll(ctx context.Context, worker string) (*airlockv1.DrainWorkerResponse, error) {
	rows, err := m.db.SandboxListForWorker(ctx, worker)
	if err != nil {
		return nil, err
	}
	problems := make([]error, len(rows))
	var group errgroup.Group
	group.SetLimit(maxMoves)
	for i, row := range rows {
		group.Go(func() error {
			defer daemon.Recover(ctx, "move", &problems[i])
			problems[i] = m.move(AsTenant(ctx, row.TenantID), worker, row.ID)
			return nil
		})
	}
	_ = group.Wait() // Each has put its error into problems.
	resp := new(airlockv1.DrainWorkerResponse)
	if resp.Unmoved, err = m.storeDisks(ctx, worker); err != nil {
		return nil, err
	}
	for i, problem := range problems {
		if problem == nil {
			resp.Moved++
			continue
		}
		unmoved := &airlockv1.DrainWorkerResponse_Unmoved{SandboxId: rows[i].ID, Problem: apierr.ToProblem(problem)}
		resp.Unmoved = append(resp.Unmoved, unmoved)
	}
	return resp, nil
}

// storeDisks frees a worker of its failed sandboxes' disks, and lists those that it still has.
func (m *Mover) storeDisks(ctx context.Context, worker string) ([]*airlockv1.DrainWorkerResponse_Unmoved, error) {
	rows, err := m.db.SandboxListKeptDisks(ctx, worker)
	if err != nil {
		return nil, err
	}
	var unmoved []*airlockv1.DrainWorkerResponse_Unmoved
	for _, row := range rows {
		if _, err := m.driver.storeDisk(ctx, row).Wait(ctx); err != nil {
			unmoved = append(unmoved, &airlockv1.DrainWorkerResponse_Unmoved{SandboxId: row.ID, Problem: apierr.ToProblem(err)})
		}
	}
	return unmoved, nil
}

// move suspends a sandbox, and resumes it if it was running. One that has nowhere to go is left running.
func (m *Mover) move(ctx context.Context, from, id string) error {
	req := &airlockv1.SuspendSandboxRequest{Id: id}
	row, err := m.transitions.request(ctx, req, id, func(c *change, _ []string) (*fleetv1.Ticket, error) {
		if c.Worker != from || !lifecycle.Placed(c.State) {
			return nothingToDo()
		}
		return c.ticket(c.beginMove(ctx, m.view))
	})
	if err == nil && row.WantsResume {
		_, err = m.resume(ctx, row).Wait(ctx)
	}
	if err == nil {
		return nil
	}
	if _, gone := Find(ctx, m.db.Queries, id); apierr.NoSandbox.Has(gone) {
		return nil
	}
	return err
}

func (c *change) beginMove(ctx context.Context, view *fleet.View) error {
	w, err := c.q.WorkerGet(ctx, c.Worker)
	if err != nil {
		return err
	}
	if !w.Draining {
		return apierr.WrongState.New("the drain was called off")
	}
	c.WantsResume = c.State == lifecycle.Running
	if beat, _ := view.LastBeat(c.Worker); c.WantsResume && beat != nil {
		platform, _ := proto.Marshal(beat.Platform) // It has just been unmarshalled.
		if err := c.claimRoom(ctx, view, db.Capture{Platform: platform}); err != nil {
			return err
		}
	}
	return c.beginSuspend(ctx)
}

// claimRoom fails if a sandbox could not resume elsewhere. Those that ask take
// turns, and each counts against the next once it wants to resume.
func (c *change) claimRoom(ctx context.Context, view *fleet.View, capture db.Capture) error {
	if err := c.q.RoomLock(ctx); err != nil {
		return err
	}
	promised, err := c.q.RoomPromised(ctx)
	if err != nil {
		return err
	}
	return view.CheckRoom(
		fleet.Need{Shape: shapeOfRow(c.Sandbox), Capture: &capture},
		placement.Resources{CPUs: promised.Cpus, MemoryMiB: promised.MemoryMib, Sandboxes: promised.Sandboxes})
}

// resume wakes a sandbox that a move or a recovery has left suspended.
func (m *Mover) resume(ctx context.Context, row db.Sandbox) job {
	return m.driver.runOnce(ctx, "resume", placementOf(row), 0, func(ctx context.Context) (db.Sandbox, error) {
		ctx = AsTenant(ctx, row.TenantID)
		req := &airlockv1.ResumeSandboxRequest{Id: row.ID}
		after, why := m.transitions.request(ctx, req, row.ID, func(c *change, full []string) (*fleetv1.Ticket, error) {
			if !c.WantsResume {
				return nothingToDo()
			}
			return c.beginResume(ctx, m.view, false, full)
		})
		if _, public := apierr.KindOf(why); !public {
			return after, why
		}
		_, err := m.driver.update(ctx, row, func(_ context.Context, c *change) error {
			c.noteProblem(why, 0)
			c.wantSize(shape.Shape{}) // The next try is at its old size.
			return nil
		})
		if err != nil {
			return row, err
		}
		return row, why
	})
}

// ResumeWaiting starts the resumes that moves and recoveries are still owed.
func (m *Mover) ResumeWaiting(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, database.QueryDeadline)
	defer cancel()
	rows, err := m.db.SandboxListToResume(ctx, time.Now().Add(-resumeRetry))
	if err != nil {
		return err
	}
	for _, row := range rows {
		m.resume(ctx, row)
	}
	return nil
}

// Vacate suspends all sandboxes of workers that are about to stop. It goes round
// again, for those that work in progress has started meanwhile.
func (m *Mover) Vacate(ctx context.Context, req *fleetv1.VacateRequest) (*fleetv1.VacateResponse, error) {
	for {
		var left []db.SandboxListForWorkerRow
		for _, worker := range req.Workers {
			rows, err := m.db.SandboxListForWorker(ctx, worker)
			if err != nil {
				return nil, err
			}
			left = append(left, rows...)
		}
		if len(left) == 0 {
			return &fleetv1.VacateResponse{}, nil
		}
		var group errgroup.Group
		group.SetLimit(maxVacating)
		for _, row := range left {
			group.Go(jobs.Recovering(ctx, func() error { return m.vacate(AsTenant(ctx, row.TenantID), row.ID) }))
		}
		if err := group.Wait(); err != nil {
			return nil, err
		}
	}
}

// vacate suspends a sandbox, or sees its deletion through.
func (m *Mover) vacate(ctx context.Context, id string) error {
	_, why := m.transitions.SuspendSandbox(ctx, &airlockv1.SuspendSandboxRequest{Id: id})
	row, err := m.db.SandboxGet(ctx, db.SandboxGetParams{ID: id, TenantID: tenantOf(ctx)})
	if err != nil {
		return err
	}
	if row.State == lifecycle.Deleting {
		if row, err = m.driver.drive(ctx, row).Wait(ctx); err != nil {
			return err
		}
	}
	if !lifecycle.Placed(row.State) {
		return nil
	}
	return why
}
