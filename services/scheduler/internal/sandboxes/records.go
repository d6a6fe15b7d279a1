package sandboxes

import (
	"context"
	"errors"
	"regexp"

	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

var idForm = regexp.MustCompile(`^[a-z0-9]{1,64}$`)

// IsID reports whether text has the form of a sandbox's id.
func IsID(text string) bool { return idForm.MatchString(text) }

func errNoSandbox(id string) error {
	return apierr.NoSandbox.New(
		"there is no sandbox %q; it may have been deleted, and `airlock ls` lists those that exist", id)
}

// Find loads one of the calling tenant's sandboxes. Another's does not exist.
// For one that is deleted it returns both the row and an error.
func Find(ctx context.Context, q *db.Queries, id string) (db.Sandbox, error) {
	return find(id, func() (db.Sandbox, error) {
		return q.SandboxGet(ctx, db.SandboxGetParams{ID: id, TenantID: tenantOf(ctx)})
	})
}

// FindAndLock is Find, and locks the row until the transaction ends.
func FindAndLock(ctx context.Context, q *db.Queries, id string) (db.Sandbox, error) {
	return find(id, func() (db.Sandbox, error) {
		return q.SandboxLock(ctx, db.SandboxLockParams{ID: id, TenantID: tenantOf(ctx)})
	})
}

func find(id string, query func() (db.Sandbox, error)) (db.Sandbox, error) {
	if !IsID(id) {
		return db.Sandbox{}, errNoSandbox(id)
	}
	row, err := query()
	if errors.Is(err, pgx.ErrNoRows) || row.State == lifecycle.Deleted {
		return row, errNoSandbox(id)
	}
	return row, err
}

// unusable says why a sandbox that has ended takes no call. It is nil for any other.
func unusable(row db.Sandbox) error {
	switch row.State {
	case lifecycle.Deleted:
		return errNoSandbox(row.ID)
	case lifecycle.Deleting:
		return apierr.NotRunning.New("sandbox %s is being deleted", row.ID)
	case lifecycle.Lost:
		return apierr.NotRunning.New(
			"sandbox %s is lost: its worker %s has long been silent; it works again if that returns", row.ID, row.Worker)
	case lifecycle.Failed:
		return errFailed(row)
	}
	return nil
}

func placementOf(row db.Sandbox) fleet.Placement {
	return fleet.Placement{SandboxID: row.ID, Worker: row.Worker, Generation: row.Generation}
}

func shapeOfRow(row db.Sandbox) shape.Shape {
	return shape.Shape{Template: row.Template, CPUs: row.Cpus, MemoryMiB: row.MemoryMib, DiskMiB: row.DiskMib}
}

// ShapeOfCapture is that of the sandbox that was captured.
func ShapeOfCapture(c db.Capture) shape.Shape {
	return shape.Shape{Template: c.Template, CPUs: c.Cpus, MemoryMiB: c.MemoryMib, DiskMiB: c.DiskMib}
}

// records makes the changes of background work, each within a deadline.
type records struct{ db *database.DB }

// edit changes a sandbox inside a transaction.
type edit func(context.Context, *change) error

// applying is the edit that applies one event.
func applying(event lifecycle.Event, why error) edit {
	return func(ctx context.Context, c *change) error { return c.apply(ctx, event, why) }
}

// update edits a sandbox if it is still in the state, step and generation in which
// it was seen. It returns the sandbox as it then is.
func (r records) update(ctx context.Context, seen db.Sandbox, e edit) (db.Sandbox, error) {
	return r.updateAny(ctx, seen, func(ctx context.Context, c *change) error {
		if !sameStep(c.Sandbox, seen) {
			return nil
		}
		return e(ctx, c)
	})
}

func sameStep(a, b db.Sandbox) bool {
	return a.State == b.State && a.Step == b.Step && a.Generation == b.Generation
}

// updateAny is update whatever has become of the sandbox.
func (r records) updateAny(ctx context.Context, row db.Sandbox, e edit) (db.Sandbox, error) {
	ctx, cancel := context.WithTimeout(ctx, database.QueryDeadline)
	defer cancel()
	var c *change
	err := r.db.Transact(ctx, func(q *db.Queries) error {
		present, err := q.SandboxLock(ctx, db.SandboxLockParams{ID: row.ID, TenantID: row.TenantID})
		if err != nil {
			return err
		}
		c = newChange(q, present)
		if err := e(ctx, c); err != nil {
			return err
		}
		return c.save(ctx)
	})
	if err != nil {
		return row, err
	}
	return c.Sandbox, nil
}

// finish is update in one statement, for the changes whose end touches no capture.
func (r records) finish(ctx context.Context, row db.Sandbox) (db.Sandbox, error) {
	ctx, cancel := context.WithTimeout(ctx, database.QueryDeadline)
	defer cancel()
	next, _, _ := lifecycle.Next(row.State, row.PriorState, lifecycle.Finish)
	after, err := r.db.SandboxFinish(ctx, db.SandboxFinishParams{
		ID:             row.ID,
		Was:            row.State,
		Step:           row.Step,
		Generation:     row.Generation,
		State:          next,
		PoolHit:        row.PoolHit,
		TemplateDigest: row.TemplateDigest,
	})
	if errors.Is(err, pgx.ErrNoRows) {
		return r.reread(ctx, row)
	}
	return after, err
}

// reread gives a sandbox as it is now.
func (r records) reread(ctx context.Context, row db.Sandbox) (db.Sandbox, error) {
	ctx, cancel := context.WithTimeout(ctx, database.QueryDeadline)
	defer cancel()
	return r.db.SandboxGet(ctx, db.SandboxGetParams{ID: row.ID, TenantID: row.TenantID})
}

func (r records) capture(ctx context.Context, id int64) (db.Capture, error) {
	ctx, cancel := context.WithTimeout(ctx, database.QueryDeadline)
	defer cancel()
	return r.db.CaptureGet(ctx, id)
}
