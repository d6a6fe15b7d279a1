package scheduler

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// keptFailures is how many failed steps a sandbox remembers for their callers.
const keptFailures = 64

// change is a sandbox's row, locked in a transaction, and as it is about to be.
type change struct {
	db.Sandbox
	q     *db.Queries
	was   db.Sandbox
	dirty bool
}

func newChange(q *db.Queries, row db.Sandbox) *change { return &change{Sandbox: row, q: q, was: row} }

// update edits a sandbox if it is still in the row's state and step, and returns
// it as it then is.
func (s *scheduler) update(ctx context.Context, row db.Sandbox, edit func(context.Context, *change) error) (db.Sandbox, error) {
	return s.updateAny(ctx, row, func(ctx context.Context, c *change) error {
		if c.State != row.State || c.Step != row.Step {
			return nil
		}
		return edit(ctx, c)
	})
}

// finish is update in one statement, for the changes whose end touches no snapshot.
func (s *scheduler) finish(ctx context.Context, row db.Sandbox) (db.Sandbox, error) {
	ctx, cancel := context.WithTimeout(ctx, queryDeadline)
	defer cancel()
	next, _, _ := lifecycle.Next(row.State, row.PriorState, lifecycle.Finish)
	after, err := s.db.SandboxFinish(ctx, db.SandboxFinishParams{ID: row.ID, Was: row.State, Step: row.Step, State: next, PoolHit: row.PoolHit, TemplateDigest: row.TemplateDigest})
	if errors.Is(err, pgx.ErrNoRows) {
		return s.db.SandboxGet(ctx, db.SandboxGetParams{ID: row.ID, TenantID: row.TenantID})
	}
	return after, err
}

// updateAny is update whatever has become of the sandbox.
func (s *scheduler) updateAny(ctx context.Context, row db.Sandbox, edit func(context.Context, *change) error) (db.Sandbox, error) {
	ctx, cancel := context.WithTimeout(ctx, queryDeadline)
	defer cancel()
	err := pgx.BeginFunc(ctx, s.postgres, func(tx pgx.Tx) error {
		q := s.db.WithTx(tx)
		present, err := q.SandboxLock(ctx, db.SandboxLockParams{ID: row.ID, TenantID: row.TenantID})
		if err != nil {
			return err
		}
		c := newChange(q, present)
		if err := edit(ctx, c); err != nil {
			return err
		}
		row = c.Sandbox
		return c.save(ctx)
	})
	return row, err
}

// apply changes the state, and all that goes with that. why is what cut short the
// change that was under way, if its callers are to be told.
func (c *change) apply(ctx context.Context, event lifecycle.Event, why error) (err error) {
	from, ok := c.State, false
	if c.State, c.PriorState, ok = lifecycle.Next(from, c.PriorState, event); !ok {
		return cmp.Or(unusable(c.Sandbox), apierr.WrongState.New("sandbox %s is %s, and cannot be %s", c.ID, from, event))
	}
	c.dirty = true
	if event != lifecycle.Finish {
		if lifecycle.Busy(from) {
			c.FailedSteps = append(slices.Clone(c.FailedSteps[max(0, len(c.FailedSteps)-keptFailures+1):]), c.Step)
			c.noteProblem(why, c.Step)
		}
		c.nextStep()
	}
	if lifecycle.Busy(from) {
		c.LoadID, c.FromDisk, c.IfIdleMillis = nil, false, 0
	}
	if c.State != lifecycle.Suspending && c.State != lifecycle.Suspended && c.State != lifecycle.Resuming {
		c.WantsResume = false
	}
	if from == lifecycle.Suspending || c.State == lifecycle.Lost || !lifecycle.Placed(c.State) || lifecycle.Gone(c.State) {
		err = c.failCapture(ctx, cmp.Or(why, apierr.NotRunning.New("sandbox %s was %s before its snapshot was stored", c.ID, event)))
	}
	if lifecycle.Gone(c.State) && c.DeleteTime == nil {
		c.DeleteTime, c.ImageID, c.FailureReason, c.FailureConsole = new(time.Now()), nil, "", ""
		if event == lifecycle.Delete {
			c.Problem = nil
			return cmp.Or(err, c.q.SnapshotTrimCheckpoints(ctx, db.SnapshotTrimCheckpointsParams{SandboxID: c.ID}))
		}
		// A create that failed frees its key for a retry.
		return cmp.Or(err, c.q.IdempotencyKeyFreeCreate(ctx, &c.ID))
	}
	return err
}

// nextStep goes by the clock, so that not even an old backup of the record uses one twice.
func (c *change) nextStep() { c.Step, c.dirty = max(c.Step+1, time.Now().UnixMicro()), true }

// keptGenerations is far more than can pass before a worker's strays are cleared.
const keptGenerations = 64

func (c *change) setGeneration(generation int64) {
	c.PastGenerations = append(slices.Clone(c.PastGenerations[max(0, len(c.PastGenerations)-keptGenerations+1):]), c.Generation)
	c.Generation = generation
}

func (c *change) noteProblem(why error, step int64) {
	if why != nil {
		c.Problem, c.ProblemStep, c.ProblemTime, c.dirty = encodeProblem(why), step, new(time.Now()), true
	}
}

func (c *change) clearProblem() { c.Problem, c.ProblemTime = nil, nil }

func encodeProblem(why error) []byte {
	data, _ := proto.Marshal(apierr.ToProblem(why)) // Its text is valid UTF-8.
	return data
}

func decodeProblem(data []byte) *airlockv1.Problem {
	problem := new(airlockv1.Problem)
	if len(data) == 0 || proto.Unmarshal(data, problem) != nil {
		return nil
	}
	return problem
}

// storable removes what Postgres's text cannot hold.
func storable(text string) string { return strings.ReplaceAll(text, "\x00", "?") }

func (c *change) save(ctx context.Context) error {
	if !c.dirty {
		return nil
	}
	return c.q.SandboxSave(ctx, db.SandboxSaveParams{
		ID: c.ID, State: c.State, PriorState: c.PriorState, Step: c.Step, FailedSteps: c.FailedSteps,
		Problem: c.Problem, ProblemStep: c.ProblemStep, ProblemTime: c.ProblemTime, IfIdleMillis: c.IfIdleMillis, Epoch: c.Epoch,
		Worker: c.Worker, Generation: c.Generation, Vmm: c.Vmm, Emulated: c.Emulated, PoolHit: c.PoolHit, TemplateDigest: c.TemplateDigest,
		ImageID: c.ImageID, LoadID: c.LoadID, CaptureID: c.CaptureID, FromDisk: c.FromDisk, RecoveredFrom: c.RecoveredFrom,
		CheckpointTime: c.CheckpointTime, CheckpointStep: c.CheckpointStep, ExpireTime: c.ExpireTime, DeleteTime: c.DeleteTime,
		FailureReason: storable(c.FailureReason), FailureConsole: storable(c.FailureConsole), WantsResume: c.WantsResume, PastGenerations: c.PastGenerations,
	})
}
