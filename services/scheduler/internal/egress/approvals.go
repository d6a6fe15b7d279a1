package egress

import (
	"context"
	"errors"
	"strings"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/paging"
	"github.com/airlock/airlock/services/scheduler/internal/sandboxes"
)

// Approvals is the API's ApprovalService.
type Approvals struct {
	airlockv1.UnsafeApprovalServiceServer
	DB       *database.DB
	Enforcer *sandboxes.Enforcer
}

func stateOf(stored string) airlockv1.Approval_State {
	return airlockv1.Approval_State(airlockv1.Approval_State_value[strings.ToUpper(stored)])
}

func describeApproval(row db.Approval) *airlockv1.Approval {
	return &airlockv1.Approval{
		Id:         row.ID,
		SandboxId:  row.SandboxID,
		State:      stateOf(row.State),
		Protocol:   row.Protocol,
		Host:       row.Host,
		Port:       row.Port,
		Method:     row.Method,
		Path:       row.Path,
		Rule:       row.Rule,
		CreateTime: timestamppb.New(row.CreateTime),
		ExpireTime: timestamppb.New(row.ExpireTime),
	}
}

// ListApprovals implements the API's call.
func (a *Approvals) ListApprovals(
	ctx context.Context, req *airlockv1.ListApprovalsRequest,
) (*airlockv1.ListApprovalsResponse, error) {
	after, err := paging.ParseToken(req.PageToken)
	if err != nil {
		return nil, err
	}
	if req.SandboxId != "" {
		if _, err := sandboxes.Find(ctx, a.DB.Queries, req.SandboxId); err != nil {
			return nil, err
		}
	}
	size := paging.Size(req.PageSize)
	rows, err := a.DB.ApprovalListPending(ctx, db.ApprovalListPendingParams{
		TenantID: tenantOf(ctx), SandboxID: req.SandboxId, After: after, PageSize: size + 1,
	})
	if err != nil {
		return nil, err
	}
	resp := new(airlockv1.ListApprovalsResponse)
	rows, resp.NextPageToken = paging.Cut(rows, size, func(last db.Approval) string { return paging.Token(last.Seq) })
	for _, row := range rows {
		resp.Approvals = append(resp.Approvals, describeApproval(row))
	}
	return resp, nil
}

// ApproveEgress implements the API's call.
func (a *Approvals) ApproveEgress(ctx context.Context, req *airlockv1.ApproveEgressRequest) (*airlockv1.Approval, error) {
	resp := new(airlockv1.Approval)
	err := a.DB.Once(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		approval, err := decide(ctx, q, req.Id, airlockv1.Approval_APPROVED)
		switch {
		case err != nil:
			return nil, err
		case !req.Always:
			return approval, checkDecided(approval, airlockv1.Approval_APPROVED)
		case approval.State == airlockv1.Approval_REJECTED:
			return nil, checkDecided(approval, airlockv1.Approval_APPROVED)
		}
		_, err = sandboxes.EditRules(ctx, q, approval.SandboxId, func(rules *airlockv1.EgressPolicy) error {
			rules.Allow = withRules(rules.Allow, approval.Rule)
			return nil
		})
		return approval, err
	})
	if err != nil || !req.Always {
		return resp, err
	}
	return resp, a.Enforcer.Enforce(ctx, tenantOf(ctx), resp.SandboxId)
}

// RejectEgress implements the API's call.
func (a *Approvals) RejectEgress(ctx context.Context, req *airlockv1.RejectEgressRequest) (*airlockv1.Approval, error) {
	resp := new(airlockv1.Approval)
	return resp, a.DB.Once(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		approval, err := decide(ctx, q, req.Id, airlockv1.Approval_REJECTED)
		if err != nil {
			return nil, err
		}
		return approval, checkDecided(approval, airlockv1.Approval_REJECTED)
	})
}

// decide gives a request that is still waiting a state, and returns any other as it is.
func decide(ctx context.Context, q *db.Queries, id string, state airlockv1.Approval_State) (*airlockv1.Approval, error) {
	row, err := q.ApprovalLock(ctx, db.ApprovalLockParams{ID: id, TenantID: tenantOf(ctx)})
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, apierr.NoApproval.New("there is no request %q; `airlock egress pending` lists those that wait", id)
	}
	if err != nil {
		return nil, err
	}
	approval := describeApproval(row.Approval)
	switch {
	case approval.State != airlockv1.Approval_PENDING:
		return approval, nil
	case row.Expired:
		approval.State = airlockv1.Approval_WITHDRAWN
		return approval, nil
	}
	approval.State = state
	return approval, q.ApprovalDecide(ctx, db.ApprovalDecideParams{ID: id, State: strings.ToLower(state.String())})
}

func checkDecided(approval *airlockv1.Approval, wanted airlockv1.Approval_State) error {
	switch approval.State {
	case wanted:
		return nil
	case airlockv1.Approval_WITHDRAWN:
		return apierr.WrongState.New(
			"request %s waits no longer; to allow %s from now on, approve it with --always", approval.Id, approval.Rule)
	default:
		return apierr.WrongState.New("request %s has been %s already", approval.Id, strings.ToLower(approval.State.String()))
	}
}
