// Package volumes is the record of volumes, and of which sandboxes have them. What
// takes a sandbox's turn, such as a commit, is in package sandboxes.
package volumes

import (
	"cmp"
	"context"
	"errors"
	"regexp"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/paging"
)

const (
	maxVolumes     = 10_000
	defaultSizeMiB = 10 << 10
	idPrefix       = "vol-"
	// briefWait outlasts a helper whose call has just ended.
	briefWait = 5 * time.Second
)

var (
	// nameForm is that of ids too.
	nameForm = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$`)
	idForm   = regexp.MustCompile(`^` + idPrefix + `[a-z0-9]{20}$`)
)

func tenantOf(ctx context.Context) string { return rpcmeta.Get(ctx, rpcmeta.Tenant) }

func errNoVolume(name string) error {
	return apierr.NoVolume.New(
		"there is no volume %q; `airlock volume ls` lists those that exist, and `airlock volume create` makes one", name)
}

// Find loads one of the calling tenant's volumes, by id or name.
func Find(ctx context.Context, q *db.Queries, name string) (db.Volume, error) {
	if !nameForm.MatchString(name) {
		return db.Volume{}, errNoVolume(name)
	}
	v, err := q.VolumeGet(ctx, db.VolumeGetParams{TenantID: tenantOf(ctx), ID: name})
	if errors.Is(err, pgx.ErrNoRows) {
		return v, errNoVolume(name)
	}
	return v, err
}

// Lock loads a volume by its id, and locks it until the transaction ends.
func Lock(ctx context.Context, q *db.Queries, tenant, id string) (db.Volume, error) {
	v, err := q.VolumeLock(ctx, db.VolumeLockParams{TenantID: tenant, ID: id})
	if errors.Is(err, pgx.ErrNoRows) {
		return v, errNoVolume(id)
	}
	return v, err
}

// FindAndLock is Find and Lock.
func FindAndLock(ctx context.Context, q *db.Queries, name string) (db.Volume, error) {
	v, err := Find(ctx, q, name)
	if err != nil {
		return v, err
	}
	return Lock(ctx, q, v.TenantID, v.ID)
}

// AwaitHelpers tries again, for up to a time, while try fails with ErrHelpers.
func AwaitHelpers(ctx context.Context, patience time.Duration, try func() error) error {
	deadline := time.Now().Add(patience)
	for pause := 20 * time.Millisecond; ; pause = min(2*pause, 500*time.Millisecond) {
		err := try()
		if !errors.Is(err, ErrHelpers) || time.Now().After(deadline) || !daemon.Sleep(ctx, pause) {
			return err
		}
	}
}

// Catalog answers the API's calls that involve no sandbox.
type Catalog struct{ DB *database.DB }

// CreateVolume implements the API's call.
func (c Catalog) CreateVolume(ctx context.Context, req *airlockv1.CreateVolumeRequest) (*airlockv1.Volume, error) {
	if !nameForm.MatchString(req.Name) || idForm.MatchString(req.Name) {
		return nil, apierr.Invalid.New(
			`name: want up to 63 letters, digits and "_.-", starting with a letter or digit, and not in the form of an id`)
	}
	resp := new(airlockv1.Volume)
	err := c.DB.Once(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		if err := checkRoom(ctx, q); err != nil {
			return nil, err
		}
		v, err := q.VolumeInsert(ctx, db.VolumeInsertParams{
			ID:       database.NewID(idPrefix),
			TenantID: tenantOf(ctx),
			Name:     req.Name,
			SizeMib:  cmp.Or(req.GetSizeMib(), defaultSizeMiB),
		})
		return describe(v, db.VolumeListHoldersRow{}), err
	})
	if database.Violates(err, "volume_names") {
		return nil, apierr.VolumeExists.New("there is a volume %q already; choose another name, or delete it", req.Name)
	}
	return resp, cmp.Or(record.OverQuota(err), err)
}

func checkRoom(ctx context.Context, q *db.Queries) error {
	if err := q.VolumeLockTenant(ctx, tenantOf(ctx)); err != nil {
		return err
	}
	count, err := q.VolumeCount(ctx, tenantOf(ctx))
	if err != nil {
		return err
	}
	if count >= maxVolumes {
		return apierr.LimitReached.New("there are %d volumes already; delete one first", maxVolumes)
	}
	return q.VersionCheckQuota(ctx, tenantOf(ctx))
}

// GetVolume implements the API's call.
func (c Catalog) GetVolume(ctx context.Context, req *airlockv1.GetVolumeRequest) (*airlockv1.Volume, error) {
	v, err := Find(ctx, c.DB.Queries, req.Id)
	if err != nil {
		return nil, err
	}
	described, err := Describe(ctx, c.DB.Queries, v)
	if err != nil {
		return nil, err
	}
	return described[0], nil
}

// ListVolumes implements the API's call.
func (c Catalog) ListVolumes(
	ctx context.Context, req *airlockv1.ListVolumesRequest,
) (*airlockv1.ListVolumesResponse, error) {
	after, err := paging.ParseToken(req.PageToken)
	if err != nil {
		return nil, err
	}
	size := paging.Size(req.PageSize)
	rows, err := c.DB.VolumeList(ctx, db.VolumeListParams{TenantID: tenantOf(ctx), After: after, PageSize: size + 1})
	if err != nil {
		return nil, err
	}
	resp := new(airlockv1.ListVolumesResponse)
	rows, resp.NextPageToken = paging.Cut(rows, size, func(last db.Volume) string { return paging.Token(last.Seq) })
	resp.Volumes, err = Describe(ctx, c.DB.Queries, rows...)
	return resp, err
}

// DeleteVolume implements the API's call.
func (c Catalog) DeleteVolume(ctx context.Context, req *airlockv1.DeleteVolumeRequest) (*emptypb.Empty, error) {
	resp := new(emptypb.Empty)
	return resp, AwaitHelpers(ctx, briefWait, func() error {
		return c.DB.Once(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
			return &emptypb.Empty{}, remove(ctx, q, req.Id)
		})
	})
}

func remove(ctx context.Context, q *db.Queries, name string) error {
	v, err := FindAndLock(ctx, q, name)
	if err != nil {
		return err
	}
	described, err := Describe(ctx, q, v)
	if err != nil {
		return err
	}
	if holders := described[0].ReaderIds; described[0].WriterId != "" || len(holders) > 0 {
		return apierr.VolumeInUse.New("the volume %q is attached; first delete the sandboxes that have it: %s",
			v.Name, strings.TrimSpace(described[0].WriterId+" "+strings.Join(holders, " ")))
	}
	err = q.VolumeDelete(ctx, v.ID)
	if database.Violates(err, "attachments_volume_id_fkey") {
		return ErrHelpers
	}
	return err
}

// Describe gives volumes as the API has them, with the sandboxes that have each.
func Describe(ctx context.Context, q *db.Queries, rows ...db.Volume) ([]*airlockv1.Volume, error) {
	ids := make([]string, len(rows))
	for i, v := range rows {
		ids[i] = v.ID
	}
	found, err := q.VolumeListHolders(ctx, ids)
	if err != nil {
		return nil, err
	}
	holders := map[string]db.VolumeListHoldersRow{}
	for _, h := range found {
		holders[h.VolumeID] = h
	}
	described := make([]*airlockv1.Volume, len(rows))
	for i, v := range rows {
		described[i] = describe(v, holders[v.ID])
	}
	return described, nil
}

func describe(v db.Volume, holders db.VolumeListHoldersRow) *airlockv1.Volume {
	return &airlockv1.Volume{
		Id:          v.ID,
		Name:        v.Name,
		SizeMib:     v.SizeMib,
		StoredBytes: v.StoredBytes,
		AddedBytes:  v.AddedBytes,
		CreateTime:  timestamppb.New(v.CreateTime),
		CommitTime:  database.Timestamp(v.CommitTime),
		WriterId:    holders.WriterID,
		ReaderCount: holders.ReaderCount,
		ReaderIds:   holders.ReaderIds,
	}
}
