package scheduler

import (
	"context"
	"encoding/json"
	"errors"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/db"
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

func toProto(row db.Sandbox) (*airlockv1.Sandbox, error) {
	sb := &airlockv1.Sandbox{
		Id: row.ID, State: airlockv1.Sandbox_State(airlockv1.Sandbox_State_value[strings.ToUpper(string(row.State))]),
		Template: row.Template, TemplateDigest: row.TemplateDigest, Cpus: row.Cpus, MemoryMib: row.MemoryMib, DiskMib: row.DiskMib,
		Worker: row.Worker, Vmm: row.Vmm, Emulated: row.Emulated, PoolHit: row.PoolHit,
		CreateTime: timestamppb.New(row.CreateTime), ExpireAction: airlockv1.Sandbox_DELETE, WakeOnUse: &row.WakeOnUse,
	}
	if row.ExpireTime != nil {
		sb.ExpireTime = timestamppb.New(*row.ExpireTime)
	}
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

func (s *scheduler) UpdateSandbox(ctx context.Context, req *airlockv1.UpdateSandboxRequest) (*airlockv1.Sandbox, error) {
	resp := new(airlockv1.Sandbox)
	err := s.mutate(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		row, err := findAndLock(ctx, q, req.Id)
		if err != nil {
			return nil, err
		}
		if row.State == db.SandboxStateDeleting {
			return nil, apierr.NotRunning.New("sandbox %s is being deleted", row.ID)
		}
		update := db.SandboxUpdateParams{ID: row.ID, Labels: row.Labels, ExpireTime: row.ExpireTime, WakeOnUse: row.WakeOnUse,
			AllowRules: row.AllowRules, DenyRules: row.DenyRules, Secrets: row.Secrets, PolicyVersion: row.PolicyVersion}
		if slices.Contains(req.UpdateMask.GetPaths(), "secrets") {
			if err := checkSecrets(ctx, q, row.TenantID, req.Sandbox.Secrets); err != nil {
				return nil, err
			}
		}
		if err := applyMask(&update, req.Sandbox, req.UpdateMask.GetPaths(), time.Now()); err != nil {
			return nil, err
		}
		if row, err = q.SandboxUpdate(ctx, update); err != nil {
			return nil, err
		}
		return toProto(row)
	})
	if err == nil && slices.ContainsFunc(req.UpdateMask.GetPaths(), changesPolicy) {
		err = s.enforce(ctx, rpcmeta.Get(ctx, rpcmeta.Tenant), req.Id)
	}
	return resp, err
}

func changesPolicy(path string) bool { return path == "secrets" || strings.HasPrefix(path, "egress") }

func applyMask(update *db.SandboxUpdateParams, sb *airlockv1.Sandbox, paths []string, now time.Time) error {
	const updatable = "labels, ttl, expire_time, expire_action, wake_on_use, egress and secrets"
	if len(paths) == 0 {
		return apierr.Invalid.New("update_mask: name what to change, from %s", updatable)
	}
	for _, path := range paths {
		if changesPolicy(path) {
			update.PolicyVersion++
		}
		switch path {
		case "secrets":
			update.Secrets = encodeMap(sb.Secrets)
		case "egress", "egress.allow", "egress.deny":
			allow, deny, err := spellRules(sb.Egress)
			if err != nil {
				return err
			}
			if path != "egress.deny" {
				update.AllowRules = allow
			}
			if path != "egress.allow" {
				update.DenyRules = deny
			}
		case "labels":
			update.Labels = encodeMap(sb.Labels)
		case "wake_on_use":
			update.WakeOnUse = sb.WakeOnUse == nil || *sb.WakeOnUse
		case "expire_action":
			if err := checkExpireAction(sb.ExpireAction); err != nil {
				return err
			}
		case "ttl", "expire_time":
			var err error
			if update.ExpireTime, err = deadlineOf(sb, now); err != nil {
				return err
			}
		default:
			return apierr.Invalid.New("update_mask: %q cannot be changed; %s can", path, updatable)
		}
	}
	return nil
}

func deadlineOf(sb *airlockv1.Sandbox, now time.Time) (*time.Time, error) {
	switch {
	case sb.Ttl != nil && sb.ExpireTime != nil:
		return nil, apierr.Invalid.New("give ttl or expire_time, not both")
	case sb.Ttl != nil:
		return new(now.Add(sb.Ttl.AsDuration())), nil
	case sb.ExpireTime == nil:
		return nil, nil
	case !sb.ExpireTime.IsValid() || sb.ExpireTime.AsTime().Before(now):
		return nil, apierr.Invalid.New("expire_time must be in the future; to end the sandbox now, delete it")
	default:
		return new(sb.ExpireTime.AsTime()), nil
	}
}

func (s *scheduler) DeleteSandbox(ctx context.Context, req *airlockv1.DeleteSandboxRequest) (*emptypb.Empty, error) {
	resp := new(emptypb.Empty)
	err := s.mutate(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		row, err := findAndLock(ctx, q, req.Id)
		if err == nil {
			_, err = q.SandboxMarkDeleting(ctx, db.SandboxMarkDeletingParams{ID: row.ID, TenantID: row.TenantID})
		}
		return &emptypb.Empty{}, err
	})
	if err != nil {
		return nil, err
	}
	row, err := find(ctx, req.Id, s.db.SandboxGet)
	if apierr.NoSandbox.Has(err) {
		return resp, nil
	}
	if err == nil {
		_, err = await(ctx, s.destroySandbox(stayOf(row)))
	}
	return resp, err
}
