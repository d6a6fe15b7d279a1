package scheduler

import (
	"context"
	"fmt"
	"math"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

func (s *scheduler) AppendAudit(ctx context.Context, req *fleetv1.AppendAuditRequest) (*fleetv1.AppendAuditResponse, error) {
	var p db.AuditAppendParams
	for _, item := range req.Entries {
		e := item.Entry
		p.Sequences, p.Gateways, p.Times = append(p.Sequences, item.Sequence), append(p.Gateways, item.Gateway), append(p.Times, e.GetTime().AsTime())
		p.Tenants, p.Keys, p.Methods = append(p.Tenants, e.GetTenant()), append(p.Keys, e.GetKeyId()), append(p.Methods, e.GetMethod())
		p.Targets, p.Outcomes, p.Traces = append(p.Targets, storable(e.GetTarget())), append(p.Outcomes, e.GetOutcome()), append(p.Traces, e.GetTraceId())
	}
	return &fleetv1.AppendAuditResponse{}, s.db.AuditAppend(ctx, p)
}

func (s *scheduler) ListAuditLog(ctx context.Context, req *airlockv1.ListAuditLogRequest) (*airlockv1.ListAuditLogResponse, error) {
	size := pageSize(req.PageSize)
	p := db.AuditListParams{Before: math.MaxInt64, TenantID: req.Tenant, KeyID: req.KeyId, Target: req.Target, PageSize: size + 1}
	if p.ForOperator = rpcmeta.Get(ctx, rpcmeta.Operator) != ""; req.Tenant == ownTenant || req.Tenant == "" && !p.ForOperator {
		p.TenantID = rpcmeta.Get(ctx, rpcmeta.Tenant)
	}
	if err := checkOwn(ctx, p.TenantID); err != nil {
		return nil, err
	}
	if _, err := fmt.Sscanf(req.PageToken, "%d-%d", &p.Before, &p.BeforeGateway); err != nil && req.PageToken != "" {
		return nil, errPageToken(req.PageToken)
	}
	rows, err := s.db.AuditList(ctx, p)
	resp := new(airlockv1.ListAuditLogResponse)
	if len(rows) > int(size) {
		rows, resp.NextPageToken = rows[:size], fmt.Sprintf("%d-%d", rows[size-1].Sequence, rows[size-1].Gateway)
	}
	for _, row := range rows {
		resp.Entries = append(resp.Entries, &airlockv1.AuditEntry{
			Time: timestamppb.New(row.Time), Tenant: row.TenantID, KeyId: row.KeyID, Method: row.Method, Target: row.Target, Outcome: row.Outcome, TraceId: row.TraceID,
		})
	}
	return resp, err
}
