package egress

import (
	"cmp"
	"context"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/paging"
	"github.com/airlock/airlock/services/scheduler/internal/sandboxes"
)

const (
	maxProfiles = 1000
	// maxProfileBytes keeps the policy of a sandbox that uses several within one message.
	maxProfileBytes = 32 << 10
	// profilesPerPage of the largest fit into an answer.
	profilesPerPage = 50
)

// Profiles is the API's ProfileService.
type Profiles struct {
	airlockv1.UnsafeProfileServiceServer
	DB       *database.DB
	Enforcer *sandboxes.Enforcer
}

func describeProfile(row db.EgressProfile) *airlockv1.EgressProfile {
	return &airlockv1.EgressProfile{
		Name:       row.Name,
		Rules:      &airlockv1.EgressPolicy{Allow: row.AllowRules, Deny: row.DenyRules},
		UpdateTime: timestamppb.New(row.UpdateTime),
	}
}

func profileName(text string) (string, error) {
	name, err := policy.ProfileName(text)
	if err != nil {
		return "", apierr.Invalid.New("name: %v", err)
	}
	return name, nil
}

// SetEgressProfile implements the API's call.
func (p *Profiles) SetEgressProfile(
	ctx context.Context, req *airlockv1.SetEgressProfileRequest,
) (*airlockv1.EgressProfile, error) {
	name, err := profileName(req.Name)
	if err != nil {
		return nil, err
	}
	allow, deny, err := sandboxes.NormalizePlainRules(req.Rules)
	if err != nil {
		return nil, err
	}
	if proto.Size(&airlockv1.EgressPolicy{Allow: allow, Deny: deny}) > maxProfileBytes {
		return nil, apierr.Invalid.New("rules: a profile can have %d KiB of them", maxProfileBytes>>10)
	}
	params := db.ProfileSetParams{TenantID: tenantOf(ctx), Name: name, AllowRules: allow, DenyRules: deny}
	resp := new(airlockv1.EgressProfile)
	err = p.DB.Once(ctx, req, resp, func(q *db.Queries) (proto.Message, error) { return setProfile(ctx, q, params) })
	if err != nil {
		return nil, err
	}
	return resp, p.Enforcer.EnforceAll(ctx, params.TenantID)
}

func setProfile(ctx context.Context, q *db.Queries, params db.ProfileSetParams) (*airlockv1.EgressProfile, error) {
	if err := q.TenantHoldSandboxes(ctx, params.TenantID); err != nil {
		return nil, err
	}
	row, err := q.ProfileSet(ctx, params)
	if err != nil {
		return nil, err
	}
	count, err := q.ProfileCount(ctx, row.TenantID)
	if err != nil {
		return nil, err
	}
	if count > maxProfiles {
		return nil, apierr.LimitReached.New("there are %d profiles already; delete one first", maxProfiles)
	}
	users := db.ProfileSpreadParams{TenantID: row.TenantID, Rule: policy.ProfilePrefix + row.Name}
	return describeProfile(row), q.ProfileSpread(ctx, users)
}

// ListEgressProfiles implements the API's call.
func (p *Profiles) ListEgressProfiles(
	ctx context.Context, req *airlockv1.ListEgressProfilesRequest,
) (*airlockv1.ListEgressProfilesResponse, error) {
	size := min(cmp.Or(req.PageSize, profilesPerPage), profilesPerPage)
	rows, err := p.DB.ProfileList(ctx, db.ProfileListParams{TenantID: tenantOf(ctx), After: req.PageToken, PageSize: size + 1})
	if err != nil {
		return nil, err
	}
	resp := new(airlockv1.ListEgressProfilesResponse)
	rows, resp.NextPageToken = paging.Cut(rows, size, func(last db.EgressProfile) string { return last.Name })
	for _, row := range rows {
		resp.Profiles = append(resp.Profiles, describeProfile(row))
	}
	return resp, nil
}

// DeleteEgressProfile implements the API's call.
func (p *Profiles) DeleteEgressProfile(
	ctx context.Context, req *airlockv1.DeleteEgressProfileRequest,
) (*emptypb.Empty, error) {
	name, err := profileName(req.Name)
	if err != nil {
		return nil, err
	}
	resp := new(emptypb.Empty)
	return resp, p.DB.Once(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		return new(emptypb.Empty), deleteProfile(ctx, q, tenantOf(ctx), name)
	})
}

// deleteProfile refuses one that is in use, since a sandbox that lost its deny rules would reach more.
func deleteProfile(ctx context.Context, q *db.Queries, tenant, name string) error {
	if err := q.TenantHoldSandboxes(ctx, tenant); err != nil {
		return err
	}
	rule := policy.ProfilePrefix + name
	users, err := q.ProfileListUsers(ctx, db.ProfileListUsersParams{TenantID: tenant, Rule: rule})
	if err != nil {
		return err
	}
	if len(users) > 0 {
		return apierr.ProfileInUse.New(
			"sandbox %s uses the profile; run `airlock egress remove %[1]s %s` first", users[0], rule)
	}
	deleted, err := q.ProfileDelete(ctx, db.ProfileDeleteParams{TenantID: tenant, Name: name})
	if err == nil && deleted == 0 {
		return sandboxes.ErrNoProfile(name)
	}
	return err
}
