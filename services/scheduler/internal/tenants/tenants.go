// Package tenants keeps tenants with their quotas, and the keys and tokens that act for them.
package tenants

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
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/paging"
	"github.com/airlock/airlock/services/scheduler/internal/sandboxes"
)

// Own stands for the caller's tenant.
const Own = "me"

// Service is the API's TenantService.
type Service struct {
	airlockv1.UnsafeTenantServiceServer
	*Eraser
	DB       *database.DB
	Enforcer *sandboxes.Enforcer
}

func callerTenant(ctx context.Context) string { return rpcmeta.Get(ctx, rpcmeta.Tenant) }

// IsOperator reports whether the caller has an operator's key.
func IsOperator(ctx context.Context) bool { return rpcmeta.Get(ctx, rpcmeta.Operator) != "" }

// CheckOwn lets only an operator ask about another tenant.
func CheckOwn(ctx context.Context, tenant string) error {
	if tenant != Own && tenant != callerTenant(ctx) && !IsOperator(ctx) {
		return apierr.Forbidden.New("asking about another tenant needs an operator's key")
	}
	return nil
}

func find(ctx context.Context, id string, query func(context.Context, string) (db.Tenant, error)) (db.Tenant, error) {
	if id == Own {
		id = callerTenant(ctx)
	}
	row, err := query(ctx, id)
	if errors.Is(err, pgx.ErrNoRows) {
		return row, errNoTenant(id)
	}
	return row, err
}

func errNoTenant(id string) error {
	return apierr.NoTenant.New("there is no tenant %q; `airlock tenant ls` lists them", id)
}

// CreateTenant implements the API's call.
func (s *Service) CreateTenant(ctx context.Context, req *airlockv1.CreateTenantRequest) (*airlockv1.Tenant, error) {
	id := req.Tenant.Id
	if id == "" || id == Own {
		return nil, apierr.Invalid.New(`id: want up to 63 lower-case letters, digits, "_" and "-", other than %q`, Own)
	}
	resp := new(airlockv1.Tenant)
	err := s.DB.Once(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		if err := q.TenantInsert(ctx, id); err != nil {
			return nil, err
		}
		return save(ctx, q, req.Tenant)
	})
	if database.Violates(err, "tenants_pkey") {
		return nil, s.errTaken(ctx, id)
	}
	return resp, err
}

func (s *Service) errTaken(ctx context.Context, id string) error {
	if _, err := s.DB.TenantGet(ctx, id); errors.Is(err, pgx.ErrNoRows) {
		return apierr.TenantExists.New("tenant %q has been deleted, and its name is not used again; choose another", id)
	}
	return apierr.TenantExists.New("there is a tenant %q already", id)
}

// GetTenant implements the API's call.
func (s *Service) GetTenant(ctx context.Context, req *airlockv1.GetTenantRequest) (*airlockv1.Tenant, error) {
	if err := CheckOwn(ctx, req.Id); err != nil {
		return nil, err
	}
	row, err := find(ctx, req.Id, s.DB.TenantGet)
	if err != nil {
		return nil, err
	}
	t, err := describe(row)
	if err != nil {
		return nil, err
	}
	used, err := s.DB.TenantUsage(ctx, row.ID)
	if err != nil {
		return nil, err
	}
	t.Usage = &airlockv1.TenantUsage{
		Sandboxes:   used.Sandboxes,
		Cpus:        used.Cpus,
		MemoryMib:   used.MemoryMib,
		StoredBytes: used.StoredBytes,
	}
	return t, nil
}

// ListTenants implements the API's call.
func (s *Service) ListTenants(
	ctx context.Context, req *airlockv1.ListTenantsRequest,
) (*airlockv1.ListTenantsResponse, error) {
	size := paging.Size(req.PageSize)
	rows, err := s.DB.TenantList(ctx, db.TenantListParams{After: req.PageToken, PageSize: size + 1})
	if err != nil {
		return nil, err
	}
	resp := new(airlockv1.ListTenantsResponse)
	pageBytes := 0
	for i, row := range rows {
		if i == int(size) || pageBytes > paging.MaxBytes {
			resp.NextPageToken = rows[i-1].ID
			break
		}
		t, err := describe(row)
		if err != nil {
			return nil, err
		}
		resp.Tenants = append(resp.Tenants, t)
		pageBytes += proto.Size(t)
	}
	return resp, nil
}

