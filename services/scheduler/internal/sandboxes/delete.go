package sandboxes

import (
	"context"
	"errors"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// errMustCommit has a writer's volumes committed while it can still be left as it is, should that fail.
var errMustCommit = errors.New("the sandbox's volumes must be committed first")

// DeleteSandbox implements the API's call.
func (t *Transitions) DeleteSandbox(ctx context.Context, req *airlockv1.DeleteSandboxRequest) (*emptypb.Empty, error) {
	was, err := t.recordDelete(ctx, req)
	if err != nil {
		return nil, err
	}
	defer t.driver.discardDisk(ctx, diskOf(was))
	row, err := Find(ctx, t.db.Queries, req.Id)
	if apierr.NoSandbox.Has(err) {
		return &emptypb.Empty{}, nil
	}
	if err != nil {
		return nil, err
	}
	_, err = t.driver.drive(ctx, row).Wait(ctx)
	return &emptypb.Empty{}, err
}

// recordDelete returns the sandbox as it was before.
func (t *Transitions) recordDelete(ctx context.Context, req *airlockv1.DeleteSandboxRequest) (db.Sandbox, error) {
	for committed := false; ; {
		var row db.Sandbox
		err := t.db.Once(ctx, req, new(emptypb.Empty), func(q *db.Queries) (_ proto.Message, err error) {
			if row, err = FindAndLock(ctx, q, req.Id); err != nil {
				return nil, err
			}
			c := newChange(q, row)
			if err := c.planDelete(ctx, req.DiscardUncommitted, committed); err != nil {
				return nil, err
			}
			return &emptypb.Empty{}, c.save(ctx)
		})
		switch {
		case errors.Is(err, errBusy):
			err = t.awaitTurn(ctx, row, 0)
		case errors.Is(err, errMustCommit), errors.Is(err, errMustStore):
			err = t.commitVolumes(ctx, row.ID)
			committed = true
		default:
			return row, err
		}
		if err != nil {
			return row, notCommitted(row, err)
		}
	}
}

// notCommitted keeps an error's kind.
func notCommitted(row db.Sandbox, why error) error {
	kind, public := apierr.KindOf(why)
	if !public || kind == apierr.NoSandbox {
		return why
	}
	return kind.New("sandbox %s was not deleted, since its volumes could not be committed: %s; "+
		"`airlock rm --discard-uncommitted %[1]s` leaves them at their last commits", row.ID, apierr.Message(why))
}

func (c *change) planDelete(ctx context.Context, discard, committed bool) error {
	atRest := c.State == lifecycle.Running || c.State == lifecycle.Paused
	switch {
	case c.State == lifecycle.Deleting && discard && c.PendingCaptureID != nil:
		c.nextStep()
		return c.failCapture(ctx, apierr.NotRunning.New("sandbox %s was deleted with no commit", c.ID))
	case c.State == lifecycle.Deleting:
		return nil
	case !discard && !c.Helper && !committed && atRest && writesVolumes(c.Sandbox):
		return errMustCommit
	}
	return c.beginDelete(ctx, discard)
}

// beginDelete leaves a writer that has a VM with a last commit pending, for what it writes until it is paused.
func (c *change) beginDelete(ctx context.Context, discard bool) error {
	switch {
	case discard || c.Helper || !writesVolumes(c.Sandbox):
		return c.apply(ctx, lifecycle.Delete, nil)
	case c.State == lifecycle.Lost:
		return notCommitted(c.Sandbox, unusable(c.Sandbox))
	case lifecycle.Busy(c.State) || c.PendingCaptureID != nil:
		return errBusy
	case c.DiskGeneration > 0:
		return errMustStore
	}
	if err := c.apply(ctx, lifecycle.Delete, nil); err != nil || c.State != lifecycle.Deleting {
		return err
	}
	return c.beginCommit(ctx)
}

// deleteAtDeadline waits, for a writer, until its volumes can be committed.
func (c *change) deleteAtDeadline(ctx context.Context) error {
	err := c.beginDelete(ctx, false)
	switch {
	case errors.Is(err, errMustStore) && (c.ProblemTime == nil || time.Since(*c.ProblemTime) > suspendRetry):
		return c.beginStoringDisk(ctx, diskOf(c.Sandbox))
	case errors.Is(err, errMustStore), errors.Is(err, errBusy), apierr.NotRunning.Has(err):
		return nil
	}
	return err
}

// delete sees a deletion through.
func (d *Driver) delete(ctx context.Context, row db.Sandbox) (db.Sandbox, error) {
	if row.PendingCaptureID != nil {
		if err := d.commitLast(ctx, row); err != nil {
			return row, err
		}
	}
	if _, err := d.destroy(ctx, placementOf(row), false).Wait(ctx); err != nil {
		if after, err := d.reread(ctx, row); err == nil && after.State == lifecycle.Deleted {
			return after, nil // Its worker has been given up meanwhile.
		}
		return row, apierr.Interrupted.New(
			"worker %s did not answer; sandbox %s will be deleted when it does", row.Worker, row.ID)
	}
	return d.update(ctx, row, applying(lifecycle.Finish, nil))
}

// commitLast pauses a sandbox that is being deleted, and commits its volumes.
// If that fails, the worker's next report has it tried again.
func (d *Driver) commitLast(ctx context.Context, row db.Sandbox) error {
	status, why := d.sendState(ctx, row)
	if why == nil {
		status, why = d.sendCapture(ctx, row)
	}
	gone := ended(status) && !status.HasDisk && status.Captured == nil
	if _, public := apierr.KindOf(why); why != nil && !public {
		return why
	}
	_, err := d.updateAny(ctx, row, func(ctx context.Context, c *change) error {
		switch {
		case !isCapturing(c.Sandbox, *row.PendingCaptureID) && c.PendingCaptureID == nil:
			why = nil // Another scheduler has done it, or a caller has done without.
			return nil
		case !isCapturing(c.Sandbox, *row.PendingCaptureID):
			why = apierr.Unavailable.New("a try has failed")
			return nil
		case gone:
			why = nil
			return c.failCapture(ctx, apierr.NotRunning.New("worker %s no longer has sandbox %s", c.Worker, c.ID))
		case why == nil:
			return c.storeCommit(ctx, status.Captured)
		}
		// A worker gives a capture's repeats the first one's outcome, so the next try is a new one.
		c.noteProblem(why, 0)
		if err := c.failCapture(ctx, why); err != nil {
			return err
		}
		return c.beginCommit(ctx)
	})
	if err != nil || why == nil {
		return err
	}
	return apierr.Interrupted.New("sandbox %s will be deleted once its volumes are committed (%s); "+
		"`airlock rm --discard-uncommitted %[1]s` leaves them at their last commits", row.ID, apierr.Message(why))
}
