// Package logs stores and lists the audit log and sandboxes' egress logs.
package logs

import (
	"context"
	"fmt"
	"math"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/paging"
	"github.com/airlock/airlock/services/scheduler/internal/tenants"
)

// refuseForGood tells a sender that repeating these entries is of no use.
func refuseForGood(err error) error {
	if database.IsBadData(err) {
		return apierr.Invalid.New("an entry can never be stored: %v", err)
	}
	return err
}

// Audit is the API's AuditService, and takes gateways' entries.
type Audit struct {
	airlockv1.UnsafeAuditServiceServer
	DB *database.DB
}

// AppendAudit implements the gateways' call.
func (a *Audit) AppendAudit(
	ctx context.Context, req *fleetv1.AppendAuditRequest,
) (*fleetv1.AppendAuditResponse, error) {
	var p db.AuditAppendParams
	for _, item := range req.Entries {
		p.Sequences = append(p.Sequences, item.Sequence)
		p.Gateways = append(p.Gateways, item.Gateway)
		p.Times = append(p.Times, item.Entry.GetTime().AsTime())
		p.Tenants = append(p.Tenants, item.Entry.GetTenant())
		p.Keys = append(p.Keys, item.Entry.GetKeyId())
		p.Methods = append(p.Methods, item.Entry.GetMethod())
		p.Targets = append(p.Targets, database.Storable(item.Entry.GetTarget()))
		p.Outcomes = append(p.Outcomes, item.Entry.GetOutcome())
		p.Traces = append(p.Traces, item.Entry.GetTraceId())
	}
	return &fleetv1.AppendAuditResponse{}, refuseForGood(a.DB.AuditAppend(ctx, p))
}

// ListAuditLog implements the API's call.
func (a *Audit) ListAuditLog(
	ctx context.Context, req *airlockv1.ListAuditLogRequest,
) (*airlockv1.ListAuditLogResponse, error) {
	const tokenFormat = "%d-%d"
	size := paging.Size(req.PageSize)
	p := db.AuditListParams{
		Before:      math.MaxInt64,
		TenantID:    req.Tenant,
		ForOperator: tenants.IsOperator(ctx),
		KeyID:       req.KeyId,
		Target:      req.Target,
		PageSize:    size + 1,
	}
	if req.Tenant == tenants.Own || req.Tenant == "" && !p.ForOperator {
		p.TenantID = rpcmeta.Get(ctx, rpcmeta.Tenant)
	}
	if err := tenants.CheckOwn(ctx, p.TenantID); err != nil {
		return nil, err
	}
	if req.PageToken != "" {
		if _, err := fmt.Sscanf(req.PageToken, tokenFormat, &p.Before, &p.BeforeGateway); err != nil {
			return nil, paging.ErrToken(req.PageToken)
		}
	}
	rows, err := a.DB.AuditList(ctx, p)
	if err != nil {
		return nil, err
	}
	resp := new(airlockv1.ListAuditLogResponse)
	rows, resp.NextPageToken = paging.Cut(rows, size, func(last db.AuditLog) string {
		return fmt.Sprintf(tokenFormat, last.Sequence, last.Gateway)
	})
	for _, row := range rows {
		resp.Entries = append(resp.Entries, &airlockv1.AuditEntry{
			Time:    timestamppb.New(row.Time),
			Tenant:  row.TenantID,
			KeyId:   row.KeyID,
			Method:  row.Method,
			Target:  row.Target,
			Outcome: row.Outcome,
			TraceId: row.TraceID,
		})
	}
	return resp, nil
}
