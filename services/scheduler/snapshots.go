package scheduler

import (
	"cmp"
	"context"
	"errors"
	"regexp"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

const maxSnapshots = 10_000

// Ids have this form too.
var snapshotNameForm = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$`)

func errNoSnapshot(name string) error {
	return apierr.NoSnapshot.New("there is no snapshot %q; `airlock snapshot ls` lists those that exist", name)
}

func errNotStored(name string) error {
	return apierr.WrongState.New("the snapshot %q is still being taken; try again once it is ready", name)
}

// findSnapshot loads one of the calling tenant's snapshots, by id or name.
func findSnapshot(ctx context.Context, q *db.Queries, name string) (db.SnapshotGetRow, error) {
	if !snapshotNameForm.MatchString(name) {
		return db.SnapshotGetRow{}, errNoSnapshot(name)
	}
	row, err := q.SnapshotGet(ctx, db.SnapshotGetParams{TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant), ID: name})
	if errors.Is(err, pgx.ErrNoRows) {
		err = errNoSnapshot(name)
	}
	return row, err
}

func describeSnapshot(n db.Snapshot, i db.Image) *airlockv1.Snapshot {
	d := &airlockv1.Snapshot{
		Id: n.ID, State: airlockv1.Snapshot_READY, SandboxId: n.SandboxID, Checkpoint: n.Kind == db.SnapshotKindCheckpoint, CreateTime: timestamppb.New(n.CreateTime),
		Template: i.Template, Cpus: i.Cpus, MemoryMib: i.MemoryMib, DiskMib: i.DiskMib, Vmm: platformOf(i).Vmm, SizeBytes: i.SizeBytes, AddedBytes: i.AddedBytes,
	}
	if n.Name != nil {
		d.Name = *n.Name
	}
	if i.Digest == "" {
		d.State = airlockv1.Snapshot_CREATING
	}
	return d
}

func (s *scheduler) CreateSnapshot(ctx context.Context, req *airlockv1.CreateSnapshotRequest) (*airlockv1.Snapshot, error) {
	var name *string
	if req.Name != "" {
		if name = &req.Name; !snapshotNameForm.MatchString(req.Name) || strings.HasPrefix(req.Name, snapshotPrefix) {
			return nil, apierr.Invalid.New(`name: want up to 128 letters, digits and "_.-", not starting with ".", "-" or %q`, snapshotPrefix)
		}
	}
	ticket, row, err := s.begin(ctx, req, req.SandboxId, func(c *change, _ []string) (*fleetv1.Ticket, error) {
		if c.CaptureID != nil {
			return nil, errBusy
		}
		if n, err := c.q.SnapshotCount(ctx, c.TenantID); err != nil || n >= maxSnapshots {
			return nil, cmp.Or(err, apierr.LimitReached.New("there are %d snapshots already; delete one first", maxSnapshots))
		}
		return c.beginSnapshot(ctx, db.SnapshotKindAsked, name)
	})
	if violates(err, "snapshot_names") {
		err = apierr.SnapshotExists.New("there is a snapshot %q already; choose another name, or delete it", req.Name)
	}
	if err != nil {
		return nil, err
	}
	if row.CaptureID != nil && *row.CaptureID == ticket.ImageId {
		s.driveCapture(ctx, row) // Even if the caller has just left.
	}
	if image, err := s.awaitImage(ctx, row.ID, ticket.ImageId); err != nil && !errors.Is(err, pgx.ErrNoRows) {
		if image.Problem != nil {
			s.freeKey(ctx)
		}
		return nil, err
	}
	return s.GetSnapshot(ctx, &airlockv1.GetSnapshotRequest{Id: ticket.SnapshotId})
}

func (s *scheduler) GetSnapshot(ctx context.Context, req *airlockv1.GetSnapshotRequest) (*airlockv1.Snapshot, error) {
	row, err := findSnapshot(ctx, s.db, req.Id)
	if err != nil {
		return nil, err
	}
	return describeSnapshot(row.Snapshot, row.Image), nil
}

func (s *scheduler) ListSnapshots(ctx context.Context, req *airlockv1.ListSnapshotsRequest) (*airlockv1.ListSnapshotsResponse, error) {
	after, err := parsePageToken(req.PageToken)
	if err != nil {
		return nil, err
	}
	size := pageSize(req.PageSize)
	rows, err := s.db.SnapshotList(ctx, db.SnapshotListParams{TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant), After: after, SandboxID: req.SandboxId, PageSize: size + 1})
	resp := new(airlockv1.ListSnapshotsResponse)
	if len(rows) > int(size) {
		rows, resp.NextPageToken = rows[:size], strconv.FormatInt(rows[size-1].Seq, 10)
	}
	for _, n := range rows {
		resp.Snapshots = append(resp.Snapshots, describeSnapshot(db.Snapshot{ID: n.ID, Name: n.Name, Kind: n.Kind, SandboxID: n.SandboxID, CreateTime: n.CreateTime}, n.Image))
	}
	return resp, err
}

func (s *scheduler) DeleteSnapshot(ctx context.Context, req *airlockv1.DeleteSnapshotRequest) (*emptypb.Empty, error) {
	resp := new(emptypb.Empty)
	return resp, s.mutate(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		row, err := findSnapshot(ctx, q, req.Id)
		if err == nil {
			err = q.SnapshotDelete(ctx, row.Snapshot.ID)
		}
		return &emptypb.Empty{}, err
	})
}
