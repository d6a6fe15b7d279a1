package scheduler

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"regexp"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

var idForm = regexp.MustCompile(`^[a-z0-9]{1,64}$`)

func errNoSandbox(id string) error {
	return apierr.NoSandbox.New("there is no sandbox %q; it may have been deleted, and `airlock ls` lists those that exist", id)
}

// find loads one of the calling tenant's sandboxes. Another's does not exist.
func find(ctx context.Context, id string, query func(context.Context, db.SandboxGetParams) (db.Sandbox, error)) (db.Sandbox, error) {
	if !idForm.MatchString(id) {
		return db.Sandbox{}, errNoSandbox(id)
	}
	row, err := query(ctx, db.SandboxGetParams{ID: id, TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant)})
	if errors.Is(err, pgx.ErrNoRows) || row.State == db.SandboxStateDeleted {
		return row, errNoSandbox(id)
	}
	return row, err
}

func findAndLock(ctx context.Context, q *db.Queries, id string) (db.Sandbox, error) {
	return find(ctx, id, func(ctx context.Context, p db.SandboxGetParams) (db.Sandbox, error) {
		return q.SandboxLock(ctx, db.SandboxLockParams(p))
	})
}

func duration(millis int64) *durationpb.Duration {
	return durationpb.New(time.Duration(millis) * time.Millisecond)
}

func toProto(row db.Sandbox) (*airlockv1.Sandbox, error) {
	sb := &airlockv1.Sandbox{
		Id: row.ID, State: airlockv1.Sandbox_State(airlockv1.Sandbox_State_value[strings.ToUpper(string(row.State))]),
		Template: row.Template, TemplateDigest: row.TemplateDigest, Cpus: row.Cpus, MemoryMib: row.MemoryMib, DiskMib: row.DiskMib,
		Worker: row.Worker, Vmm: row.Vmm, Emulated: row.Emulated, PoolHit: row.PoolHit,
		CreateTime: timestamppb.New(row.CreateTime), ExpireAction: airlockv1.Sandbox_DELETE, WakeOnUse: &row.WakeOnUse,
		IdlePause: duration(row.IdlePauseMillis), IdleSuspend: duration(row.IdleSuspendMillis),
		CheckpointInterval: duration(row.CheckpointMillis), CheckpointsKept: row.CheckpointsKept,
		FromSnapshot: row.FromSnapshot, ParentId: row.ParentID, Problem: decodeProblem(row.Problem), PublicPorts: row.PublicPorts,
	}
	if row.ExpireSuspends {
		sb.ExpireAction = airlockv1.Sandbox_SUSPEND
	}
	if row.State == lifecycle.Suspended {
		sb.Worker = ""
	}
	sb.RecoveredFrom, sb.ExpireTime = timestamp(row.RecoveredFrom), timestamp(row.ExpireTime)
	if row.State == db.SandboxStateFailed {
		sb.Failure = &airlockv1.Failure{Reason: row.FailureReason, Console: row.FailureConsole}
	}
	sb.Egress = &airlockv1.EgressPolicy{Allow: row.AllowRules, Deny: row.DenyRules}
	return sb, errors.Join(json.Unmarshal(row.Labels, &sb.Labels), json.Unmarshal(row.Secrets, &sb.Secrets))
}

func (s *scheduler) GetSandbox(ctx context.Context, req *airlockv1.GetSandboxRequest) (*airlockv1.Sandbox, error) {
	row, err := find(ctx, req.Id, s.db.SandboxGet)
	if err != nil {
		return nil, err
	}
	return toProto(row)
}

func (s *scheduler) DeleteSandbox(ctx context.Context, req *airlockv1.DeleteSandboxRequest) (*emptypb.Empty, error) {
	resp := new(emptypb.Empty)
	err := s.mutate(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		row, err := findAndLock(ctx, q, req.Id)
		if err != nil || row.State == lifecycle.Deleting {
			return &emptypb.Empty{}, err
		}
		c := newChange(q, row)
		return &emptypb.Empty{}, cmp.Or(c.apply(ctx, lifecycle.Delete, nil), c.save(ctx))
	})
	if err != nil {
		return nil, err
	}
	row, err := find(ctx, req.Id, s.db.SandboxGet)
	if apierr.NoSandbox.Has(err) {
		return resp, nil
	}
	if err == nil {
		_, err = s.drive(ctx, row).await(ctx)
	}
	return resp, err
}
