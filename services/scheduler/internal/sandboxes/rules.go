package sandboxes

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

const (
	// maxRules is for each of the two lists, as in egress.proto.
	maxRules    = 256
	maxProfiles = 8
)

// NormalizeRules checks a sandbox's egress rules, and returns the one spelling of each.
func NormalizeRules(rules *airlockv1.EgressPolicy) (allow, deny []string, err error) {
	normal, err := policy.Normalize(rules)
	if err != nil {
		return nil, nil, apierr.Invalid.New("egress: %v", err)
	}
	return normal.Allow, normal.Deny, checkRuleCount(normal.Allow, normal.Deny)
}

// NormalizePlainRules is NormalizeRules for a cap or a profile, which can name no profile.
func NormalizePlainRules(rules *airlockv1.EgressPolicy) (allow, deny []string, err error) {
	if normal, err := policy.Normalize(rules); err == nil && len(policy.ProfilesIn(normal)) > 0 {
		return nil, nil, apierr.Invalid.New("egress: only sandboxes and builds can use a profile; write its rules out")
	}
	compiled, err := policy.Compile(&fleetv1.Policy{Rules: rules})
	if err != nil {
		return nil, nil, apierr.Invalid.New("egress: %v", err)
	}
	allow, deny = compiled.Rules()
	return allow, deny, nil
}

func checkRuleCount(allow, deny []string) error {
	if max(len(allow), len(deny)) > maxRules {
		return apierr.Invalid.New(
			"egress: a sandbox can have %d allow rules and as many deny rules; move some to a profile", maxRules)
	}
	if len(policy.ProfilesIn(&airlockv1.EgressPolicy{Allow: allow, Deny: deny})) > maxProfiles {
		return apierr.Invalid.New("egress: a sandbox can use %d profiles", maxProfiles)
	}
	return nil
}

// ExpandProfiles puts the tenant's profiles in the place of their names, in normalized rules.
func ExpandProfiles(
	ctx context.Context, q *db.Queries, tenant string, rules *airlockv1.EgressPolicy,
) (*airlockv1.EgressPolicy, error) {
	names := policy.ProfilesIn(rules)
	if len(names) == 0 {
		return rules, nil
	}
	rows, err := q.ProfileListNamed(ctx, db.ProfileListNamedParams{TenantID: tenant, Names: names})
	if err != nil {
		return nil, err
	}
	profiles := map[string]*airlockv1.EgressPolicy{}
	for _, row := range rows {
		profiles[row.Name] = &airlockv1.EgressPolicy{Allow: row.AllowRules, Deny: row.DenyRules}
	}
	expanded, err := policy.Expand(rules, profiles)
	if missing, ok := errors.AsType[*policy.MissingProfileError](err); ok {
		return nil, ErrNoProfile(missing.Name)
	}
	return expanded, err
}

// ErrNoProfile is the caller's error for a profile that the tenant lacks.
func ErrNoProfile(name string) error {
	return apierr.NoProfile.New("there is no profile %q; `airlock egress profile ls` lists them", name)
}

// explainMissingProfile gives the caller's error where the record has refused a rule that names a profile.
func explainMissingProfile(err error) error {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok && refusal.ConstraintName == "sandbox_profiles" {
		return ErrNoProfile(refusal.Detail)
	}
	return err
}

// EditRules records what edit makes of a sandbox's normalized rules, with its row locked.
// They are in force only after Enforce.
func EditRules(
	ctx context.Context, q *db.Queries, id string, edit func(*airlockv1.EgressPolicy) error,
) (*airlockv1.EgressPolicy, error) {
	if err := q.TenantShareRules(ctx, tenantOf(ctx)); err != nil {
		return nil, err
	}
	row, err := FindAndLock(ctx, q, id)
	if err != nil {
		return nil, err
	}
	if row.State == lifecycle.Deleting {
		return nil, unusable(row)
	}
	rules := &airlockv1.EgressPolicy{Allow: row.AllowRules, Deny: row.DenyRules}
	if err := edit(rules); err != nil {
		return nil, err
	}
	if err := checkRuleCount(rules.Allow, rules.Deny); err != nil {
		return nil, err
	}
	update := settingsOf(row)
	update.AllowRules = rules.Allow
	update.DenyRules = rules.Deny
	update.PolicyVersion = nextPolicyVersion(row.PolicyVersion)
	_, err = q.SandboxUpdate(ctx, update)
	return rules, explainMissingProfile(err)
}
