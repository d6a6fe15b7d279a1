// Package egress answers the calls about what sandboxes may reach: changes of single rules,
// suggestions, profiles and approvals. Package sandboxes puts the rules in force.
package egress

import (
	"context"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/sandboxes"
)

// Rules changes a sandbox's rules one by one.
type Rules struct {
	DB       *database.DB
	Enforcer *sandboxes.Enforcer
}

func tenantOf(ctx context.Context) string { return rpcmeta.Get(ctx, rpcmeta.Tenant) }

// UpdateEgressRules implements the API's call.
func (r *Rules) UpdateEgressRules(
	ctx context.Context, req *airlockv1.UpdateEgressRulesRequest,
) (*airlockv1.EgressPolicy, error) {
	if len(req.Allow)+len(req.Deny)+len(req.Remove) == 0 {
		return nil, apierr.Invalid.New("give a rule to allow, to deny or to remove")
	}
	allow, deny, err := sandboxes.NormalizeRules(&airlockv1.EgressPolicy{Allow: req.Allow, Deny: req.Deny})
	if err != nil {
		return nil, err
	}
	remove, err := policy.Normalize(&airlockv1.EgressPolicy{Allow: req.Remove})
	if err != nil {
		return nil, apierr.Invalid.New("remove: %v", err)
	}
	resp := new(airlockv1.EgressPolicy)
	err = r.DB.Once(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		return sandboxes.EditRules(ctx, q, req.SandboxId, func(rules *airlockv1.EgressPolicy) error {
			if err := removeRules(rules, remove.Allow); err != nil {
				return err
			}
			rules.Allow = withRules(rules.Allow, allow...)
			rules.Deny = withRules(rules.Deny, deny...)
			return nil
		})
	})
	if err != nil {
		return nil, err
	}
	return resp, r.Enforcer.Enforce(ctx, tenantOf(ctx), req.SandboxId)
}

// removeRules refuses one that is not there, since a slip of the finger would otherwise leave a host open.
func removeRules(rules *airlockv1.EgressPolicy, remove []string) error {
	for _, rule := range remove {
		if !slices.Contains(rules.Allow, rule) && !slices.Contains(rules.Deny, rule) {
			return apierr.NoRule.New("the sandbox has no rule %q, so nothing was changed; `airlock get` shows its rules", rule)
		}
	}
	removed := func(rule string) bool { return slices.Contains(remove, rule) }
	rules.Allow = slices.DeleteFunc(rules.Allow, removed)
	rules.Deny = slices.DeleteFunc(rules.Deny, removed)
	return nil
}

func withRules(rules []string, more ...string) []string {
	for _, rule := range more {
		if !slices.Contains(rules, rule) {
			rules = append(rules, rule)
		}
	}
	return rules
}
