package builds

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/chunks"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

// cache lets a builder read and write the blobs of the tenant whose build it holds.
type cache struct {
	blobs *blobs
}

func (c *cache) WriteBlob(stream grpc.ClientStreamingServer[fleetv1.WriteBlobRequest, emptypb.Empty]) error {
	ctx := stream.Context()
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	b, err := claimed(ctx, c.blobs.db, first.Claim)
	if err != nil {
		return err
	}
	if err := c.blobs.put(ctx, b.TenantID, first.Sha256, first.SizeBytes,
		chunks.NewReader(first, stream.Recv), first.MaySeal); err != nil {
		return err
	}
	return stream.SendAndClose(&emptypb.Empty{})
}

func (c *cache) WriteDisk(stream grpc.ClientStreamingServer[fleetv1.WriteBlobRequest, fleetv1.WriteDiskResponse]) error {
	ctx := stream.Context()
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	b, err := claimed(ctx, c.blobs.db, first.Claim)
	if err != nil {
		return err
	}
	name, r := first.Sha256, chunks.NewReader(first, stream.Recv)
	// During an upgrade it is stored whole, so that every worker can start it.
	if c.blobs.upgraded() {
		name, err = c.blobs.cut(ctx, b.TenantID, first.Sha256, first.SizeBytes, r)
	} else {
		err = c.blobs.put(ctx, b.TenantID, first.Sha256, first.SizeBytes, r, false)
	}
	if err != nil {
		return err
	}
	return stream.SendAndClose(&fleetv1.WriteDiskResponse{Name: name})
}

func (c *cache) ReadBlob(
	req *fleetv1.ReadBlobRequest, stream grpc.ServerStreamingServer[fleetv1.ReadBlobResponse],
) error {
	ctx := stream.Context()
	b, err := claimed(ctx, c.blobs.db, req.Claim)
	if err != nil {
		return err
	}
	r, err := c.blobs.open(ctx, b.TenantID, req.Sha256)
	if err != nil {
		return err
	}
	defer r.Close()
	out := chunks.NewWriter(func(data []byte) error { return stream.Send(&fleetv1.ReadBlobResponse{Data: data}) })
	if _, err := out.ReadFrom(r); err != nil {
		return err
	}
	return out.Flush()
}

func (c *cache) GetCached(ctx context.Context, req *fleetv1.GetCachedRequest) (*fleetv1.GetCachedResponse, error) {
	b, err := claimed(ctx, c.blobs.db, req.Claim)
	if err != nil {
		return nil, err
	}
	sum, err := c.blobs.db.CacheGet(ctx, db.CacheGetParams{TenantID: b.TenantID, Key: req.Key})
	if errors.Is(err, pgx.ErrNoRows) {
		return &fleetv1.GetCachedResponse{}, nil
	}
	if err != nil {
		return nil, err
	}
	_, err = c.blobs.find(ctx, b.TenantID, sum)
	if apierr.NoUpload.Has(err) {
		return &fleetv1.GetCachedResponse{}, nil
	}
	return &fleetv1.GetCachedResponse{Sha256: sum}, err
}

func (c *cache) SetCached(ctx context.Context, req *fleetv1.SetCachedRequest) (*emptypb.Empty, error) {
	b, err := claimed(ctx, c.blobs.db, req.Claim)
	if err != nil {
		return nil, err
	}
	return &emptypb.Empty{}, c.blobs.db.CacheSet(ctx,
		db.CacheSetParams{TenantID: b.TenantID, Key: req.Key, Sha256: req.Sha256})
}
