package sandboxes

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/telemetry"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/jobs"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// Driver carries out what the record says is under way, and records how it went.
// Whatever is cut short, the next report of the worker concerned brings back here.
type Driver struct {
	records
	view   *fleet.View
	orders *fleet.Orders
	jobs   *jobs.Runner
	bursts *bursts
}

// job is work in the background, which gives the sandbox as it then is.
type job = jobs.Job[db.Sandbox]

// runOnce starts a job for one step of a placement, or joins the one that is running.
func (d *Driver) runOnce(
	ctx context.Context, name string, p fleet.Placement, step int64, run func(context.Context) (db.Sandbox, error),
) job {
	return jobs.Start(ctx, d.jobs, fmt.Sprint(name, p, step), func(ctx context.Context) (db.Sandbox, error) {
		ctx = telemetry.WithSandbox(ctx, p.SandboxID)
		row, err := run(ctx)
		if err != nil && ctx.Err() == nil {
			slog.WarnContext(ctx, "a step failed, and will be tried again", "step", name, "error", err)
		}
		return row, err
	})
}

// continueWork starts whatever a row calls for, and does not wait.
func (d *Driver) continueWork(ctx context.Context, row db.Sandbox) {
	if lifecycle.Busy(row.State) {
		d.drive(ctx, row)
	}
	if row.PendingCaptureID != nil && row.State != lifecycle.Suspending && row.State != lifecycle.Deleting {
		d.driveCapture(ctx, row)
	}
}

// drive sees a busy sandbox's change through.
func (d *Driver) drive(ctx context.Context, row db.Sandbox) job {
	var step func(context.Context, db.Sandbox) (db.Sandbox, error)
	switch {
	case row.State == lifecycle.Deleting:
		step = d.delete
	case row.State == lifecycle.Suspending:
		step = d.suspend
	case row.State == lifecycle.Restarting && !booting(row):
		step = d.stop
	case row.State == lifecycle.Pausing, row.State == lifecycle.Resuming && row.PriorState == lifecycle.Paused:
		step = d.pauseOrRun
	default:
		return d.start(ctx, row, nil)
	}
	return d.runOnce(ctx, "drive", placementOf(row), row.Step, func(ctx context.Context) (db.Sandbox, error) {
		return step(ctx, row)
	})
}

func (d *Driver) pauseOrRun(ctx context.Context, row db.Sandbox) (db.Sandbox, error) {
	status, err := d.sendState(ctx, row)
	if ended(status) {
		return d.noteEnd(ctx, row, status)
	}
	if err != nil {
		return d.giveUp(ctx, row, status, err)
	}
	return d.finish(ctx, row)
}

// suspend destroys the VM only once the record has its capture.
func (d *Driver) suspend(ctx context.Context, row db.Sandbox) (db.Sandbox, error) {
	status, err := d.sendState(ctx, row)
	if err == nil && !ended(status) {
		status, err = d.sendCapture(ctx, row)
	}
	// A VM that ends once its capture is stored has lost nothing.
	if ended(status) && status.Captured == nil {
		return d.noteEnd(ctx, row, status)
	}
	if err != nil {
		return d.giveUp(ctx, row, status, err)
	}
	after, err := d.update(ctx, row, func(ctx context.Context, c *change) error {
		if c.ExpireSuspends && c.ExpireTime != nil && c.ExpireTime.Before(time.Now()) {
			c.ExpireTime = nil
			c.WantsResume = false
		}
		c.StoredCaptureID = c.PendingCaptureID
		if err := c.storeCapture(ctx, d.view, status.Captured); err != nil {
			return err
		}
		return c.apply(ctx, lifecycle.Finish, nil)
	})
	if err == nil && after.State == lifecycle.Suspended {
		_, _ = d.destroy(ctx, placementOf(row), true).Wait(ctx) // If this fails, the worker's next report repeats it.
	}
	return after, err
}

// send gives a worker's refusal as an error too.
func (d *Driver) send(ctx context.Context, row db.Sandbox, order *fleetv1.Order) (*fleetv1.SandboxStatus, error) {
	status, err := d.orders.SendUntilAnswered(ctx, placementOf(row), order)
	if err != nil {
		return nil, err
	}
	return status, apierr.FromProblem(status.Problem)
}

// sendState has a VM run or pause, as the record wants. A VM never wakes under rules that have been replaced.
func (d *Driver) sendState(ctx context.Context, row db.Sandbox) (*fleetv1.SandboxStatus, error) {
	if row.State != lifecycle.Running && row.State != lifecycle.Resuming {
		// The guest must not run again for a capture, so it writes its disk now.
		pause := &fleetv1.Order_Pause{
			IfIdleMillis: row.IfIdleMillis,
			Sync:         true,
			Patient:      row.State == lifecycle.Suspending,
			ForRestart:   owesResize(row),
		}
		return d.send(ctx, row, &fleetv1.Order{Step: row.Step, Action: &fleetv1.Order_Pause_{Pause: pause}})
	}
	if row.PolicyVersion > row.EnforcedVersion {
		if status, err := d.sendPolicy(ctx, row); err != nil || ended(status) {
			return status, err
		}
	}
	return d.send(ctx, row, &fleetv1.Order{Step: row.Step, Action: &fleetv1.Order_Run_{Run: &fleetv1.Order_Run{}}})
}

