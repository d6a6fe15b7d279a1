package builds

import (
	"context"
	"errors"
	"io"

	"github.com/docker/go-units"
	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/objects"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

// blobs keeps tenants' uploads, disks and cached steps in the object store, by checksum.
type blobs struct {
	db         *database.DB
	store      objects.Store
	cacheBytes int64
}

func errNoUpload(sum string) error {
	return apierr.NoUpload.New("there is no upload %s; it may have left the build cache, so send it again", sum)
}

// useBlob checks that a blob is the tenant's, and keeps it for longer.
func useBlob(ctx context.Context, q *db.Queries, tenant, sum string) (size int64, err error) {
	size, err = q.BlobUse(ctx, db.BlobUseParams{TenantID: tenant, Sha256: sum})
	if errors.Is(err, pgx.ErrNoRows) {
		return 0, errNoUpload(sum)
	}
	return size, err
}

func (b *blobs) space(ctx context.Context) (*snapshot.Space, error) {
	storeID, err := b.db.StoreID(ctx)
	if err != nil {
		return nil, err
	}
	return snapshot.Public(b.store, storeID), nil
}

// find asks the store too, which after a restore may lack what the record has.
func (b *blobs) find(ctx context.Context, tenant, sum string) (size int64, err error) {
	size, err = useBlob(ctx, b.db.Queries, tenant, sum)
	if err != nil {
		return 0, err
	}
	space, err := b.space(ctx)
	if err != nil {
		return 0, err
	}
	stored, err := space.HasDisk(ctx, sum)
	if err != nil {
		return 0, err
	}
	if !stored {
		return 0, errNoUpload(sum)
	}
	return size, nil
}

// put stores a blob whole, under its checksum.
func (b *blobs) put(ctx context.Context, tenant, sum string, size int64, r io.Reader) error {
	_, err := b.write(ctx, tenant, sum, size, func(space *snapshot.Space) (string, error) {
		return sum, space.WriteDisk(ctx, sum, size, r)
	})
	return err
}

// cut stores a disk as chunks, and returns its name.
func (b *blobs) cut(ctx context.Context, tenant, sum string, size int64, r io.Reader) (string, error) {
	return b.write(ctx, tenant, sum, size, func(space *snapshot.Space) (string, error) {
		return space.CutDisk(ctx, sum, size, r)
	})
}

// write reserves room for a blob, has store store it, and records it under the name that store gives.
func (b *blobs) write(
	ctx context.Context, tenant, sum string, size int64, store func(*snapshot.Space) (string, error),
) (name string, err error) {
	if !snapshot.IsDigest(sum) || size < 0 {
		return "", apierr.Invalid.New("give the SHA-256 of the bytes in 64 lower-case hex digits, and their size")
	}
	space, err := b.space(ctx)
	if err != nil {
		return "", err
	}
	p := db.BlobPutParams{TenantID: tenant, Sha256: sum, SizeBytes: size}
	if err := b.db.Transact(ctx, func(q *db.Queries) error { return b.reserve(ctx, q, p) }); err != nil {
		return "", err
	}
	defer func() {
		// A reservation that has not become the blob would otherwise take room until it is pruned.
		tidy, cancel := context.WithTimeout(context.WithoutCancel(ctx), database.QueryDeadline)
		defer cancel()
		_ = b.db.BlobAbandon(tidy, db.BlobAbandonParams{TenantID: tenant, Sha256: sum})
	}()
	if p.Sha256, err = store(space); err != nil {
		return "", err
	}
	p.Stored = true
	return p.Sha256, b.db.BlobPut(ctx, p)
}

// reserve makes room for a blob in its tenant's cache.
func (b *blobs) reserve(ctx context.Context, q *db.Queries, p db.BlobPutParams) error {
	if err := q.TemplatesLock(ctx, p.TenantID); err != nil {
		return err
	}
	if err := q.BlobPut(ctx, p); err != nil {
		return err
	}
	used, err := q.BlobTrim(ctx, db.BlobTrimParams{TenantID: p.TenantID, Room: b.cacheBytes})
	if err != nil {
		return err
	}
	if used > b.cacheBytes {
		return apierr.LimitReached.New("the build cache of %s is full of what is in use; "+
			"wait for builds to end, or ask the operator to raise AIRLOCK_BUILD_CACHE", units.BytesSize(float64(b.cacheBytes)))
	}
	return nil
}
