package scheduler

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// spellRules checks rules, and returns the one spelling of each.
func spellRules(rules *airlockv1.EgressPolicy) (allow, deny []string, err error) {
	compiled, err := policy.Compile(&fleetv1.Policy{Rules: rules})
	if err != nil {
		return nil, nil, apierr.Invalid.New("egress: %v", err)
	}
	allow, deny = compiled.Rules()
	return allow, deny, nil
}

func secretsNamed(ctx context.Context, q *db.Queries, tenant string, variables map[string]string) ([]db.SecretListNamedRow, error) {
	if len(variables) == 0 {
		return nil, nil
	}
	return q.SecretListNamed(ctx, db.SecretListNamedParams{TenantID: tenant, Names: slices.Collect(maps.Values(variables))})
}

func checkSecrets(ctx context.Context, q *db.Queries, tenant string, variables map[string]string) error {
	found, err := secretsNamed(ctx, q, tenant, variables)
	for _, name := range variables {
		if err == nil && !slices.ContainsFunc(found, func(s db.SecretListNamedRow) bool { return s.Name == name }) {
			err = apierr.NoSecret.New("there is no secret %q; make it with `airlock secret set`", name)
		}
	}
	return err
}

// policyOf reads the secrets after the row, so they are never older than its version.
func (s *scheduler) policyOf(ctx context.Context, row db.Sandbox) (*fleetv1.Policy, error) {
	ctx, cancel := context.WithTimeout(ctx, queryDeadline)
	defer cancel()
	p := &fleetv1.Policy{Version: row.PolicyVersion, Rules: &airlockv1.EgressPolicy{Allow: row.AllowRules, Deny: row.DenyRules}}
	var err error
	p.Leased = row.CheckpointMillis > 0
	if p.Cap, err = policy.ReadCap(row.EgressCap); err != nil {
		return nil, err
	}
	if err := json.Unmarshal(row.Secrets, &p.Variables); err != nil {
		return nil, err
	}
	secrets, err := secretsNamed(ctx, s.db, row.TenantID, p.Variables)
	for _, secret := range secrets {
		p.Secrets = append(p.Secrets, &fleetv1.Policy_Secret{Name: secret.Name, Hosts: secret.Hosts, SetsHeader: secret.SetsHeader, ReplaceIn: secret.ReplaceIn})
	}
	return p, err
}

// enforce returns once the sandbox's recorded policy is in force.
func (s *scheduler) enforce(ctx context.Context, tenant, id string) error {
	row, err := s.db.SandboxGet(ctx, db.SandboxGetParams{ID: id, TenantID: tenant})
	// A VM that is being started may have been given the policy before.
	if err == nil && (row.State == lifecycle.Creating || row.LoadID != nil) {
		row, err = s.drive(ctx, row).await(ctx)
	}
	if err != nil || !lifecycle.Placed(row.State) || lifecycle.Gone(row.State) {
		return err
	}
	notYet := apierr.Interrupted.New("the change is recorded, but is not yet in force for sandbox %s; it will be once worker %s answers", id, row.Worker)
	if row.State == lifecycle.Lost {
		return notYet
	}
	p, err := s.policyOf(ctx, row)
	if err != nil {
		return err
	}
	status, err := s.insist(ctx, stayOf(row), &fleetv1.Order{Action: &fleetv1.Order_SetPolicy{SetPolicy: p}})
	if err != nil || !ended(status) && status.PolicyVersion < p.Version {
		return notYet
	}
	return s.db.SandboxNoteEnforced(ctx, db.SandboxNoteEnforcedParams{ID: id, Version: p.Version})
}

// SyncPolicies is for changes of secrets. A lost sandbox does not hold those up,
// since the broker checks each use against the record.
func (s *scheduler) SyncPolicies(ctx context.Context, req *fleetv1.SyncPoliciesRequest) (*fleetv1.SyncPoliciesResponse, error) {
	return &fleetv1.SyncPoliciesResponse{}, s.enforceAll(ctx, req.Tenant, false)
}

func (s *scheduler) enforceAll(ctx context.Context, tenant string, evenLost bool) error {
	rows, err := s.db.SandboxListChangedPolicies(ctx, tenant)
	var group errgroup.Group
	group.SetLimit(16)
	for _, row := range rows {
		if evenLost || row.State != lifecycle.Lost {
			group.Go(func() error { return s.enforce(ctx, tenant, row.ID) })
		}
	}
	return cmp.Or(err, group.Wait())
}