// giveUp ends a change that has failed, and puts the VM back as it was. status is nil if the worker did not answer.
func (d *Driver) giveUp(
	ctx context.Context, row db.Sandbox, status *fleetv1.SandboxStatus, why error,
) (db.Sandbox, error) {
	if _, public := apierr.KindOf(why); !public {
		return row, why // The database has failed, which says nothing of the change.
	}
	if row.IfIdleMillis > 0 && apierr.WrongState.Has(why) {
		why = nil // The sandbox was used just in time.
	}
	row, err := d.update(ctx, row, applying(lifecycle.GiveUp, why))
	if err == nil && status != nil && (row.State == lifecycle.Running || row.State == lifecycle.Paused) {
		_, _ = d.align(ctx, row).Wait(ctx) // If this fails, the worker's next report repeats it.
	}
	return row, err
}

// ended reports whether a worker has answered that the VM is gone.
func ended(status *fleetv1.SandboxStatus) bool {
	switch status.GetPhase() {
	case fleetv1.SandboxStatus_FAILED, fleetv1.SandboxStatus_ABSENT, fleetv1.SandboxStatus_START_FAILED:
		return true
	}
	return false
}

// alive reports whether a worker has a VM that has started and not ended.
func alive(status *fleetv1.SandboxStatus) bool {
	switch status.GetPhase() {
	case fleetv1.SandboxStatus_RUNNING, fleetv1.SandboxStatus_PAUSED, fleetv1.SandboxStatus_QUARANTINED:
		return true
	}
	return false
}

// agrees reports whether a VM is as a state at rest says.
func agrees(state lifecycle.State, status *fleetv1.SandboxStatus) bool {
	switch state {
	case lifecycle.Running:
		return status.GetPhase() == fleetv1.SandboxStatus_RUNNING && !status.Held
	case lifecycle.Paused:
		return status.GetPhase() == fleetv1.SandboxStatus_PAUSED
	}
	return false
}

// align brings a VM in line with a row that is running or paused.
func (d *Driver) align(ctx context.Context, row db.Sandbox) job {
	return d.runOnce(ctx, "align", placementOf(row), row.Step, func(ctx context.Context) (db.Sandbox, error) {
		status, err := d.sendState(ctx, row)
		if ended(status) {
			return d.noteEnd(ctx, row, status)
		}
		if err == nil && status.StartProblem != nil {
			return d.update(ctx, row, func(_ context.Context, c *change) error {
				c.noteProblem(apierr.FromProblem(status.StartProblem), 0)
				return nil
			})
		}
		if err != nil || agrees(row.State, status) {
			return row, err
		}
		// The worker has had a later step. If the record has not, it is from a backup.
		return d.update(ctx, row, func(_ context.Context, c *change) error {
			c.nextStep()
			return nil
		})
	})
}

// find asks a worker that has returned after a lost sandbox that its report did not show alive.
// The sandbox stays lost meanwhile, since its VM may never have started.
func (d *Driver) find(ctx context.Context, row db.Sandbox) {
	d.runOnce(ctx, "find", placementOf(row), row.Step, func(ctx context.Context) (db.Sandbox, error) {
		order := &fleetv1.Order{Action: &fleetv1.Order_Measure_{Measure: &fleetv1.Order_Measure{}}}
		status, err := d.orders.SendUntilAnswered(ctx, placementOf(row), order)
		if err != nil {
			return row, err
		}
		if ended(status) {
			return d.noteEnd(ctx, row, status)
		}
		return d.update(ctx, row, applying(lifecycle.Find, nil))
	})
}

// destroy removes a placement from its worker. suspended is what the calls that this cuts are told.
func (d *Driver) destroy(ctx context.Context, p fleet.Placement, suspended bool) job {
	return d.runOnce(ctx, "destroy", p, 0, func(ctx context.Context) (db.Sandbox, error) {
		destroy := &fleetv1.Order_Destroy{Suspended: suspended}
		_, err := d.orders.SendUntilAnswered(ctx, p, &fleetv1.Order{Action: &fleetv1.Order_Destroy_{Destroy: destroy}})
		return db.Sandbox{}, err
	})
}

// quarantine pauses a VM that the record does not know.
func (d *Driver) quarantine(ctx context.Context, p fleet.Placement) {
	d.runOnce(ctx, "quarantine", p, 0, func(ctx context.Context) (db.Sandbox, error) {
		slog.ErrorContext(ctx, "a worker has a VM that the record does not know; it is paused, and `airlock worker ls` lists it",
			"worker", p.Worker)
		order := &fleetv1.Order{Action: &fleetv1.Order_Quarantine_{Quarantine: &fleetv1.Order_Quarantine{}}}
		_, err := d.orders.SendUntilAnswered(ctx, p, order)
		return db.Sandbox{}, err
	})
}
