package sandboxes

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/credential"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/jobs"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// maxEnforcing bounds the sandboxes that one change of a secret or a cap updates at a time.
const maxEnforcing = 16

func secretsNamed(
	ctx context.Context, q *db.Queries, tenant string, variables map[string]string,
) ([]db.SecretListNamedRow, error) {
	if len(variables) == 0 {
		return nil, nil
	}
	return q.SecretListNamed(ctx, db.SecretListNamedParams{TenantID: tenant,
		Names: slices.Collect(maps.Values(variables))})
}

// CheckSecrets fails unless the tenant has the secret of each variable.
func CheckSecrets(ctx context.Context, q *db.Queries, tenant string, variables map[string]string) error {
	found, err := secretsNamed(ctx, q, tenant, variables)
	if err != nil {
		return err
	}
	for _, name := range variables {
		if !slices.ContainsFunc(found, func(s db.SecretListNamedRow) bool { return s.Name == name }) {
			return errNoSecret(name)
		}
	}
	return nil
}

func errNoSecret(name string) error {
	return apierr.NoSecret.New("there is no secret %q; make it with `airlock secret set`", name)
}

// explainMissingSecret gives the caller's error where the record has refused to attach a secret.
func explainMissingSecret(err error) error {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok && refusal.ConstraintName == "sandbox_secrets" {
		return errNoSecret(refusal.Detail)
	}
	return err
}

// nextPolicyVersion goes by the clock, so that not even an old backup of the record uses one twice.
func nextPolicyVersion(version int64) int64 { return max(version+1, time.Now().UnixMicro()) }

// PolicyOf reads the secrets and profiles after the row, so they are never older than its version.
func PolicyOf(ctx context.Context, q *db.Queries, row db.Sandbox) (*fleetv1.Policy, error) {
	ctx, cancel := context.WithTimeout(ctx, database.QueryDeadline)
	defer cancel()
	egressCap, err := policy.ReadCap(row.EgressCap)
	if err != nil {
		return nil, err
	}
	rules, err := ExpandProfiles(ctx, q, row.TenantID, &airlockv1.EgressPolicy{Allow: row.AllowRules, Deny: row.DenyRules})
	if err != nil {
		return nil, err
	}
	p := &fleetv1.Policy{
		Version: row.PolicyVersion,
		Tenant:  row.TenantID,
		Rules:   rules,
		Ask:     row.Ask,
		Cap:     egressCap,
		Leased:  row.CheckpointMillis > 0,
	}
	if err := json.Unmarshal(row.Secrets, &p.Variables); err != nil {
		return nil, err
	}
	secrets, err := secretsNamed(ctx, q, row.TenantID, p.Variables)
	if err != nil {
		return nil, err
	}
	for _, s := range secrets {
		p.Secrets = append(p.Secrets, &fleetv1.Policy_Secret{
			Name:       s.Name,
			Hosts:      s.Hosts,
			SetsHeader: s.SetsHeader,
			ReplaceIn:  s.ReplaceIn,
			Aws:        s.Aws,
		})
	}
	return p, addAWSVariables(p, row.Env)
}

// addAWSVariables has AWS's clients use the first AWS secret, unless their variables have been given.
func addAWSVariables(p *fleetv1.Policy, storedEnv []byte) error {
	first := slices.IndexFunc(p.Secrets, (*fleetv1.Policy_Secret).GetAws)
	if first < 0 || len(storedEnv) == 0 {
		return nil
	}
	env, err := mergeMap(storedEnv, p.Variables, nil)
	if err != nil {
		return err
	}
	for _, variable := range credential.AWSVariables {
		if _, given := env[variable]; !given {
			p.Variables[variable] = p.Secrets[first].Name
		}
	}
	return nil
}

// sendPolicy succeeds once a row's policy is in force, or its VM is gone.
func (d *Driver) sendPolicy(ctx context.Context, row db.Sandbox) (*fleetv1.SandboxStatus, error) {
	p, err := PolicyOf(ctx, d.db.Queries, row)
	if err != nil {
		return nil, err
	}
	order := &fleetv1.Order{Action: &fleetv1.Order_SetPolicy{SetPolicy: p}}
	// The record has no variables of a sandbox that is being deleted.
	if len(row.Env) > 0 {
		order.Env = new(fleetv1.Order_Env)
		if err := json.Unmarshal(row.Env, &order.Env.Values); err != nil {
			return nil, err
		}
	}
	status, err := d.send(ctx, row, order)
	if err != nil || ended(status) {
		return status, err
	}
	if status.PolicyVersion < p.Version {
		return status, apierr.Unavailable.New(
			"worker %s could not put the new rules of sandbox %s in force; try again", row.Worker, row.ID)
	}
	return status, d.db.SandboxNoteEnforced(ctx, db.SandboxNoteEnforcedParams{ID: row.ID, Version: p.Version})
}

// Enforcer puts the rules and secrets that the record has in force.
type Enforcer struct {
	db     *database.DB
	driver *Driver
}

// Enforce returns once a sandbox's recorded policy is in force.
func (e *Enforcer) Enforce(ctx context.Context, tenant, id string) error {
	row, err := e.db.SandboxGet(ctx, db.SandboxGetParams{ID: id, TenantID: tenant})
	if err != nil {
		return err
	}
	// A VM that is being started may have been given the policy before this one.
	if row.State == lifecycle.Creating || row.State == lifecycle.Restarting || row.LoadingCaptureID != nil {
		if row, err = e.driver.drive(ctx, row).Wait(ctx); err != nil {
			return err
		}
	}
	if !lifecycle.Placed(row.State) || lifecycle.Gone(row.State) {
		return nil
	}
	notYet := apierr.Interrupted.New(
		"the change is recorded, but is not yet in force for sandbox %s; it will be once worker %s answers", id, row.Worker)
	if row.State == lifecycle.Lost {
		return notYet
	}
	_, err = e.driver.sendPolicy(ctx, row)
	if apierr.Unavailable.Has(err) {
		return notYet
	}
	return apierr.Partly(err)
}

// SyncPolicies is for changes of secrets. A lost sandbox does not hold those up,
// since the broker checks each use against the record.
func (e *Enforcer) SyncPolicies(
	ctx context.Context, req *fleetv1.SyncPoliciesRequest,
) (*fleetv1.SyncPoliciesResponse, error) {
	which := db.SandboxListChangedPoliciesParams{TenantID: req.Tenant, Secret: req.Secret}
	return &fleetv1.SyncPoliciesResponse{}, e.enforceChanged(ctx, which, false)
}

// EnforceAll returns once all of a tenant's sandboxes have the policies that the record says.
func (e *Enforcer) EnforceAll(ctx context.Context, tenant string) error {
	return e.enforceChanged(ctx, db.SandboxListChangedPoliciesParams{TenantID: tenant}, true)
}

func (e *Enforcer) enforceChanged(ctx context.Context, which db.SandboxListChangedPoliciesParams, evenLost bool) error {
	rows, err := e.db.SandboxListChangedPolicies(ctx, which)
	if err != nil {
		return err
	}
	var group errgroup.Group
	group.SetLimit(maxEnforcing)
	for _, row := range rows {
		if evenLost || row.State != lifecycle.Lost {
			group.Go(jobs.Recovering(ctx, func() error { return e.Enforce(ctx, which.TenantID, row.ID) }))
		}
	}
	return group.Wait()
}
