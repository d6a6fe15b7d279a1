package sandboxes

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// Usage is the API's UsageService: what a sandbox takes, and what has happened to it.
type Usage struct {
	airlockv1.UnsafeUsageServiceServer
	db     *database.DB
	orders *fleet.Orders
}

// GetUsage implements the API's call.
func (u *Usage) GetUsage(ctx context.Context, req *airlockv1.GetUsageRequest) (*airlockv1.Usage, error) {
	row, err := Find(ctx, u.db.Queries, req.SandboxId)
	if err != nil {
		return nil, err
	}
	if row.State == lifecycle.Lost {
		return nil, unusable(row)
	}
	usage := &airlockv1.Usage{CpuTime: duration(0)}
	if lifecycle.Placed(row.State) {
		order := &fleetv1.Order{Action: &fleetv1.Order_Measure_{Measure: &fleetv1.Order_Measure{}}}
		status, err := u.orders.SendUntilAnswered(ctx, placementOf(row), order)
		if err != nil {
			return nil, err
		}
		usage = cmp.Or(status.Usage, usage)
	}
	if row.StoredCaptureID != nil {
		capture, err := u.db.CaptureGet(ctx, *row.StoredCaptureID)
		if err != nil && !errors.Is(err, pgx.ErrNoRows) {
			return nil, err
		}
		usage.StoredBytes = capture.SizeBytes
	}
	return usage, nil
}

// ListEvents implements the API's call.
func (u *Usage) ListEvents(
	ctx context.Context, req *airlockv1.ListEventsRequest,
) (*airlockv1.ListEventsResponse, error) {
	row, err := Find(ctx, u.db.Queries, req.SandboxId)
	if err != nil && row.State != lifecycle.Deleted {
		return nil, err
	}
	rows, err := u.db.EventList(ctx, row.ID)
	if err != nil {
		return nil, err
	}
	resp := new(airlockv1.ListEventsResponse)
	for _, e := range rows {
		event := &airlockv1.Event{Time: timestamppb.New(e.Time), Worker: e.Worker}
		event.Kind, event.Detail = readEvent(e)
		resp.Events = append(resp.Events, event)
	}
	return resp, nil
}

// finishedKinds names each busy state's successful end.
var finishedKinds = map[lifecycle.State]airlockv1.Event_Kind{
	lifecycle.Creating:    airlockv1.Event_CREATED,
	lifecycle.Pausing:     airlockv1.Event_PAUSED,
	lifecycle.Suspending:  airlockv1.Event_SUSPENDED,
	lifecycle.Resuming:    airlockv1.Event_RESUMED,
	lifecycle.RollingBack: airlockv1.Event_ROLLED_BACK,
	lifecycle.Restarting:  airlockv1.Event_RESTARTED,
}

// readEvent says what an arrival in a state of rest meant.
func readEvent(e db.Event) (_ airlockv1.Event_Kind, detail string) {
	switch {
	case e.Problem != nil:
		detail = decodeProblem(e.Problem).GetMessage()
	case e.Was == lifecycle.Restarting:
		detail = e.Failure
	case e.Idle && !e.Finished:
		detail = "an idle rule was called off by use"
	case e.Idle:
		detail = "it was idle"
	case e.Moving:
		detail = "it is moving to another worker, or recovering"
	}
	switch {
	case e.State == lifecycle.Deleted:
		return airlockv1.Event_DELETED, detail
	case e.State == lifecycle.Lost:
		return airlockv1.Event_LOST, "its worker has long been silent"
	case e.RecoveredFrom != nil && e.State == lifecycle.Suspended:
		return airlockv1.Event_RECOVERED, "to its checkpoint of " + e.RecoveredFrom.UTC().Format(time.RFC3339)
	case e.State == lifecycle.Failed && e.Was != lifecycle.RollingBack:
		return airlockv1.Event_FAILED, e.Failure
	case !lifecycle.Busy(e.Was):
		return airlockv1.Event_FOUND, ""
	case !e.Finished:
		return airlockv1.Event_CHANGE_FAILED, detail
	}
	return finishedKinds[e.Was], detail
}
