package tenants

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/jobs"
	"github.com/airlock/airlock/services/scheduler/internal/sandboxes"
)

const (
	// first is the tenant that a new installation has, and that its first key is added to.
	first = "default"
	// maxDeleting bounds a tenant's sandboxes that are deleted at a time.
	maxDeleting = 16
)

// Eraser deletes tenants.
type Eraser struct {
	DB        *database.DB
	Jobs      *jobs.Runner
	Sandboxes *sandboxes.Transitions
}

// DeleteTenant implements the API's call.
func (e *Eraser) DeleteTenant(ctx context.Context, req *airlockv1.DeleteTenantRequest) (*emptypb.Empty, error) {
	if req.Id == first {
		return nil, apierr.Invalid.New("the tenant %q cannot be deleted", first)
	}
	if req.Id == Own || req.Id == callerTenant(ctx) {
		return nil, apierr.Invalid.New("a key cannot delete its own tenant; use an operator's key of another")
	}
	resp := new(emptypb.Empty)
	err := e.DB.Once(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		return &emptypb.Empty{}, shutOut(ctx, q, req.Id)
	})
	if err != nil {
		return nil, err
	}
	if _, err := e.start(ctx, req.Id).Wait(ctx); err != nil {
		if _, public := apierr.KindOf(err); !public {
			return nil, err
		}
		return nil, apierr.Interrupted.New(
			"tenant %s is shut out, and its data will be destroyed once its sandboxes are gone: %s", req.Id, apierr.Message(err))
	}
	return resp, nil
}

// shutOut takes its locks in the order that an update of a tenant does.
func shutOut(ctx context.Context, q *db.Queries, id string) error {
	marked, err := q.TenantMarkDeleted(ctx, id)
	if err != nil {
		return err
	}
	if marked == 0 {
		return errNoTenant(id)
	}
	if err := q.TenantHoldSandboxes(ctx, id); err != nil {
		return err
	}
	if err := q.KeyEpochAdvance(ctx, db.KeyEpochAdvanceParams{TenantID: id}); err != nil {
		return err
	}
	if err := q.TenantRevokeKeys(ctx, id); err != nil {
		return err
	}
	lasting, err := q.APIKeyHasLastingOperator(ctx)
	if err == nil && !lasting {
		return apierr.WrongState.New("tenant %s has the last operator's key that never expires; make another first", id)
	}
	return err
}

// Continue sees through the erasures that a silent worker, or a scheduler's death, has held up.
func (e *Eraser) Continue(ctx context.Context) error {
	ids, err := e.DB.TenantListToErase(ctx)
	for _, id := range ids {
		_, failed := e.start(ctx, id).Wait(ctx)
		err = errors.Join(err, failed)
	}
	return err
}

func (e *Eraser) start(ctx context.Context, id string) jobs.Job[struct{}] {
	return jobs.Start(ctx, e.Jobs, "erase "+id, func(ctx context.Context) (struct{}, error) {
		return struct{}{}, e.erase(sandboxes.AsTenant(ctx, id), id)
	})
}

// erase leaves the tenant's objects to the collector. Those under its key no one can read meanwhile.
func (e *Eraser) erase(ctx context.Context, id string) error {
	if err := e.DB.TenantDeleteBuilds(ctx, id); err != nil {
		return err
	}
	if err := e.deleteSandboxes(ctx, id); err != nil {
		return err
	}
	return e.DB.Transact(ctx, func(q *db.Queries) error {
		// Other schedulers may be at it too.
		if err := q.TemplatesLock(ctx, id); err != nil {
			return err
		}
		if err := q.TenantEraseSandboxes(ctx, id); err != nil {
			return err
		}
		return q.TenantEraseData(ctx, id)
	})
}

func (e *Eraser) deleteSandboxes(ctx context.Context, tenant string) error {
	ids, err := e.DB.TenantListSandboxes(ctx, tenant)
	if err != nil {
		return err
	}
	var group errgroup.Group
	group.SetLimit(maxDeleting)
	for _, id := range ids {
		group.Go(jobs.Recovering(ctx, func() error {
			_, err := e.Sandboxes.DeleteSandbox(ctx, &airlockv1.DeleteSandboxRequest{Id: id, DiscardUncommitted: true})
			if apierr.NoSandbox.Has(err) {
				return nil
			}
			return err
		}))
	}
	return group.Wait()
}