// UpdateTenant implements the API's call.
func (s *Service) UpdateTenant(ctx context.Context, req *airlockv1.UpdateTenantRequest) (*airlockv1.Tenant, error) {
	resp := new(airlockv1.Tenant)
	err := s.DB.Once(ctx, req, resp, func(q *db.Queries) (proto.Message, error) { return update(ctx, q, req) })
	if err != nil {
		return nil, err
	}
	changesCap := func(path string) bool { return strings.HasPrefix(path, "egress_cap") }
	if slices.ContainsFunc(req.UpdateMask.GetPaths(), changesCap) {
		return resp, s.Enforcer.EnforceAll(ctx, resp.Id)
	}
	return resp, nil
}

func update(ctx context.Context, q *db.Queries, req *airlockv1.UpdateTenantRequest) (*airlockv1.Tenant, error) {
	row, err := find(ctx, req.Id, q.TenantLock)
	if err != nil {
		return nil, err
	}
	t, err := describe(row)
	if err != nil {
		return nil, err
	}
	if err := applyMask(t, req.Tenant, req.UpdateMask.GetPaths()); err != nil {
		return nil, err
	}
	if t, err = save(ctx, q, t); err != nil {
		return nil, err
	}
	if err := q.TenantHoldSandboxes(ctx, t.Id); err != nil {
		return nil, err
	}
	if err := q.TenantSpreadCap(ctx, t.Id); err != nil {
		return nil, err
	}
	return t, q.KeyEpochAdvance(ctx, db.KeyEpochAdvanceParams{TenantID: t.Id})
}

// applyMask copies the fields that paths name from given to t.
func applyMask(t, given *airlockv1.Tenant, paths []string) error {
	const updatable = "egress_cap, quota, and their fields"
	if len(paths) == 0 {
		return apierr.Invalid.New("update_mask: name what to change, from %s", updatable)
	}
	for _, path := range paths {
		to := t.ProtoReflect()
		from := given.ProtoReflect()
		top, inner, nested := strings.Cut(path, ".")
		var field protoreflect.FieldDescriptor
		if top == "quota" || top == "egress_cap" {
			field = to.Descriptor().Fields().ByName(protoreflect.Name(top))
		}
		if field != nil && nested {
			to = to.Mutable(field).Message()
			from = from.Get(field).Message()
			field = field.Message().Fields().ByName(protoreflect.Name(inner))
		}
		if field == nil {
			return apierr.Invalid.New("update_mask: %q cannot be changed; %s can", path, updatable)
		}
		to.Clear(field)
		if from.Has(field) {
			to.Set(field, from.Get(field))
		}
	}
	return nil
}

func save(ctx context.Context, q *db.Queries, t *airlockv1.Tenant) (*airlockv1.Tenant, error) {
	egressCap, err := encodeCap(t.EgressCap)
	if err != nil {
		return nil, err
	}
	quota := cmp.Or(t.Quota, new(airlockv1.Quota))
	row, err := q.TenantSave(ctx, db.TenantSaveParams{
		ID:                   t.Id,
		MaxSandboxes:         quota.Sandboxes,
		MaxCpus:              quota.Cpus,
		MaxMemoryMib:         quota.MemoryMib,
		MaxStoredBytes:       quota.StoredBytes,
		MaxRequestsPerSecond: quota.RequestsPerSecond,
		EgressCap:            egressCap,
	})
	if err != nil {
		return nil, err
	}
	return describe(row)
}

// encodeCap gives nil for no cap.
func encodeCap(rules *airlockv1.EgressPolicy) ([]byte, error) {
	if rules == nil {
		return nil, nil
	}
	if len(rules.Allow) == 0 && len(rules.Deny) > 0 {
		return nil, apierr.Invalid.New(
			`egress_cap: with nothing allowed it would close everything; for the rest of the internet, allow "*"`)
	}
	allow, deny, err := sandboxes.NormalizePlainRules(rules)
	if err != nil {
		return nil, err
	}
	return protojson.Marshal(&airlockv1.EgressPolicy{Allow: allow, Deny: deny})
}

func describe(row db.Tenant) (*airlockv1.Tenant, error) {
	egressCap, err := policy.ReadCap(row.EgressCap)
	if err != nil {
		return nil, err
	}
	return &airlockv1.Tenant{
		Id:         row.ID,
		CreateTime: timestamppb.New(row.CreateTime),
		EgressCap:  egressCap,
		Quota: &airlockv1.Quota{
			Sandboxes:         row.MaxSandboxes,
			Cpus:              row.MaxCpus,
			MemoryMib:         row.MaxMemoryMib,
			StoredBytes:       row.MaxStoredBytes,
			RequestsPerSecond: row.MaxRequestsPerSecond,
		},
	}, nil
}
