package scheduler

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

// maxPools is below the number of origins that a worker keeps.
const maxPools = 24

// pool is one of the record's, with the version that it leads to now.
type pool struct {
	tenant, name string
	// shape is as workers know it.
	shape         shape.Shape
	size, maxSize int32
	stored        *fleetv1.StoredTemplate
	// ofSnapshot is set if its tag has moved to a version that cannot be pooled.
	ofSnapshot bool
}

const noSnapshotPools = "a template that keeps a snapshot's processes has no pool; build it with --files-only"

func listPools(ctx context.Context, q *db.Queries) (pools []pool, err error) {
	ofBase, err1 := q.PoolList(ctx)
	for _, p := range ofBase {
		sh := shape.Shape{Template: p.Template, CPUs: p.Cpus, MemoryMiB: p.MemoryMib, DiskMiB: p.DiskMib}
		pools = append(pools, pool{name: p.Template, shape: sh, size: p.Size, maxSize: p.MaxSize})
	}
	others, err2 := q.TemplatePoolList(ctx)
	for _, row := range others {
		p := row.TemplatePool
		pools = append(pools, pool{
			tenant: p.TenantID, name: template.Ref{Name: p.Name, Tag: p.Tag, Digest: p.Digest}.String(), size: p.Size, maxSize: p.MaxSize,
			shape:  shape.Shape{Template: row.Version, CPUs: p.Cpus, MemoryMiB: p.MemoryMib, DiskMiB: p.DiskMib},
			stored: &fleetv1.StoredTemplate{Encoded: row.Encoded, StoreId: row.StoreID}, ofSnapshot: row.ImageID != nil,
		})
	}
	return pools, cmp.Or(err1, err2)
}

func (s *scheduler) describePool(p pool) *airlockv1.Pool {
	d := &airlockv1.Pool{Tenant: p.tenant, Template: p.name, Cpus: p.shape.CPUs, MemoryMib: p.shape.MemoryMiB, DiskMib: p.shape.DiskMiB, Size: p.size, MaxSize: p.maxSize}
	if d.Ready, d.Problem = s.fleet.poolState(p.shape); p.ofSnapshot {
		d.Problem = noSnapshotPools
	}
	return d
}

// planPool returns a pool, and how to record it.
func (s *scheduler) planPool(ctx context.Context, req *airlockv1.SetPoolRequest) (p pool, set func(*db.Queries) error, err error) {
	p = pool{name: template.Base, shape: shapeOf(req), size: req.GetSize(), maxSize: *cmp.Or(req.MaxSize, req.Size)}
	if p.maxSize < p.size {
		return p, nil, apierr.Invalid.New("max_size: want at least the size, %d", p.size)
	}
	if template.IsBase(req.Template) {
		p.shape.Template = template.Base
		return p, func(q *db.Queries) error {
			return cmp.Or(q.PoolSet(ctx, db.PoolSetParams{
				Template: p.name, Cpus: p.shape.CPUs, MemoryMib: p.shape.MemoryMiB, DiskMib: p.shape.DiskMiB,
				Size: p.size, MaxSize: p.maxSize, TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant),
			}), q.PoolPrune(ctx))
		}, nil
	}
	p.tenant = cmp.Or(req.Tenant, rpcmeta.Get(ctx, rpcmeta.Tenant))
	v, ref, err := findVersion(ctx, s.db, p.tenant, req.Template)
	if err == nil && v.ImageID != nil && p.maxSize > 0 {
		err = apierr.Invalid.New(noSnapshotPools)
	}
	ref.Name = v.Name
	p.name, p.shape = ref.String(), resize(shapeOfVersion(v), req)
	return p, func(q *db.Queries) error {
		return cmp.Or(q.TemplatePoolSet(ctx, db.TemplatePoolSetParams{
			TenantID: p.tenant, Name: ref.Name, Tag: ref.Tag, Digest: ref.Digest,
			Cpus: p.shape.CPUs, MemoryMib: p.shape.MemoryMiB, DiskMib: p.shape.DiskMiB, Size: p.size, MaxSize: p.maxSize,
		}), q.TemplatePoolPrune(ctx))
	}, err
}

func (s *scheduler) SetPool(ctx context.Context, req *airlockv1.SetPoolRequest) (*airlockv1.Pool, error) {
	p, set, err := s.planPool(ctx, req)
	// A pool that no worker can hold any longer can still be removed.
	if err == nil && p.maxSize > 0 {
		_, err = s.fleet.awaitCandidates(ctx, need{shape: p.shape})
	}
	if err != nil {
		return nil, err
	}
	resp := new(airlockv1.Pool)
	defer s.bus.RollCall()
	return resp, s.mutate(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		if err := set(q); err != nil {
			return nil, err
		}
		all, err := listPools(ctx, q)
		if len(all) > maxPools && p.maxSize > 0 {
			err = apierr.LimitReached.New("there are %d pools already; set one's size to 0 first", maxPools)
		}
		return s.describePool(p), err
	})
}

func (s *scheduler) ListPools(ctx context.Context, _ *airlockv1.ListPoolsRequest) (*airlockv1.ListPoolsResponse, error) {
	pools, err := listPools(ctx, s.db)
	resp := new(airlockv1.ListPoolsResponse)
	for _, p := range pools {
		resp.Pools = append(resp.Pools, s.describePool(p))
	}
	return resp, err
}

// wantedPools joins those whose tags lead to one version.
func (s *scheduler) wantedPools(ctx context.Context) (wanted []*fleetv1.ReportReply_Pool, err error) {
	pools, err := listPools(ctx, s.db)
	for _, p := range pools {
		if i := slices.IndexFunc(wanted, func(w *fleetv1.ReportReply_Pool) bool { return shape.FromProto(w.Shape) == p.shape }); i >= 0 {
			wanted[i].Size, wanted[i].MaxSize = max(wanted[i].Size, p.size), max(wanted[i].MaxSize, p.maxSize)
		} else if !p.ofSnapshot {
			wanted = append(wanted, &fleetv1.ReportReply_Pool{Shape: p.shape.Proto(), Size: p.size, MaxSize: p.maxSize, Template: p.stored})
		}
	}
	return wanted, err
}

// rollOverPools has workers ask now for the pools of a tenant whose tags may have moved.
func (s *scheduler) rollOverPools(ctx context.Context, tenant string) {
	pools, _ := listPools(ctx, s.db) // Otherwise they ask in their own time.
	if slices.ContainsFunc(pools, func(p pool) bool { return p.tenant == tenant }) {
		s.bus.RollCall()
	}
}
