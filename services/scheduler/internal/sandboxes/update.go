package sandboxes

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

const updatable = "labels, ttl, expire_time, expire_action, wake_on_use, idle_pause, idle_suspend, " +
	"checkpoint_interval, checkpoints_kept, public_ports, egress and secrets"

// editor changes sandboxes' settings.
type editor struct {
	db       *database.DB
	driver   *Driver
	enforcer *Enforcer
}

func (e *editor) UpdateSandbox(ctx context.Context, req *airlockv1.UpdateSandboxRequest) (*airlockv1.Sandbox, error) {
	resp := new(airlockv1.Sandbox)
	err := e.db.Once(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		return answer(updateSettings(ctx, q, req))
	})
	if err != nil {
		return nil, err
	}
	tenant := tenantOf(ctx)
	paths := req.UpdateMask.GetPaths()
	if slices.ContainsFunc(paths, changesPolicy) {
		return resp, e.enforcer.enforce(ctx, tenant, req.Id)
	}
	if slices.ContainsFunc(paths, changesDeadline) {
		e.driver.runOnce(ctx, "deadline", fleet.Placement{SandboxID: req.Id}, 0, func(ctx context.Context) (db.Sandbox, error) {
			return db.Sandbox{}, e.enforcer.enforce(ctx, tenant, req.Id)
		})
	}
	return resp, nil
}

func updateSettings(ctx context.Context, q *db.Queries, req *airlockv1.UpdateSandboxRequest) (db.Sandbox, error) {
	row, err := FindAndLock(ctx, q, req.Id)
	if err != nil {
		return row, err
	}
	if row.State == lifecycle.Deleting {
		return row, unusable(row)
	}
	paths := req.UpdateMask.GetPaths()
	if len(paths) == 0 {
		return row, apierr.Invalid.New("update_mask: name what to change, from %s", updatable)
	}
	if slices.Contains(paths, "secrets") {
		if err := CheckSecrets(ctx, q, row.TenantID, req.Sandbox.Secrets); err != nil {
			return row, err
		}
	}
	update := settingsOf(row)
	for _, path := range paths {
		if err := setField(&update, req.Sandbox, path); err != nil {
			return row, err
		}
	}
	if slices.ContainsFunc(paths, changesPolicy) || slices.ContainsFunc(paths, changesDeadline) {
		// By the clock, so that not even an old backup of the record uses one twice.
		update.PolicyVersion = max(update.PolicyVersion+1, time.Now().UnixMicro())
	}
	// Gateways remember a public port as they do a key.
	if len(row.PublicPorts) > 0 && !slices.Equal(row.PublicPorts, update.PublicPorts) {
		if err := q.KeyEpochAdvance(ctx); err != nil {
			return row, err
		}
	}
	return q.SandboxUpdate(ctx, update)
}

func settingsOf(row db.Sandbox) db.SandboxUpdateParams {
	return db.SandboxUpdateParams{
		ID:                row.ID,
		Labels:            row.Labels,
		ExpireTime:        row.ExpireTime,
		ExpireSuspends:    row.ExpireSuspends,
		WakeOnUse:         row.WakeOnUse,
		AllowRules:        row.AllowRules,
		DenyRules:         row.DenyRules,
		Secrets:           row.Secrets,
		PolicyVersion:     row.PolicyVersion,
		PublicPorts:       row.PublicPorts,
		IdlePauseMillis:   row.IdlePauseMillis,
		IdleSuspendMillis: row.IdleSuspendMillis,
		CheckpointMillis:  row.CheckpointMillis,
		CheckpointsKept:   row.CheckpointsKept,
	}
}

// changesDeadline counts as a new policy, so that the worker can tell a record from
// a backup that its deadline is out of date.
func changesDeadline(path string) bool { return path == "ttl" || strings.HasPrefix(path, "expire_") }

func changesPolicy(path string) bool {
	return path == "secrets" || path == "checkpoint_interval" || strings.HasPrefix(path, "egress")
}

// setField takes one path of an update's mask from sb.
func setField(update *db.SandboxUpdateParams, sb *airlockv1.Sandbox, path string) (err error) {
	switch path {
	case "secrets":
		update.Secrets = encodeMap(sb.Secrets)
	case "egress":
		update.AllowRules, update.DenyRules, err = NormalizeRules(sb.Egress)
	case "egress.allow":
		update.AllowRules, _, err = NormalizeRules(sb.Egress)
	case "egress.deny":
		_, update.DenyRules, err = NormalizeRules(sb.Egress)
	case "labels":
		update.Labels = encodeMap(sb.Labels)
	case "public_ports":
		update.PublicPorts, err = checkPorts(sb.PublicPorts)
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
		update.CheckpointMillis, err = checkpointMillis(sb.CheckpointInterval)
	case "ttl", "expire_time":
		update.ExpireTime, err = deadlineOf(sb)
	default:
		err = apierr.Invalid.New("update_mask: %q cannot be changed; %s can", path, updatable)
	}
	return err
}

func deadlineOf(sb *airlockv1.Sandbox) (*time.Time, error) {
	now := time.Now()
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
