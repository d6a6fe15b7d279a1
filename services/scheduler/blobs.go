package scheduler

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync"

	"github.com/docker/go-units"
	"github.com/jackc/pgx/v5"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/chunks"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

const (
	maxUploadBytes = 32 << 30
	// maxUploads bounds a tenant's uploads in progress on one scheduler.
	maxUploads = 16
	// aliasKey starts the keys of the build cache that callers choose.
	aliasKey = "alias "
)

func (s *scheduler) publicSpace(ctx context.Context) (*snapshot.Space, string, error) {
	id, err := s.db.StoreID(ctx)
	return snapshot.Public(s.store, id), id, err
}

func errNoUpload(sum string) error {
	return apierr.NoUpload.New("there is no upload %s; it may have left the build cache, so send it again", sum)
}

// useBlob also keeps it for longer.
func useBlob(ctx context.Context, q *db.Queries, tenant, sum string) (size int64, err error) {
	if size, err = q.BlobUse(ctx, db.BlobUseParams{TenantID: tenant, Sha256: sum}); errors.Is(err, pgx.ErrNoRows) {
		err = errNoUpload(sum)
	}
	return size, err
}

// findBlob asks the store too, which after a restore may lack what the record has.
func (s *scheduler) findBlob(ctx context.Context, tenant, sum string) (size int64, err error) {
	size, err = useBlob(ctx, s.db, tenant, sum)
	public, _, failed := s.publicSpace(ctx)
	if err = cmp.Or(err, failed); err != nil {
		return 0, err
	}
	if has, err := public.HasDisk(ctx, sum); !has {
		return 0, cmp.Or(err, errNoUpload(sum))
	}
	return size, nil
}

func (s *scheduler) putBlob(ctx context.Context, tenant, sum string, size int64, r io.Reader) error {
	if !snapshot.IsDigest(sum) || size < 0 {
		return apierr.Invalid.New("give the SHA-256 of the bytes in 64 lower-case hex digits, and their size")
	}
	p := db.BlobPutParams{TenantID: tenant, Sha256: sum, SizeBytes: size}
	if err := pgx.BeginFunc(ctx, s.postgres, func(tx pgx.Tx) error {
		q, limit := s.db.WithTx(tx), int64(s.buildCacheMiB)<<20
		if err := cmp.Or(q.TemplatesLock(ctx, tenant), q.BlobPut(ctx, p)); err != nil {
			return err
		}
		used, err := q.BlobTrim(ctx, db.BlobTrimParams{TenantID: tenant, Room: limit})
		if err == nil && used > limit {
			err = apierr.LimitReached.New("the build cache of %s is full of what is in use; wait for builds to end, or ask the operator to raise AIRLOCK_BUILD_CACHE", units.BytesSize(float64(limit)))
		}
		return err
	}); err != nil {
		return err
	}
	public, _, err := s.publicSpace(ctx)
	if err == nil {
		err = public.WriteDisk(ctx, sum, size, r)
	}
	if p.Stored = true; err == nil {
		return s.db.BlobPut(ctx, p)
	}
	// Otherwise it takes room until it is pruned.
	tidy, cancel := context.WithTimeout(context.WithoutCancel(ctx), queryDeadline)
	defer cancel()
	_ = s.db.BlobAbandon(tidy, db.BlobAbandonParams{TenantID: tenant, Sha256: sum})
	return err
}

func (s *scheduler) GetUpload(ctx context.Context, req *airlockv1.GetUploadRequest) (*airlockv1.Upload, error) {
	tenant, sum := rpcmeta.Get(ctx, rpcmeta.Tenant), req.Sha256
	size, err := s.findBlob(ctx, tenant, sum)
	if apierr.NoUpload.Has(err) {
		if aliased, missing := s.db.CacheGet(ctx, db.CacheGetParams{TenantID: tenant, Key: aliasKey + sum}); missing == nil {
			sum = aliased
			size, err = s.findBlob(ctx, tenant, sum)
		}
	}
	return &airlockv1.Upload{Sha256: sum, SizeBytes: size}, err
}

// uploads counts those in progress, by tenant.
type uploads struct {
	mu     sync.Mutex
	totals map[string]uploadTotal
}

type uploadTotal struct{ count, bytes int64 }

