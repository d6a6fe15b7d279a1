package scheduler

import (
	"cmp"
	"context"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

// maxPools is below the number of origins that a worker keeps.
const maxPools = 24

func poolShape(p db.Pool) shape.Shape {
	return shape.Shape{Template: p.Template, CPUs: p.Cpus, MemoryMiB: p.MemoryMib, DiskMiB: p.DiskMib}
}

func (s *scheduler) describePool(sh shape.Shape, size, maxSize int32) *airlockv1.Pool {
	pool := &airlockv1.Pool{Template: sh.Template, Cpus: sh.CPUs, MemoryMib: sh.MemoryMiB, DiskMib: sh.DiskMiB, Size: size, MaxSize: maxSize}
	pool.Ready, pool.Problem = s.fleet.poolState(sh)
	return pool
}

func (s *scheduler) SetPool(ctx context.Context, req *airlockv1.SetPoolRequest) (*airlockv1.Pool, error) {
	sh, maxSize := shapeOf(req), *cmp.Or(req.MaxSize, req.Size)
	if maxSize < req.GetSize() {
		return nil, apierr.Invalid.New("max_size: want at least the size, %d", req.GetSize())
	}
	// A pool that no worker can hold any longer can still be removed.
	if _, err := s.fleet.awaitCandidates(ctx, need{shape: sh}); err != nil && (maxSize > 0 || apierr.NoTemplate.Has(err)) {
		return nil, err
	}
	resp := new(airlockv1.Pool)
	defer s.bus.RollCall()
	return resp, s.mutate(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		if err := q.PoolSet(ctx, db.PoolSetParams{
			Template: sh.Template, Cpus: sh.CPUs, MemoryMib: sh.MemoryMiB, DiskMib: sh.DiskMiB,
			Size: req.GetSize(), MaxSize: maxSize, TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant),
		}); err != nil {
			return nil, err
		}
		if err := q.PoolPrune(ctx); err != nil {
			return nil, err
		}
		all, err := q.PoolList(ctx)
		if len(all) > maxPools && maxSize > 0 {
			err = apierr.LimitReached.New("there are %d pools already; set one's size to 0 first", maxPools)
		}
		return s.describePool(sh, req.GetSize(), maxSize), err
	})
}

func (s *scheduler) ListPools(ctx context.Context, _ *airlockv1.ListPoolsRequest) (*airlockv1.ListPoolsResponse, error) {
	rows, err := s.db.PoolList(ctx)
	resp := new(airlockv1.ListPoolsResponse)
	for _, row := range rows {
		resp.Pools = append(resp.Pools, s.describePool(poolShape(row), row.Size, row.MaxSize))
	}
	return resp, err
}

func (s *scheduler) wantedPools(ctx context.Context) (pools []*fleetv1.ReportReply_Pool, err error) {
	rows, err := s.db.PoolList(ctx)
	for _, row := range rows {
		pools = append(pools, &fleetv1.ReportReply_Pool{Shape: poolShape(row).Proto(), Size: row.Size, MaxSize: row.MaxSize})
	}
	return pools, err
}
