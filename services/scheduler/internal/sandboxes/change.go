package sandboxes

import (
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

const (
	// keptFailures is how many failed steps a sandbox remembers for their callers.
	keptFailures = 64
	// keptGenerations is far more than can pass before a worker's strays are destroyed.
	keptGenerations = 64
)

// change is a sandbox's row, locked in a transaction, and as it is about to be.
type change struct {
	db.Sandbox
	q     *db.Queries
	was   db.Sandbox
	dirty bool
}

func newChange(q *db.Queries, row db.Sandbox) *change { return &change{Sandbox: row, q: q, was: row} }

// apply changes the state, and all that goes with that. why is what cut short the
// change that was under way, if its callers are to be told.
func (c *change) apply(ctx context.Context, event lifecycle.Event, why error) error {
	from := c.State
	next, prior, ok := lifecycle.Next(from, c.PriorState, event)
	if !ok {
		if err := unusable(c.Sandbox); err != nil {
			return err
		}
		return apierr.WrongState.New("sandbox %s is %s, and cannot be %s", c.ID, from, event)
	}
	c.State = next
	c.PriorState = prior
	c.dirty = true

	if event != lifecycle.Finish {
		if lifecycle.Busy(from) {
			c.FailedSteps = appendKeeping(c.FailedSteps, c.Step, keptFailures)
			c.noteProblem(why, c.Step)
		}
		c.nextStep()
	}
	// The VM may have run, and its disk then reads chunks of what it was started from.
	if from == lifecycle.Creating && (event == lifecycle.Die || event == lifecycle.Lose) {
		c.LoadedCaptureID = c.LoadingCaptureID
	}
	if lifecycle.Busy(from) {
		c.LoadingCaptureID = nil
		c.FromDisk = false
		c.IfIdleMillis = 0
	}
	if next != lifecycle.Suspending && next != lifecycle.Suspended {
		c.wantSize(shape.Shape{})
	}
	// A restart from a suspend that fails leaves the resume owed.
	undoable := next == lifecycle.Restarting && prior == lifecycle.Suspended
	if next != lifecycle.Suspending && next != lifecycle.Suspended && next != lifecycle.Resuming && !undoable {
		c.WantsResume = false
	}
	if from == lifecycle.Suspending || from == lifecycle.Failed || next == lifecycle.Lost || !lifecycle.Placed(next) || lifecycle.Gone(next) {
		if why == nil {
			why = apierr.NotRunning.New("sandbox %s was %s before its snapshot was stored", c.ID, event)
		}
		if err := c.failCapture(ctx, why); err != nil {
			return err
		}
	}
	if from == lifecycle.Restarting && event == lifecycle.GiveUp {
		if err := c.undoRestart(ctx, why); err != nil {
			return err
		}
	}
	if from == lifecycle.RollingBack && next == lifecycle.Failed && c.AutoRestart && hasDisk(c.Sandbox) {
		c.scheduleRestart()
	}
	if lifecycle.Gone(next) || next == lifecycle.Suspended || event == lifecycle.Adopt {
		c.forgetDisk()
	}
	if next == lifecycle.Restarting || next == lifecycle.RollingBack {
		c.RestartDueTime = nil
	}
	// A kept disk reads chunks of these captures, as its VM did.
	if !lifecycle.Placed(next) && next != lifecycle.Lost && c.DiskGeneration == 0 {
		c.LoadedCaptureID = nil
		c.KeptCaptureIDs = nil
	}
	if lifecycle.Gone(next) && c.DeleteTime == nil {
		return c.dropContent(ctx, event)
	}
	return nil
}

// dropContent lets go of what a sandbox that is being deleted still refers to.
func (c *change) dropContent(ctx context.Context, event lifecycle.Event) error {
	c.DeleteTime = new(time.Now())
	c.StoredCaptureID = nil
	c.clearFailure()
	if event != lifecycle.Delete {
		// A create that failed frees its key for a retry.
		return c.q.IdempotencyKeyFreeCreate(ctx, &c.ID)
	}
	c.Problem = nil
	return c.q.SnapshotTrimCheckpoints(ctx, db.SnapshotTrimCheckpointsParams{SandboxID: c.ID})
}

// appendKeeping appends to a copy of list, and keeps the last values.
func appendKeeping(list []int64, value int64, kept int) []int64 {
	return append(slices.Clone(list[max(0, len(list)-kept+1):]), value)
}

// nextStep goes by the clock, so that not even an old backup of the record uses one twice.
func (c *change) nextStep() {
	c.Step = max(c.Step+1, time.Now().UnixMicro())
	c.dirty = true
}

// nextGeneration goes by the clock too.
func (c *change) nextGeneration() {
	c.setGeneration(max(c.Generation+1, c.Step, time.Now().UnixMicro()))
}

func (c *change) setGeneration(generation int64) {
	c.PastGenerations = appendKeeping(c.PastGenerations, c.Generation, keptGenerations)
	c.Generation = generation
	c.dirty = true
}

func (c *change) noteProblem(why error, step int64) {
	if why == nil {
		return
	}
	c.Problem = encodeProblem(why)
	c.ProblemStep = step
	c.ProblemTime = new(time.Now())
	c.dirty = true
}

func (c *change) clearProblem() {
	c.Problem = nil
	c.ProblemTime = nil
}

func (c *change) clearFailure() {
	c.FailureReason = ""
	c.FailureConsole = ""
}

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

// storedError gives a stored problem as an error, or nil.
func storedError(problem []byte) error { return apierr.FromProblem(decodeProblem(problem)) }

func (c *change) save(ctx context.Context) error {
	if !c.dirty {
		return nil
	}
	settled, err := c.q.SandboxSave(ctx, db.SandboxSaveParams{
		ID:               c.ID,
		State:            c.State,
		PriorState:       c.PriorState,
		Step:             c.Step,
		FailedSteps:      c.FailedSteps,
		Problem:          c.Problem,
		ProblemStep:      c.ProblemStep,
		ProblemTime:      c.ProblemTime,
		IfIdleMillis:     c.IfIdleMillis,
		Epoch:            c.Epoch,
		Worker:           c.Worker,
		Generation:       c.Generation,
		PastGenerations:  c.PastGenerations,
		Vmm:              c.Vmm,
		Emulated:         c.Emulated,
		PoolHit:          c.PoolHit,
		TemplateDigest:   c.TemplateDigest,
		StoredCaptureID:  c.StoredCaptureID,
		LoadingCaptureID: c.LoadingCaptureID,
		PendingCaptureID: c.PendingCaptureID,
		FromDisk:         c.FromDisk,
		RecoveredFrom:    c.RecoveredFrom,
		CheckpointTime:   c.CheckpointTime,
		CheckpointStep:   c.CheckpointStep,
		ExpireTime:       c.ExpireTime,
		DeleteTime:       c.DeleteTime,
		FailureReason:    database.Storable(c.FailureReason),
		FailureConsole:   database.Storable(c.FailureConsole),
		WantsResume:      c.WantsResume,
		HeldExpireTime:   c.HeldExpireTime,
		MinTtlMillis:     c.MinTtlMillis,
		DiskOnly:         c.DiskOnly,
		PolicyVersion:    c.PolicyVersion,
		LoadedCaptureID:  c.LoadedCaptureID,
		KeptCaptureIDs:   c.KeptCaptureIDs,
		Cpus:             c.Cpus,
		MemoryMib:        c.MemoryMib,
		DiskMib:          c.DiskMib,
		DiskWorker:       c.DiskWorker,
		DiskGeneration:   c.DiskGeneration,
		DiskStored:       c.DiskStored,
		Restarts:         c.Restarts,
		RestartedTime:    c.RestartedTime,
		RestartDueTime:   c.RestartDueTime,
		WantedCpus:       c.WantedCpus,
		WantedMemoryMib:  c.WantedMemoryMib,
		WantedDiskMib:    c.WantedDiskMib,
		Mounts:           c.Mounts,
	})
	if err != nil {
		return err
	}
	c.ExpireTime = settled.ExpireTime
	c.HeldExpireTime = settled.HeldExpireTime
	c.MinTtlMillis = settled.MinTtlMillis
	c.DiskOnly = settled.DiskOnly
	return nil
}
