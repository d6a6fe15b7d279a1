package sandboxes

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

const updatable = "name, labels, env, auto_restart, ttl, expire_time, expire_action, expire_disk_only, " +
	"wake_on_use, idle_pause, idle_suspend, checkpoint_interval, checkpoints_kept, public_ports, ask, egress and secrets"

// These are how many secrets and variables a sandbox can have, as in sandbox.proto.
const (
	maxAttached  = 32
	maxVariables = 1024
)

// editor changes sandboxes' settings.
type editor struct {
	db       *database.DB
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
		return resp, e.enforcer.Enforce(ctx, tenant, req.Id)
	}
	if slices.ContainsFunc(paths, changesDeadline) {
		e.enforcer.announceDeadline(ctx, tenant, req.Id)
	}
	return resp, nil
}

func updateSettings(ctx context.Context, q *db.Queries, req *airlockv1.UpdateSandboxRequest) (db.Sandbox, error) {
	paths := req.UpdateMask.GetPaths()
	var missing []string
	if slices.Contains(paths, "secrets") {
		// Secrets are locked before sandboxes, as in a change of one.
		names := slices.Sorted(maps.Values(req.Sandbox.Secrets))
		locked, err := q.SecretLockNamed(ctx, db.SecretLockNamedParams{TenantID: tenantOf(ctx), Names: names})
		if err != nil {
			return db.Sandbox{}, err
		}
		missing = slices.DeleteFunc(names, func(name string) bool { return slices.Contains(locked, name) })
	}
	if slices.ContainsFunc(paths, changesRules) {
		if err := q.TenantShareRules(ctx, tenantOf(ctx)); err != nil {
			return db.Sandbox{}, err
		}
	}
	row, err := FindAndLock(ctx, q, req.Id)
	if err != nil {
		return row, err
	}
	if len(req.IfState) > 0 && !slices.Contains(req.IfState, describeState(row.State)) {
		return row, apierr.WrongState.New("sandbox %s is %s", row.ID, row.State)
	}
	if row.State == lifecycle.Deleting {
		return row, unusable(row)
	}
	if len(paths) == 0 {
		return row, apierr.Invalid.New("update_mask: name what to change, from %s", updatable)
	}
	update := settingsOf(row)
	for _, path := range paths {
		if err := setField(&update, req, path); err != nil {
			return row, err
		}
	}
	if err := checkRuleCount(update.AllowRules, update.DenyRules); err != nil {
		return row, err
	}
	// It may exist by now, but to lock it after the sandbox could deadlock.
	if len(missing) > 0 {
		return row, errNoSecret(missing[0])
	}
	if slices.ContainsFunc(paths, changesPolicy) || slices.ContainsFunc(paths, changesDeadline) {
		update.PolicyVersion = nextPolicyVersion(update.PolicyVersion)
	}
	// Gateways remember a public port as they do a key.
	if len(row.PublicPorts) > 0 && !slices.Equal(row.PublicPorts, update.PublicPorts) {
		if err := q.KeyEpochAdvance(ctx, db.KeyEpochAdvanceParams{SandboxID: row.ID}); err != nil {
			return row, err
		}
	}
	row, err = q.SandboxUpdate(ctx, update)
	return row, explainTakenName(explainMissingProfile(explainMissingSecret(err)), update.Name)
}

