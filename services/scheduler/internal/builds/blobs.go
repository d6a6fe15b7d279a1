package builds

import (
	"context"
	"errors"
	"io"

	"github.com/docker/go-units"
	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/objects"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
)

// blobs keeps tenants' uploads, disks and cached steps in the object store, by checksum.
type blobs struct {
	db    *database.DB
	store objects.Store
	// broker is nil if the scheduler has no address for one.
	broker     fleetv1.TemplateKeyServiceClient
	view       *fleet.View
	cacheBytes int64
}

func errNoUpload(sum string) error {
	return apierr.NoUpload.New("there is no upload %s; it may have left the build cache, so send it again", sum)
}

// useBlob checks that a blob is the tenant's, and keeps it for longer.
func useBlob(ctx context.Context, q *db.Queries, tenant, sum string) (db.BlobUseRow, error) {
	blob, err := q.BlobUse(ctx, db.BlobUseParams{TenantID: tenant, Sha256: sum})
	if errors.Is(err, pgx.ErrNoRows) {
		return blob, errNoUpload(sum)
	}
	return blob, err
}

// space is that of the tenant's templates, or unless sealed is set the public one.
func (b *blobs) space(ctx context.Context, tenant string, sealed bool) (*snapshot.Space, error) {
	storeID, err := b.db.StoreID(ctx)
	if err != nil {
		return nil, err
	}
	public := snapshot.Public(b.store, storeID)
	if !sealed {
		return public, nil
	}
	if b.broker == nil {
		return nil, apierr.WrongState.New("that is encrypted; ask the operator to give the scheduler AIRLOCK_BROKER_ADDRESS")
	}
	return public.AskForTemplates(ctx, b.broker, tenant)
}

// upgraded reports whether every worker, and so every other service, reads what this release writes.
func (b *blobs) upgraded() bool { return b.view.AllReadFormat(snapshot.ManifestFormat) }

// spaceToWrite is the tenant's own wherever that can be.
func (b *blobs) spaceToWrite(ctx context.Context, tenant string, maySeal bool) (*snapshot.Space, error) {
	return b.space(ctx, tenant, maySeal && b.broker != nil && b.upgraded())
}

// find asks the store too, which after a restore may lack what the record has.
func (b *blobs) find(ctx context.Context, tenant, sum string) (size int64, err error) {
	blob, err := useBlob(ctx, b.db.Queries, tenant, sum)
	if err != nil {
		return 0, err
	}
	public, err := b.space(ctx, tenant, false)
	if err != nil {
		return 0, err
	}
	var stored bool
	if blob.Object == "" {
		stored, err = public.HasDisk(ctx, sum)
	} else {
		stored, err = public.HasKey(ctx, blob.Object)
	}
	if err != nil {
		return 0, err
	}
	if !stored {
		return 0, errNoUpload(sum)
	}
	return blob.SizeBytes, nil
}

// open reads a blob that put has stored.
func (b *blobs) open(ctx context.Context, tenant, sum string) (io.ReadCloser, error) {
	blob, err := useBlob(ctx, b.db.Queries, tenant, sum)
	if err != nil {
		return nil, err
	}
	space, err := b.space(ctx, tenant, blob.Object != "")
	if err != nil {
		return nil, err
	}
	return space.OpenBlob(ctx, sum)
}

// put stores a blob whole, under its checksum. maySeal says that no worker need read it.
func (b *blobs) put(ctx context.Context, tenant, sum string, size int64, r io.Reader, maySeal bool) error {
	space, err := b.spaceToWrite(ctx, tenant, maySeal)
	if err != nil {
		return err
	}
	p := db.BlobPutParams{TenantID: tenant, Sha256: sum, SizeBytes: size, Object: space.SealedBlobKey(sum)}
	_, err = b.write(ctx, p, func() (string, error) { return sum, space.WriteBlob(ctx, sum, size, r) })
	return err
}

// cut stores a disk as chunks, and returns its name.
func (b *blobs) cut(ctx context.Context, tenant, sum string, size int64, r io.Reader) (string, error) {
	space, err := b.spaceToWrite(ctx, tenant, true)
	if err != nil {
		return "", err
	}
	p := db.BlobPutParams{TenantID: tenant, Sha256: sum, SizeBytes: size}
	return b.write(ctx, p, func() (string, error) { return space.CutDisk(ctx, sum, size, r) })
}

// write reserves room for a blob, has store store it, and records it under the name that store gives.
func (b *blobs) write(ctx context.Context, p db.BlobPutParams, store func() (string, error)) (name string, err error) {
	if !snapshot.IsDigest(p.Sha256) || p.SizeBytes < 0 {
		return "", apierr.Invalid.New("give the SHA-256 of the bytes in 64 lower-case hex digits, and their size")
	}
	if err := b.db.Transact(ctx, func(q *db.Queries) error { return b.reserve(ctx, q, p) }); err != nil {
		return "", err
	}
	reservation := db.BlobAbandonParams{TenantID: p.TenantID, Sha256: p.Sha256}
	defer func() {
		// A reservation that has not become the blob would otherwise take room until it is pruned.
		tidy, cancel := context.WithTimeout(context.WithoutCancel(ctx), database.QueryDeadline)
		defer cancel()
		_ = b.db.BlobAbandon(tidy, reservation)
	}()
	if p.Sha256, err = store(); err != nil {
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
