package scheduler

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

// ownTenant stands for the caller's.
const ownTenant = "me"

func errNoTenant(id string) error {
	return apierr.NoTenant.New("there is no tenant %q; `airlock tenant ls` lists them", id)
}

func findTenant(ctx context.Context, id string, query func(context.Context, string) (db.Tenant, error)) (db.Tenant, error) {
	if id == ownTenant {
		id = rpcmeta.Get(ctx, rpcmeta.Tenant)
	}
	row, err := query(ctx, id)
	if errors.Is(err, pgx.ErrNoRows) {
		err = errNoTenant(id)
	}
	return row, err
}

// checkOwn lets only an operator ask about another tenant.
func checkOwn(ctx context.Context, tenant string) error {
	if tenant != ownTenant && tenant != rpcmeta.Get(ctx, rpcmeta.Tenant) && rpcmeta.Get(ctx, rpcmeta.Operator) == "" {
		return apierr.Forbidden.New("asking about another tenant needs an operator's key")
	}
	return nil
}

func describeTenant(row db.Tenant) (t *airlockv1.Tenant, err error) {
	t = &airlockv1.Tenant{Id: row.ID, CreateTime: timestamppb.New(row.CreateTime), Quota: &airlockv1.Quota{
		Sandboxes: row.MaxSandboxes, Cpus: row.MaxCpus, MemoryMib: row.MaxMemoryMib, StoredBytes: row.MaxStoredBytes, RequestsPerSecond: row.MaxRequestsPerSecond,
	}}
	t.EgressCap, err = policy.ReadCap(row.EgressCap)
	return t, err
}

func saveTenant(ctx context.Context, q *db.Queries, t *airlockv1.Tenant) (*airlockv1.Tenant, error) {
	quota := cmp.Or(t.Quota, new(airlockv1.Quota))
	p := db.TenantSaveParams{
		ID: t.Id, MaxSandboxes: quota.Sandboxes, MaxCpus: quota.Cpus, MaxMemoryMib: quota.MemoryMib,
		MaxStoredBytes: quota.StoredBytes, MaxRequestsPerSecond: quota.RequestsPerSecond,
	}
	if len(t.EgressCap.GetAllow()) == 0 && len(t.EgressCap.GetDeny()) > 0 {
		return nil, apierr.Invalid.New(`egress_cap: with nothing allowed it would close everything; for the rest of the internet, allow "*"`)
	}
	if t.EgressCap != nil {
		allow, deny, err := spellRules(t.EgressCap)
		if err == nil {
			p.EgressCap, err = protojson.Marshal(&airlockv1.EgressPolicy{Allow: allow, Deny: deny})
		}
		if err != nil {
			return nil, err
		}
	}
	row, err := q.TenantSave(ctx, p)
	if err != nil {
		return nil, err
	}
	return describeTenant(row)
}

func (s *scheduler) CreateTenant(ctx context.Context, req *airlockv1.CreateTenantRequest) (*airlockv1.Tenant, error) {
	id, resp := req.Tenant.Id, new(airlockv1.Tenant)
	if id == "" || id == ownTenant {
		return nil, apierr.Invalid.New(`id: want up to 63 lower-case letters, digits, "_" and "-", other than %q`, ownTenant)
	}
	err := s.mutate(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		if err := q.TenantInsert(ctx, id); err != nil {
			return nil, err
		}
		return saveTenant(ctx, q, req.Tenant)
	})
	if violates(err, "tenants_pkey") {
		err = apierr.TenantExists.New("there is a tenant %q already", id)
	}
	return resp, err
}

func (s *scheduler) GetTenant(ctx context.Context, req *airlockv1.GetTenantRequest) (*airlockv1.Tenant, error) {
	if err := checkOwn(ctx, req.Id); err != nil {
		return nil, err
	}
	row, err := findTenant(ctx, req.Id, s.db.TenantGet)
	if err != nil {
		return nil, err
	}
	t, err1 := describeTenant(row)
	used, err2 := s.db.TenantUsage(ctx, row.ID)
	t.Usage = &airlockv1.TenantUsage{Sandboxes: used.Sandboxes, Cpus: used.Cpus, MemoryMib: used.MemoryMib, StoredBytes: used.StoredBytes}
	return t, cmp.Or(err1, err2)
}

func (s *scheduler) ListTenants(ctx context.Context, req *airlockv1.ListTenantsRequest) (*airlockv1.ListTenantsResponse, error) {
	size := pageSize(req.PageSize)
	rows, err := s.db.TenantList(ctx, db.TenantListParams{After: req.PageToken, PageSize: size + 1})
	resp, bytes := new(airlockv1.ListTenantsResponse), 0
	for i := 0; i < len(rows) && err == nil; i++ {
		if i == int(size) || bytes > maxPageBytes {
			resp.NextPageToken = rows[i-1].ID
			break
		}
		var t *airlockv1.Tenant
		t, err = describeTenant(rows[i])
		resp.Tenants, bytes = append(resp.Tenants, t), bytes+proto.Size(t)
	}
	return resp, err
}

func (s *scheduler) UpdateTenant(ctx context.Context, req *airlockv1.UpdateTenantRequest) (*airlockv1.Tenant, error) {
	resp, paths := new(airlockv1.Tenant), req.UpdateMask.GetPaths()
	err := s.mutate(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		row, err := findTenant(ctx, req.Id, q.TenantLock)
		if err != nil {
			return nil, err
		}
		t, err := describeTenant(row)
		if err = cmp.Or(err, maskTenant(t, req.Tenant, paths)); err != nil {
			return nil, err
		}
		if t, err = saveTenant(ctx, q, t); err != nil {
			return nil, err
		}
		return t, cmp.Or(q.TenantHoldSandboxes(ctx, t.Id), q.TenantSpreadCap(ctx, t.Id), q.KeyEpochAdvance(ctx))
	})
	if err == nil && slices.ContainsFunc(paths, func(path string) bool { return strings.HasPrefix(path, "egress_cap") }) {
		err = s.enforceAll(ctx, resp.Id, true)
	}
	return resp, err
}

func maskTenant(t, given *airlockv1.Tenant, paths []string) error {
	const updatable = "egress_cap, quota, and their fields"
	if len(paths) == 0 {
		return apierr.Invalid.New("update_mask: name what to change, from %s", updatable)
	}
	for _, path := range paths {
		to, from := t.ProtoReflect(), given.ProtoReflect()
		top, inner, nested := strings.Cut(path, ".")
		field := to.Descriptor().Fields().ByName(protoreflect.Name(top))
		if top != "quota" && top != "egress_cap" {
			field = nil
		} else if nested {
			to, from, field = to.Mutable(field).Message(), from.Get(field).Message(), field.Message().Fields().ByName(protoreflect.Name(inner))
		}
		if field == nil {
			return apierr.Invalid.New("update_mask: %q cannot be changed; %s can", path, updatable)
		}
		if to.Clear(field); from.Has(field) {
			to.Set(field, from.Get(field))
		}
	}
	return nil
}