func settingsOf(row db.Sandbox) db.SandboxUpdateParams {
	return db.SandboxUpdateParams{
		ID:                row.ID,
		Name:              row.Name,
		Labels:            row.Labels,
		Env:               row.Env,
		AutoRestart:       row.AutoRestart,
		Ask:               row.Ask,
		RestartDueTime:    row.RestartDueTime,
		ExpireTime:        row.ExpireTime,
		HeldExpireTime:    row.HeldExpireTime,
		MinTtlMillis:      row.MinTtlMillis,
		ExpireSuspends:    row.ExpireSuspends,
		ExpireDiskOnly:    row.ExpireDiskOnly,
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
	return path == "secrets" || path == "env" || path == "checkpoint_interval" || path == "ask" || changesRules(path)
}

func changesRules(path string) bool { return strings.HasPrefix(path, "egress") }

// setField takes one path of an update's mask from the request.
func setField(update *db.SandboxUpdateParams, req *airlockv1.UpdateSandboxRequest, path string) (err error) {
	sb := req.Sandbox
	switch path {
	case "secrets":
		update.Secrets, err = replaceSecrets(update.Secrets, sb.Secrets, req.SecretsPrefix)
	case "egress":
		update.AllowRules, update.DenyRules, err = NormalizeRules(sb.Egress)
	case "egress.allow":
		update.AllowRules, _, err = NormalizeRules(sb.Egress)
	case "egress.deny":
		_, update.DenyRules, err = NormalizeRules(sb.Egress)
	case "ask":
		update.Ask = sb.Ask
	case "labels":
		update.Labels, err = changeLabels(update.Labels, req)
	case "env":
		update.Env, err = changeEnv(update.Env, update.Secrets, req)
	case "name":
		update.Name, err = sb.Name, checkName(sb.Name)
	case "auto_restart":
		update.AutoRestart = sb.AutoRestart
		if !sb.AutoRestart {
			update.RestartDueTime = nil
		}
	case "public_ports":
		update.PublicPorts, err = checkPorts(sb.PublicPorts)
	case "wake_on_use":
		update.WakeOnUse = sb.WakeOnUse == nil || *sb.WakeOnUse
	case "expire_action":
		update.ExpireSuspends = sb.ExpireAction == airlockv1.Sandbox_SUSPEND
	case "expire_disk_only":
		update.ExpireDiskOnly = sb.ExpireDiskOnly
	case "idle_pause":
		update.IdlePauseMillis = millis(sb.IdlePause, defaultIdlePause)
	case "idle_suspend":
		update.IdleSuspendMillis = millis(sb.IdleSuspend, defaultIdleSuspend)
	case "checkpoints_kept":
		update.CheckpointsKept = cmp.Or(sb.CheckpointsKept, defaultCheckpointsKept)
	case "checkpoint_interval":
		update.CheckpointMillis, err = checkpointMillis(sb.CheckpointInterval)
	case "ttl", "expire_time":
		// This comes after any suspend or resume that is under way, so it has the last word.
		update.HeldExpireTime = nil
		update.MinTtlMillis = 0
		update.ExpireTime, err = deadlineOf(sb)
	default:
		err = apierr.Invalid.New("update_mask: %q cannot be changed; %s can", path, updatable)
	}
	return err
}

func changeLabels(stored []byte, req *airlockv1.UpdateSandboxRequest) ([]byte, error) {
	if !req.MergeLabels {
		return encodeMap(req.Sandbox.Labels), nil
	}
	labels, err := mergeMap(stored, req.Sandbox.Labels, req.RemoveLabels)
	if err != nil {
		return nil, err
	}
	if len(labels) > maxLabels {
		return nil, apierr.Invalid.New("labels: with those that it keeps, the sandbox would have over %d", maxLabels)
	}
	return encodeMap(labels), nil
}

func changeEnv(stored, storedSecrets []byte, req *airlockv1.UpdateSandboxRequest) ([]byte, error) {
	secrets, err := mergeMap(storedSecrets, nil, nil)
	if err != nil {
		return nil, err
	}
	for variable := range req.Sandbox.Env {
		if secrets[variable] != "" {
			return nil, apierr.Invalid.New("env: the variable %q holds a secret; detach that first", variable)
		}
	}
	env, err := mergeMap(stored, req.Sandbox.Env, req.RemoveEnv)
	if err != nil {
		return nil, err
	}
	if len(env) > maxVariables {
		return nil, apierr.Invalid.New("env: with those that it keeps, the sandbox would have over %d", maxVariables)
	}
	if _, err := rawtext.DecodeEnv(env); err != nil {
		return nil, apierr.Invalid.New("env: %v", err)
	}
	return encodeMap(env), nil
}

func mergeMap(stored []byte, set map[string]string, remove []string) (map[string]string, error) {
	merged := map[string]string{}
	if err := json.Unmarshal(stored, &merged); err != nil {
		return nil, err
	}
	for _, key := range remove {
		delete(merged, key)
	}
	maps.Copy(merged, set)
	return merged, nil
}

// replaceSecrets puts the given variables in place of those that start with prefix.
func replaceSecrets(stored []byte, given map[string]string, prefix string) ([]byte, error) {
	secrets := map[string]string{}
	if err := json.Unmarshal(stored, &secrets); err != nil {
		return nil, err
	}
	maps.DeleteFunc(secrets, func(variable, _ string) bool { return strings.HasPrefix(variable, prefix) })
	for variable, name := range given {
		if !strings.HasPrefix(variable, prefix) {
			return nil, apierr.Invalid.New("secrets: %q does not start with secrets_prefix, %q", variable, prefix)
		}
		secrets[variable] = name
	}
	if len(secrets) > maxAttached {
		return nil, apierr.Invalid.New("secrets: with those that it keeps, the sandbox would have over %d", maxAttached)
	}
	return encodeMap(secrets), nil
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
