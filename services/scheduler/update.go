package scheduler

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

func (s *scheduler) UpdateSandbox(ctx context.Context, req *airlockv1.UpdateSandboxRequest) (*airlockv1.Sandbox, error) {
	resp := new(airlockv1.Sandbox)
	err := s.mutate(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		row, err := findAndLock(ctx, q, req.Id)
		if err != nil {
			return nil, err
		}
		if row.State == db.SandboxStateDeleting {
			return nil, unusable(row)
		}
		update := db.SandboxUpdateParams{
			ID: row.ID, Labels: row.Labels, ExpireTime: row.ExpireTime, ExpireSuspends: row.ExpireSuspends, WakeOnUse: row.WakeOnUse,
			AllowRules: row.AllowRules, DenyRules: row.DenyRules, Secrets: row.Secrets, PolicyVersion: row.PolicyVersion, PublicPorts: row.PublicPorts,
			IdlePauseMillis: row.IdlePauseMillis, IdleSuspendMillis: row.IdleSuspendMillis, CheckpointMillis: row.CheckpointMillis, CheckpointsKept: row.CheckpointsKept,
		}
		if slices.Contains(req.UpdateMask.GetPaths(), "secrets") {
			if err := checkSecrets(ctx, q, row.TenantID, req.Sandbox.Secrets); err != nil {
				return nil, err
			}
		}
		if err := applyMask(&update, req.Sandbox, req.UpdateMask.GetPaths(), time.Now()); err != nil {
			return nil, err
		}
		// Gateways remember a public port as they do a key.
		if len(row.PublicPorts) > 0 && !slices.Equal(row.PublicPorts, update.PublicPorts) {
			if err := q.KeyEpochAdvance(ctx); err != nil {
				return nil, err
			}
		}
		if row, err = q.SandboxUpdate(ctx, update); err != nil {
			return nil, err
		}
		return toProto(row)
	})
	if err == nil && slices.ContainsFunc(req.UpdateMask.GetPaths(), changesPolicy) {
		err = s.enforce(ctx, rpcmeta.Get(ctx, rpcmeta.Tenant), req.Id)
	} else if err == nil && slices.ContainsFunc(req.UpdateMask.GetPaths(), changesDeadline) {
		tenant := rpcmeta.Get(ctx, rpcmeta.Tenant)
		s.once(ctx, "deadline", stay{id: req.Id}, 0, func(ctx context.Context) (db.Sandbox, error) { return db.Sandbox{}, s.enforce(ctx, tenant, req.Id) })
	}
	return resp, err
}

// changesDeadline counts as a new policy, so that the worker can tell a record from
// a backup that its deadline is out of date.
func changesDeadline(path string) bool { return path == "ttl" || strings.HasPrefix(path, "expire_") }

func changesPolicy(path string) bool {
	return path == "secrets" || path == "checkpoint_interval" || strings.HasPrefix(path, "egress")
}

func applyMask(update *db.SandboxUpdateParams, sb *airlockv1.Sandbox, paths []string, now time.Time) error {
	const updatable = "labels, ttl, expire_time, expire_action, wake_on_use, idle_pause, idle_suspend, checkpoint_interval, checkpoints_kept, public_ports, egress and secrets"
	if len(paths) == 0 {
		return apierr.Invalid.New("update_mask: name what to change, from %s", updatable)
	}
	for _, path := range paths {
		if changesPolicy(path) || changesDeadline(path) {
			// By the clock, so that not even an old backup of the record uses one twice.
			update.PolicyVersion = max(update.PolicyVersion+1, now.UnixMicro())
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
		case "public_ports":
			var err error
			if update.PublicPorts, err = checkPorts(sb.PublicPorts); err != nil {
				return err
			}
		case "wake_on_use":
			update.WakeOnUse = sb.WakeOnUse == nil || *sb.WakeOnUse
		case "expire_action":
			update.ExpireSuspends = sb.ExpireAction == airlockv1.Sandbox_SUSPEND
		case "idle_pause":
			update.IdlePauseMillis = millis(sb.IdlePause, defaultIdlePause)
		case "idle_suspend":
			update.IdleSuspendMillis = millis(sb.IdleSuspend, defaultIdleSuspend)
		case "checkpoints_kept":
			update.CheckpointsKept = cmp.Or(sb.CheckpointsKept, defaultCheckpointsKept)
		case "checkpoint_interval":
			var err error
			if update.CheckpointMillis, err = checkpointMillis(sb.CheckpointInterval); err != nil {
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
