package sandboxes

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

const (
	// maxRestarts is how many times in a row a sandbox is restarted unasked.
	maxRestarts = 8
	// promptRestarts of those come at once, as do all reboots. Each further wait is twice the last.
	promptRestarts = 2
	// calmTime is how long a sandbox must run for its next restart to count as the first again.
	calmTime = time.Minute
)

// noteEnd records that a VM is gone, and begins whatever brings its sandbox back.
func (d *Driver) noteEnd(ctx context.Context, row db.Sandbox, status *fleetv1.SandboxStatus) (db.Sandbox, error) {
	after, err := d.update(ctx, row, func(ctx context.Context, c *change) error { return c.endVM(ctx, status) })
	if err != nil {
		return after, err
	}
	if after.State == lifecycle.Restarting && booting(after) {
		d.drive(ctx, after)
	}
	if !lifecycle.Placed(after.State) && diskOf(after) != placementOf(row) {
		d.destroy(ctx, placementOf(row), after.State == lifecycle.Suspended)
	}
	return after, nil
}

// endVM fails a sandbox, or restarts one that has rebooted. If the end was not the guest's own doing,
// one with checkpoints goes back to the last, unless it is to be restarted from its disk.
func (c *change) endVM(ctx context.Context, status *fleetv1.SandboxStatus) error {
	const vanished = "its VM is gone: its worker or host was lost, or it was ended by `airlock down --force`"
	lost := status.GetPhase() != fleetv1.SandboxStatus_FAILED || status.Lost
	restarts := status.GetHasDisk() && (c.AutoRestart || status.Rebooted)
	if lost && !restarts && c.CheckpointMillis > 0 && c.StoredCaptureID != nil {
		return c.recoverFromCheckpoint(ctx)
	}
	c.FailureReason = cmp.Or(status.GetFailure().GetReason(), vanished)
	c.FailureConsole = status.GetFailure().GetConsole()
	if status.GetHasDisk() {
		c.keepDisk()
	}
	if err := c.apply(ctx, lifecycle.Die, nil); err != nil || !restarts {
		return err
	}
	if c.RestartedTime == nil || time.Since(*c.RestartedTime) > calmTime {
		c.Restarts = 0
	}
	c.scheduleRestart()
	if !status.Rebooted || c.RestartDueTime == nil {
		return nil
	}
	// In the same transaction, so that it keeps its room, and never shows as failed.
	if err := c.apply(ctx, lifecycle.Restart, nil); err != nil {
		return err
	}
	c.bootKeptDisk()
	return nil
}

// scheduleRestart counts one more restart of a failed sandbox that no caller has asked for.
func (c *change) scheduleRestart() {
	c.dirty = true
	if c.Restarts >= maxRestarts {
		c.RestartDueTime = nil
		c.FailureReason += fmt.Sprintf(" (it was restarted %d times in a row, which is the limit)", maxRestarts)
		return
	}
	var wait time.Duration
	if c.Restarts >= promptRestarts {
		wait = time.Second << (c.Restarts - promptRestarts)
	}
	c.Restarts++
	c.RestartDueTime = new(time.Now().Add(wait))
}

func errFailed(row db.Sandbox) error {
	advice := "`airlock restart %s` boots its disk"
	switch {
	case row.RestartDueTime != nil:
		advice = "it is about to be restarted, which `airlock restart %s` does at once"
	case !hasDisk(row):
		advice = "its disk is gone, but `airlock rollback %s` can take it to a snapshot"
	}
	return apierr.NotRunning.New("sandbox %s has failed: %s; %s, and `airlock get %[1]s` shows its console",
		row.ID, row.FailureReason, fmt.Sprintf(advice, row.ID))
}
