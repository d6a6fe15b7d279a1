// Package lifecycle is the state machine of a sandbox. Every change of state in
// the record goes through Next.
//
// A sandbox is at rest, or busy with one change. A change is begun in the record,
// carried out by orders that are safe to repeat, and then finished or given up. So
// any scheduler can see it through, whoever began it.
package lifecycle

import "github.com/airlock/airlock/services/scheduler/internal/db"

// State is what the record says of a sandbox.
type State = db.SandboxState

// The states at rest.
const (
	Running   = db.SandboxStateRunning
	Paused    = db.SandboxStatePaused
	Suspended = db.SandboxStateSuspended
	Lost      = db.SandboxStateLost
	Failed    = db.SandboxStateFailed
	Deleted   = db.SandboxStateDeleted
)

// The busy states.
const (
	Creating    = db.SandboxStateCreating
	Pausing     = db.SandboxStatePausing
	Suspending  = db.SandboxStateSuspending
	Resuming    = db.SandboxStateResuming
	RollingBack = db.SandboxStateRollingBack
	Restarting  = db.SandboxStateRestarting
	Deleting    = db.SandboxStateDeleting
)

// Event is what changes a state.
type Event string

// The events.
const (
	Pause    Event = "paused"
	Suspend  Event = "suspended"
	Resume   Event = "resumed"
	RollBack Event = "rolled back"
	Restart  Event = "restarted"
	Delete   Event = "deleted"

	Finish Event = "finished"
	GiveUp Event = "given up on"
	// Die is the end of its VM, and Recover the same where a checkpoint takes over.
	Die     Event = "failed"
	Recover Event = "recovered"
	// Lose is its worker's long silence, and Find that worker's return.
	Lose Event = "lost"
	Find Event = "found"
	// Adopt takes a VM that is newer than the record for the sandbox's.
	Adopt Event = "adopted"
)

// back stands for the state in which a change began.
const back State = ""

var table = map[Event]map[State]State{
	Pause:    {Running: Pausing},
	Suspend:  {Running: Suspending, Paused: Suspending},
	Resume:   {Paused: Resuming, Suspended: Resuming},
	RollBack: {Running: RollingBack, Paused: RollingBack, Suspended: RollingBack, Failed: RollingBack},
	Restart:  {Running: Restarting, Paused: Restarting, Suspended: Restarting, Failed: Restarting},
	Delete: {
		Restarting: Deleting,
		Creating:   Deleting, Running: Deleting, Pausing: Deleting, Paused: Deleting, Suspending: Deleting, Resuming: Deleting, RollingBack: Deleting,
		// These have no VM on their worker, which may be gone for good.
		Suspended: Deleted, Failed: Deleted,
		// Its VM is destroyed if its worker returns.
		Lost: Deleted,
	},
	Finish:  {Creating: Running, Pausing: Paused, Suspending: Suspended, Resuming: Running, RollingBack: Running, Restarting: Running, Deleting: Deleted},
	GiveUp:  {Creating: Deleted, Pausing: back, Suspending: back, Resuming: back, RollingBack: back, Restarting: back},
	Die:     {Creating: Failed, Running: Failed, Pausing: Failed, Paused: Failed, Suspending: Failed, Resuming: Failed, Restarting: Failed, Lost: Failed},
	Recover: {Running: Suspended, Pausing: Suspended, Paused: Suspended, Suspending: Suspended, Resuming: Suspended, RollingBack: Suspended, Restarting: Suspended, Lost: Suspended},
	Lose:    {Creating: Lost, Running: Lost, Pausing: Lost, Paused: Lost, Suspending: Lost, Resuming: Lost, RollingBack: Lost, Restarting: Lost},
	Find:    {Lost: Running},
	Adopt:   {Suspended: Paused, Failed: Paused},
}

// Next returns the state after an event, and the one that giving up would then
// lead back to. It is false if the event cannot happen.
func Next(state, prior State, event Event) (next, nextPrior State, ok bool) {
	switch next, ok = table[event][state]; {
	case !ok:
		return state, prior, false
	case next == back:
		return prior, prior, true
	case event == Find && prior == Paused:
		return Paused, state, true
	case next == RollingBack && Placed(state):
		return next, Suspended, true // Its VM goes first, which leaves it at the snapshot.
	case Busy(state):
		return next, prior, true
	default:
		return next, state, true
	}
}

// Busy reports whether a change is under way.
func Busy(state State) bool {
	_, busy := table[Finish][state]
	return busy
}

// Placed reports whether a sandbox takes room on a worker. The database's
// function of that name says the same.
func Placed(state State) bool { return state != Suspended && state != Failed && state != Deleted }

// Gone reports whether a sandbox is deleted, or is being.
func Gone(state State) bool { return state == Deleting || state == Deleted }
