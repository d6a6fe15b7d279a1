package builds

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

const (
	// maxAttempts stops a build that takes its builders down with it.
	maxAttempts = 3
	// builderPatience is how long builds wait while no builder at all is heard.
	builderPatience = time.Minute
)

// Watch sees to the builds whose builders have gone.
type Watch struct {
	db *database.DB
	// listeningSince is when this scheduler last could not have heard a builder.
	listeningSince time.Time
}

// Check requeues or fails them. Calls must not overlap.
func (w *Watch) Check(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, database.QueryDeadline)
	defer cancel()
	stuck, err := w.db.BuildListStuck(ctx, builderPatience.Seconds())
	if err != nil || w.listeningSince.IsZero() {
		w.listeningSince = time.Now()
		return err
	}
	for _, b := range stuck {
		err = errors.Join(err, w.unstick(ctx, b))
	}
	return err
}

func (w *Watch) unstick(ctx context.Context, b db.BuildListStuckRow) error {
	listened := time.Since(w.listeningSince)
	switch {
	case b.State == db.BuildStateQueued && listened > builderPatience:
		const why = "no builder is running; ask the operator to start `airlockd builder`"
		return fail(ctx, w.db, b.ID, "", &airlockv1.BuildFailure{Message: why})
	case b.State == db.BuildStateQueued, listened < claimLife:
		return nil
	case b.Attempts >= maxAttempts:
		why := fmt.Sprintf("its builder stopped %d times; the builder's log says why", maxAttempts)
		return fail(ctx, w.db, b.ID, b.Token, &airlockv1.BuildFailure{Message: why})
	}
	return w.db.BuildRequeue(ctx, db.BuildRequeueParams{ID: b.ID, Token: b.Token})
}
