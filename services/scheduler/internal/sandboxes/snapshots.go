package sandboxes

import (
	"context"
	"errors"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
	"github.com/airlock/airlock/services/scheduler/internal/paging"
)

const (
	maxSnapshots   = 10_000
	snapshotPrefix = "snap-"
)

// snapshotNameForm is that of ids too.
var snapshotNameForm = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$`)

// ErrNotStored is the error for using a snapshot that is not ready.
func ErrNotStored(name string) error {
	return apierr.WrongState.New("the snapshot %q is still being taken; try again once it is ready", name)
}

// FindSnapshot loads one of the calling tenant's snapshots, by id or name.
func FindSnapshot(ctx context.Context, q *db.Queries, name string) (db.SnapshotGetRow, error) {
	if snapshotNameForm.MatchString(name) {
		row, err := q.SnapshotGet(ctx, db.SnapshotGetParams{TenantID: tenantOf(ctx), ID: name})
		if !errors.Is(err, pgx.ErrNoRows) {
			return row, err
		}
	}
	return db.SnapshotGetRow{}, apierr.NoSnapshot.New(
		"there is no snapshot %q; `airlock snapshot ls` lists those that exist", name)
}

// beginSnapshot needs no capture of a sandbox that is suspended.
func (c *change) beginSnapshot(ctx context.Context, kind db.SnapshotKind, name *string) (*fleetv1.Ticket, error) {
	if err := unusable(c.Sandbox); err != nil {
		return nil, err
	}
	capture := c.StoredCaptureID
	if c.State != lifecycle.Suspended {
		if err := c.beginCapture(ctx); err != nil {
			return nil, err
		}
		capture = c.PendingCaptureID
	}
	ticket := &fleetv1.Ticket{SnapshotId: database.NewID(snapshotPrefix), ImageId: *capture}
	return ticket, c.q.SnapshotInsert(ctx, db.SnapshotInsertParams{
		ID:              ticket.SnapshotId,
		TenantID:        c.TenantID,
		Name:            name,
		Kind:            kind,
		SandboxID:       c.ID,
		StoredCaptureID: *capture,
		Env:             c.Env,
		Ancestors:       descendFrom(c.ID, sandboxAncestors(c.Sandbox)),
	})
}

// Snapshots is the API's SnapshotService.
type Snapshots struct {
	airlockv1.UnsafeSnapshotServiceServer
	db          *database.DB
	driver      *Driver
	transitions *Transitions
}

// CreateSnapshot implements the API's call.
func (s *Snapshots) CreateSnapshot(
	ctx context.Context, req *airlockv1.CreateSnapshotRequest,
) (*airlockv1.Snapshot, error) {
	var name *string
	if req.Name != "" {
		if !snapshotNameForm.MatchString(req.Name) || strings.HasPrefix(req.Name, snapshotPrefix) {
			return nil, apierr.Invalid.New(
				`name: want up to 128 letters, digits and "_.-", not starting with ".", "-" or %q`, snapshotPrefix)
		}
		name = &req.Name
	}
	ticket, row, err := s.transitions.begin(ctx, req, req.SandboxId, func(c *change, _ []string) (*fleetv1.Ticket, error) {
		if c.PendingCaptureID != nil {
			return nil, errBusy
		}
		count, err := c.q.SnapshotCount(ctx, c.TenantID)
		if err != nil {
			return nil, err
		}
		if count >= maxSnapshots {
			return nil, apierr.LimitReached.New("there are %d snapshots already; delete one first", maxSnapshots)
		}
		return c.beginSnapshot(ctx, db.SnapshotKindAsked, name)
	})
	if database.Violates(err, "snapshot_names") {
		return nil, apierr.SnapshotExists.New("there is a snapshot %q already; choose another name, or delete it", req.Name)
	}
	if err != nil {
		return nil, err
	}
	if isCapturing(row, ticket.ImageId) {
		s.driver.driveCapture(ctx, row) // The capture goes ahead even if the caller has just left.
	}
	capture, err := s.driver.awaitCapture(ctx, row.ID, ticket.ImageId)
	if capture.Problem != nil {
		s.transitions.freeKey(ctx)
	}
	if err != nil && !errors.Is(err, pgx.ErrNoRows) {
		return nil, err
	}
	return s.GetSnapshot(ctx, &airlockv1.GetSnapshotRequest{Id: ticket.SnapshotId})
}

// GetSnapshot implements the API's call.
func (s *Snapshots) GetSnapshot(ctx context.Context, req *airlockv1.GetSnapshotRequest) (*airlockv1.Snapshot, error) {
	row, err := FindSnapshot(ctx, s.db.Queries, req.Id)
	if err != nil {
		return nil, err
	}
	return describeSnapshot(row.Snapshot, row.Capture), nil
}

// ListSnapshots implements the API's call.
func (s *Snapshots) ListSnapshots(
	ctx context.Context, req *airlockv1.ListSnapshotsRequest,
) (*airlockv1.ListSnapshotsResponse, error) {
	after, err := paging.ParseToken(req.PageToken)
	if err != nil {
		return nil, err
	}
	size := paging.Size(req.PageSize)
	rows, err := s.db.SnapshotList(ctx, db.SnapshotListParams{
		TenantID:  tenantOf(ctx),
		SandboxID: req.SandboxId,
		After:     after,
		PageSize:  size + 1,
	})
	if err != nil {
		return nil, err
	}
	resp := new(airlockv1.ListSnapshotsResponse)
	rows, resp.NextPageToken = paging.Cut(rows, size, func(last db.SnapshotListRow) string {
		return paging.Token(last.Seq)
	})
	for _, row := range rows {
		n := db.Snapshot{
			ID: row.ID, Name: row.Name, Kind: row.Kind,
			SandboxID: row.SandboxID, CreateTime: row.CreateTime, Ancestors: row.Ancestors,
		}
		resp.Snapshots = append(resp.Snapshots, describeSnapshot(n, row.Capture))
	}
	return resp, nil
}

// DeleteSnapshot implements the API's call.
func (s *Snapshots) DeleteSnapshot(ctx context.Context, req *airlockv1.DeleteSnapshotRequest) (*emptypb.Empty, error) {
	resp := new(emptypb.Empty)
	return resp, s.db.Once(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		row, err := FindSnapshot(ctx, q, req.Id)
		if err != nil {
			return nil, err
		}
		return &emptypb.Empty{}, q.SnapshotDelete(ctx, row.Snapshot.ID)
	})
}

func describeSnapshot(n db.Snapshot, capture db.Capture) *airlockv1.Snapshot {
	d := &airlockv1.Snapshot{
		Id:         n.ID,
		State:      airlockv1.Snapshot_READY,
		SandboxId:  n.SandboxID,
		Ancestors:  snapshotAncestors(n),
		Checkpoint: n.Kind == db.SnapshotKindCheckpoint,
		CreateTime: timestamppb.New(n.CreateTime),
		Template:   capture.Template,
		Cpus:       capture.Cpus,
		MemoryMib:  capture.MemoryMib,
		DiskMib:    capture.DiskMib,
		Vmm:        fleet.PlatformOf(capture).Vmm,
		SizeBytes:  capture.SizeBytes,
		AddedBytes: capture.AddedBytes,
	}
	if n.Name != nil {
		d.Name = *n.Name
	}
	if capture.Digest == "" {
		d.State = airlockv1.Snapshot_CREATING
	}
	return d
}
