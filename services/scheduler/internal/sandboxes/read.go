package sandboxes

import (
	"cmp"
	"context"
	"encoding/json"
	"math"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
	"github.com/airlock/airlock/services/scheduler/internal/paging"
	"github.com/airlock/airlock/services/scheduler/internal/volumes"
)

// reader answers the calls that only read sandboxes.
type reader struct{ db *database.DB }

func (r *reader) GetSandbox(ctx context.Context, req *airlockv1.GetSandboxRequest) (*airlockv1.Sandbox, error) {
	return answer(Find(ctx, r.db.Queries, req.Id))
}

func (r *reader) ListSandboxes(
	ctx context.Context, req *airlockv1.ListSandboxesRequest,
) (*airlockv1.ListSandboxesResponse, error) {
	size := paging.Size(req.PageSize)
	p, err := listParams(req)
	if err != nil {
		return nil, err
	}
	p.TenantID = tenantOf(ctx)
	p.PageSize = size + 1
	rows, err := r.db.SandboxList(ctx, p)
	if err != nil {
		return nil, err
	}
	resp := new(airlockv1.ListSandboxesResponse)
	pageBytes := 0
	for i, row := range rows {
		if i == int(size) || pageBytes > paging.MaxBytes {
			resp.NextPageToken = paging.Token(rows[i-1].Seq)
			break
		}
		sb, err := describe(db.Sandbox(row))
		if err != nil {
			return nil, err
		}
		resp.Sandboxes = append(resp.Sandboxes, sb)
		pageBytes += proto.Size(sb)
	}
	return resp, nil
}

func listParams(req *airlockv1.ListSandboxesRequest) (p db.SandboxListParams, err error) {
	p = db.SandboxListParams{
		IDPrefix: req.IdPrefix, Search: req.Search, NewestFirst: req.NewestFirst,
		Labels: []string{}, States: []string{},
	}
	if p.After, err = paging.ParseToken(req.PageToken); err != nil {
		return p, err
	}
	if p.NewestFirst && p.After == 0 {
		p.After = math.MaxInt64
	}
	for _, label := range req.Label {
		key, value, ok := strings.Cut(label, "=")
		if !ok || strings.Contains(label, "\x00") {
			return p, apierr.Invalid.New("label: write %q as KEY=VALUE", label)
		}
		p.Labels = append(p.Labels, string(encodeMap(map[string]string{key: value})))
	}
	for _, state := range req.State {
		p.States = append(p.States, strings.ToLower(state.String()))
	}
	return p, nil
}

// answer turns the outcome of a change into that of a call.
func answer(row db.Sandbox, err error) (*airlockv1.Sandbox, error) {
	if err != nil {
		return nil, err
	}
	return describe(row)
}

func describeState(state lifecycle.State) airlockv1.Sandbox_State {
	return airlockv1.Sandbox_State(airlockv1.Sandbox_State_value[strings.ToUpper(string(state))])
}

func describe(row db.Sandbox) (*airlockv1.Sandbox, error) {
	sb := &airlockv1.Sandbox{
		Id:                 row.ID,
		State:              describeState(row.State),
		Template:           row.Template,
		TemplateDigest:     row.TemplateDigest,
		Cpus:               row.Cpus,
		MemoryMib:          row.MemoryMib,
		DiskMib:            row.DiskMib,
		Worker:             row.Worker,
		Vmm:                row.Vmm,
		Emulated:           row.Emulated,
		PoolHit:            row.PoolHit,
		CreateTime:         timestamppb.New(row.CreateTime),
		ExpireTime:         database.Timestamp(cmp.Or(row.ExpireTime, row.HeldExpireTime)),
		ExpireDiskOnly:     row.ExpireDiskOnly,
		DiskOnly:           row.DiskOnly,
		ExpireAction:       airlockv1.Sandbox_DELETE,
		WakeOnUse:          &row.WakeOnUse,
		IdlePause:          duration(row.IdlePauseMillis),
		IdleSuspend:        duration(row.IdleSuspendMillis),
		CheckpointInterval: duration(row.CheckpointMillis),
		CheckpointsKept:    row.CheckpointsKept,
		RecoveredFrom:      database.Timestamp(row.RecoveredFrom),
		FromSnapshot:       row.FromSnapshot,
		ParentId:           row.ParentID,
		Ancestors:          sandboxAncestors(row),
		Problem:            decodeProblem(row.Problem),
		PublicPorts:        row.PublicPorts,
		Name:               row.Name,
		AutoRestart:        row.AutoRestart,
		Ask:                row.Ask,
		Volumes:            volumes.Decode(row.Mounts).Describe(),
		Egress:             &airlockv1.EgressPolicy{Allow: row.AllowRules, Deny: row.DenyRules},
	}
	if row.ExpireSuspends {
		sb.ExpireAction = airlockv1.Sandbox_SUSPEND
	}
	if row.State == lifecycle.Suspended {
		sb.Worker = ""
	}
	if row.State == lifecycle.Failed {
		sb.Failure = &airlockv1.Failure{Reason: row.FailureReason, Console: row.FailureConsole}
	}
	if err := json.Unmarshal(row.Labels, &sb.Labels); err != nil {
		return nil, err
	}
	return sb, json.Unmarshal(row.Secrets, &sb.Secrets)
}
