// Package pools records how many warm VMs the workers should keep, and of what.
package pools

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/templates"
)

// maxPools is below the number of origins that a worker keeps.
const maxPools = 24

const noSnapshotPools = "a template that keeps a snapshot's processes has no pool; build it with --files-only"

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

func list(ctx context.Context, q *db.Queries) ([]pool, error) {
	ofBase, err := q.PoolList(ctx)
	if err != nil {
		return nil, err
	}
	others, err := q.TemplatePoolList(ctx)
	if err != nil {
		return nil, err
	}
	var all []pool
	for _, p := range ofBase {
		sh := shape.Shape{Template: p.Template, CPUs: p.Cpus, MemoryMiB: p.MemoryMib, DiskMiB: p.DiskMib}
		all = append(all, pool{name: p.Template, shape: sh, size: p.Size, maxSize: p.MaxSize})
	}
	for _, row := range others {
		egressCap, err := policy.ReadCap(row.EgressCap)
		if err != nil {
			return nil, err
		}
		p := row.TemplatePool
		all = append(all, pool{
			tenant:     p.TenantID,
			name:       template.Ref{Name: p.Name, Tag: p.Tag, Digest: p.Digest}.String(),
			shape:      shape.Shape{Template: row.Version, CPUs: p.Cpus, MemoryMiB: p.MemoryMib, DiskMiB: p.DiskMib},
			size:       p.Size,
			maxSize:    p.MaxSize,
			stored:     &fleetv1.StoredTemplate{Encoded: row.Encoded, StoreId: row.StoreID, EgressCap: egressCap},
			ofSnapshot: row.StoredCaptureID != nil,
		})
	}
	return all, nil
}

// Wanted lists the pools that a worker should keep. Those whose tags lead to one version are joined.
func Wanted(ctx context.Context, q *db.Queries) ([]*fleetv1.ReportReply_Pool, error) {
	all, err := list(ctx, q)
	if err != nil {
		return nil, err
	}
	var wanted []*fleetv1.ReportReply_Pool
	byShape := map[shape.Shape]*fleetv1.ReportReply_Pool{}
	for _, p := range all {
		if p.ofSnapshot {
			continue
		}
		joined := byShape[p.shape]
		if joined == nil {
			joined = &fleetv1.ReportReply_Pool{Shape: p.shape.Proto(), Template: p.stored}
			byShape[p.shape] = joined
			wanted = append(wanted, joined)
		}
		joined.Size = max(joined.Size, p.size)
		joined.MaxSize = max(joined.MaxSize, p.maxSize)
	}
	return wanted, nil
}

// Service is the API's PoolService.
type Service struct {
	airlockv1.UnsafePoolServiceServer
	DB   *database.DB
	View *fleet.View
	Bus  bus.SchedulerSide
}

// ListPools implements the API's call.
func (s *Service) ListPools(ctx context.Context, _ *airlockv1.ListPoolsRequest) (*airlockv1.ListPoolsResponse, error) {
	all, err := list(ctx, s.DB.Queries)
	if err != nil {
		return nil, err
	}
	resp := new(airlockv1.ListPoolsResponse)
	for _, p := range all {
		resp.Pools = append(resp.Pools, s.describe(p))
	}
	return resp, nil
}

func (s *Service) describe(p pool) *airlockv1.Pool {
	d := &airlockv1.Pool{
		Tenant:    p.tenant,
		Template:  p.name,
		Cpus:      p.shape.CPUs,
		MemoryMib: p.shape.MemoryMiB,
		DiskMib:   p.shape.DiskMiB,
		Size:      p.size,
		MaxSize:   p.maxSize,
	}
	d.Ready, d.Problem = s.View.PoolState(p.shape)
	if p.ofSnapshot {
		d.Problem = noSnapshotPools
	}
	return d
}

// SetPool implements the API's call.
func (s *Service) SetPool(ctx context.Context, req *airlockv1.SetPoolRequest) (*airlockv1.Pool, error) {
	p, ref, err := s.resolve(ctx, req)
	if err != nil {
		return nil, err
	}
	// A pool that no worker can hold any longer can still be removed.
	if p.maxSize > 0 {
		if _, err := s.View.AwaitCandidates(ctx, fleet.Need{Shape: p.shape}); err != nil {
			return nil, err
		}
	}
	resp := new(airlockv1.Pool)
	defer s.Bus.RollCall()
	return resp, s.DB.Once(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		if err := save(ctx, q, p, ref); err != nil {
			return nil, err
		}
		all, err := list(ctx, q)
		if err != nil {
			return nil, err
		}
		if len(all) > maxPools && p.maxSize > 0 {
			return nil, apierr.LimitReached.New("there are %d pools already; set one's size to 0 first", maxPools)
		}
		return s.describe(p), nil
	})
}

// resolve gives the pool that a request asks for, and the reference that it follows unless it is of "base".
func (s *Service) resolve(ctx context.Context, req *airlockv1.SetPoolRequest) (p pool, ref template.Ref, err error) {
	p = pool{size: req.GetSize(), maxSize: *cmp.Or(req.MaxSize, req.Size)}
	if p.maxSize < p.size {
		return p, ref, apierr.Invalid.New("max_size: want at least the size, %d", p.size)
	}
	if template.IsBase(req.Template) {
		p.name = template.Base
		p.shape = templates.Resize(shape.Default, req)
		return p, ref, nil
	}
	p.tenant = cmp.Or(req.Tenant, rpcmeta.Get(ctx, rpcmeta.Tenant))
	v, ref, err := templates.FindVersion(ctx, s.DB.Queries, p.tenant, req.Template)
	if err != nil {
		return p, ref, err
	}
	if v.StoredCaptureID != nil && p.maxSize > 0 {
		return p, ref, apierr.Invalid.New(noSnapshotPools)
	}
	ref.Name = v.Name
	p.name = ref.String()
	p.shape = templates.Resize(templates.ShapeOf(v), req)
	return p, ref, nil
}

// save also removes the pools whose size is zero.
func save(ctx context.Context, q *db.Queries, p pool, ref template.Ref) error {
	if p.name == template.Base {
		err := q.PoolSet(ctx, db.PoolSetParams{
			TenantID:  rpcmeta.Get(ctx, rpcmeta.Tenant),
			Template:  p.name,
			Cpus:      p.shape.CPUs,
			MemoryMib: p.shape.MemoryMiB,
			DiskMib:   p.shape.DiskMiB,
			Size:      p.size,
			MaxSize:   p.maxSize,
		})
		if err != nil {
			return err
		}
		return q.PoolPrune(ctx)
	}
	err := q.TemplatePoolSet(ctx, db.TemplatePoolSetParams{
		TenantID:  p.tenant,
		Name:      ref.Name,
		Tag:       ref.Tag,
		Digest:    ref.Digest,
		Cpus:      p.shape.CPUs,
		MemoryMib: p.shape.MemoryMiB,
		DiskMib:   p.shape.DiskMiB,
		Size:      p.size,
		MaxSize:   p.maxSize,
	})
	if err != nil {
		return err
	}
	return q.TemplatePoolPrune(ctx)
}

// FollowTags has workers ask now for the pools of a tenant whose tags may have moved.
func (s *Service) FollowTags(ctx context.Context, tenant string) {
	all, _ := list(ctx, s.DB.Queries) // If this fails, they ask in their own time.
	if slices.ContainsFunc(all, func(p pool) bool { return p.tenant == tenant }) {
		s.Bus.RollCall()
	}
}