func (u *uploads) add(tenant string, count, bytes int64) uploadTotal {
	u.mu.Lock()
	defer u.mu.Unlock()
	total := uploadTotal{u.totals[tenant].count + count, u.totals[tenant].bytes + bytes}
	if u.totals[tenant] = total; total.count == 0 {
		delete(u.totals, tenant)
	}
	return total
}

func (s *scheduler) WriteUpload(stream grpc.ClientStreamingServer[airlockv1.WriteUploadRequest, airlockv1.Upload]) error {
	ctx := stream.Context()
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	tenant := rpcmeta.Get(ctx, rpcmeta.Tenant)
	if first.SizeBytes > maxUploadBytes {
		return apierr.TooLarge.New("an upload is at most %d GiB; use a registry, or ignore more of the context", maxUploadBytes>>30)
	}
	// The record reserves room once per checksum, however many claim to be sending it.
	size := max(0, first.SizeBytes)
	defer s.uploads.add(tenant, -1, -size)
	if total := s.uploads.add(tenant, 1, size); total.count > maxUploads || total.bytes > int64(s.buildCacheMiB)<<20 {
		return apierr.LimitReached.New("uploads in progress may be %d, and no larger together than the operator's AIRLOCK_BUILD_CACHE; let one finish", maxUploads)
	}
	if err := s.putBlob(ctx, tenant, first.Sha256, first.SizeBytes, chunks.NewReader(first, stream.Recv)); err != nil {
		return err
	}
	if first.Alias != "" {
		if err := s.db.CacheSetAlias(ctx, db.CacheSetAliasParams{TenantID: tenant, Key: aliasKey + first.Alias, Sha256: first.Sha256}); err != nil {
			return err
		}
	}
	return stream.SendAndClose(&airlockv1.Upload{Sha256: first.Sha256, SizeBytes: first.SizeBytes})
}

func (s *scheduler) WriteBlob(stream grpc.ClientStreamingServer[fleetv1.WriteBlobRequest, emptypb.Empty]) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	b, _, err := s.claimed(stream.Context(), first.Claim)
	if err == nil {
		err = s.putBlob(stream.Context(), b.TenantID, first.Sha256, first.SizeBytes, chunks.NewReader(first, stream.Recv))
	}
	if err != nil {
		return err
	}
	return stream.SendAndClose(&emptypb.Empty{})
}

func (s *scheduler) ReadBlob(req *fleetv1.ReadBlobRequest, stream grpc.ServerStreamingServer[fleetv1.ReadBlobResponse]) error {
	ctx := stream.Context()
	b, _, err := s.claimed(ctx, req.Claim)
	if err == nil {
		_, err = useBlob(ctx, s.db, b.TenantID, req.Sha256)
	}
	public, _, failed := s.publicSpace(ctx)
	if err = cmp.Or(err, failed); err != nil {
		return err
	}
	r, err := public.OpenDisk(ctx, req.Sha256)
	if err != nil {
		return err
	}
	defer r.Close()
	out := chunks.NewWriter(func(data []byte) error { return stream.Send(&fleetv1.ReadBlobResponse{Data: data}) })
	_, err = out.ReadFrom(r)
	return cmp.Or(err, out.Flush())
}

func (s *scheduler) GetCached(ctx context.Context, req *fleetv1.GetCachedRequest) (*fleetv1.GetCachedResponse, error) {
	b, _, err := s.claimed(ctx, req.Claim)
	if err != nil {
		return nil, err
	}
	sum, err := s.db.CacheGet(ctx, db.CacheGetParams{TenantID: b.TenantID, Key: req.Key})
	if err == nil {
		_, err = s.findBlob(ctx, b.TenantID, sum)
	}
	if errors.Is(err, pgx.ErrNoRows) || apierr.NoUpload.Has(err) {
		return &fleetv1.GetCachedResponse{}, nil
	}
	return &fleetv1.GetCachedResponse{Sha256: sum}, err
}

func (s *scheduler) SetCached(ctx context.Context, req *fleetv1.SetCachedRequest) (*emptypb.Empty, error) {
	b, _, err := s.claimed(ctx, req.Claim)
	if err == nil {
		err = s.db.CacheSet(ctx, db.CacheSetParams{TenantID: b.TenantID, Key: req.Key, Sha256: req.Sha256})
	}
	return &emptypb.Empty{}, err
}
