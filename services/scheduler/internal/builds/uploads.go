package builds

import (
	"context"
	"sync"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/chunks"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

const (
	maxUploadBytes = 32 << 30
	// maxUploads bounds a tenant's uploads in progress on one scheduler.
	maxUploads = 16
	// aliasPrefix starts the keys of the build cache that callers choose.
	aliasPrefix = "alias "
)

// uploads takes the contexts and image archives that tenants send.
type uploads struct {
	blobs *blobs

	mu sync.Mutex
	// inProgress is by tenant.
	inProgress map[string]uploadTotal
}

type uploadTotal struct{ count, bytes int64 }

// add changes a tenant's total, and returns it.
func (u *uploads) add(tenant string, count, bytes int64) uploadTotal {
	u.mu.Lock()
	defer u.mu.Unlock()
	total := u.inProgress[tenant]
	total.count += count
	total.bytes += bytes
	u.inProgress[tenant] = total
	if total.count == 0 {
		delete(u.inProgress, tenant)
	}
	return total
}

func (u *uploads) GetUpload(ctx context.Context, req *airlockv1.GetUploadRequest) (*airlockv1.Upload, error) {
	tenant := rpcmeta.Get(ctx, rpcmeta.Tenant)
	sum := req.Sha256
	size, err := u.blobs.find(ctx, tenant, sum)
	if apierr.NoUpload.Has(err) {
		aliased, aliasErr := u.blobs.db.CacheGet(ctx, db.CacheGetParams{TenantID: tenant, Key: aliasPrefix + sum})
		if aliasErr != nil {
			return nil, err
		}
		sum = aliased
		size, err = u.blobs.find(ctx, tenant, sum)
	}
	return &airlockv1.Upload{Sha256: sum, SizeBytes: size}, err
}

func (u *uploads) WriteUpload(stream grpc.ClientStreamingServer[airlockv1.WriteUploadRequest, airlockv1.Upload]) error {
	ctx := stream.Context()
	tenant := rpcmeta.Get(ctx, rpcmeta.Tenant)
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	if first.SizeBytes > maxUploadBytes {
		return apierr.TooLarge.New("an upload is at most %d GiB; use a registry, or ignore more of the context",
			maxUploadBytes>>30)
	}
	// The record reserves room once for each checksum, however many claim to be sending it.
	size := max(0, first.SizeBytes)
	total := u.add(tenant, 1, size)
	defer u.add(tenant, -1, -size)
	if total.count > maxUploads || total.bytes > u.blobs.cacheBytes {
		return apierr.LimitReached.New(
			"uploads in progress may be %d, and no larger together than the operator's AIRLOCK_BUILD_CACHE; let one finish",
			maxUploads)
	}
	body := chunks.NewReader(first, stream.Recv)
	if err := u.blobs.put(ctx, tenant, first.Sha256, first.SizeBytes, body, true); err != nil {
		return err
	}
	if first.Alias != "" {
		alias := db.CacheSetAliasParams{TenantID: tenant, Key: aliasPrefix + first.Alias, Sha256: first.Sha256}
		if err := u.blobs.db.CacheSetAlias(ctx, alias); err != nil {
			return err
		}
	}
	return stream.SendAndClose(&airlockv1.Upload{Sha256: first.Sha256, SizeBytes: first.SizeBytes})
}
