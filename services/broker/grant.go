package broker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/credential"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/services/broker/internal/db"
	"github.com/airlock/airlock/services/broker/internal/secret"
	"github.com/airlock/airlock/services/broker/internal/sigv4"
)

const lookupDeadline = 10 * time.Second

// grant is what the record says that a placement may use, at this moment.
type grant struct {
	tenant, sandbox string
	// approval is the one that the gateway claims for the request, if any.
	approval string
	policy   *policy.Policy
	// tenantCap has only the operator's cap, for what all of the tenant's sandboxes share.
	tenantCap *policy.Policy
	secrets   map[string]db.Secret
	// pool names the connections that it may share: those that the same tenant
	// made under the same deny rules and cap.
	pool string
}

func refused(format string, args ...any) error {
	return &outbound.RefusedError{Reason: fmt.Sprintf(format, args...)}
}

func errUnread(cause error) error {
	slog.Warn("secrets were not read", "error", cause)
	return errors.New("the request needs a secret, and the broker cannot read its database")
}

// grantFor believes the gateway in nothing but its certificate, which names its worker.
func (b *broker) grantFor(r *http.Request) (*grant, error) {
	ctx, cancel := context.WithTimeout(r.Context(), lookupDeadline)
	defer cancel()
	g := &grant{
		sandbox:  r.Header.Get(credential.SandboxHeader),
		approval: r.Header.Get(credential.ApprovalHeader),
		secrets:  map[string]db.Secret{},
	}
	generation, _ := strconv.ParseInt(r.Header.Get(credential.GenerationHeader), 10, 64)
	placement := db.SecretsOfPlacementParams{ID: g.sandbox, Generation: generation, Worker: mtls.NameOf(*r.TLS)}
	rows, err := b.db.SecretsOfPlacement(ctx, placement)
	if err != nil {
		return nil, errUnread(err)
	}
	if len(rows) == 0 {
		return nil, refused("the sandbox has no secret, or does not run on this worker")
	}
	sandbox := rows[0]
	g.tenant = sandbox.Secret.TenantID
	spec := &fleetv1.Policy{Ask: sandbox.Ask}
	spec.Rules, err = b.expandProfiles(ctx, g.tenant, &airlockv1.EgressPolicy{Allow: sandbox.AllowRules, Deny: sandbox.DenyRules})
	if err != nil {
		return nil, errUnread(err)
	}
	g.pool = g.tenant + "\n" + strings.Join(spec.Rules.Deny, "\n") + string(sandbox.EgressCap)
	if spec.Cap, err = policy.ReadCap(sandbox.EgressCap); err != nil {
		return nil, err
	}
	for _, row := range rows {
		s := row.Secret
		g.secrets[s.Name] = s
		spec.Secrets = append(spec.Secrets, &fleetv1.Policy_Secret{
			Name:       s.Name,
			Hosts:      s.Hosts,
			SetsHeader: s.Header != "" || s.Query != "",
			ReplaceIn:  s.ReplaceIn,
			Aws:        s.Kind == secret.AWS,
		})
	}
	if g.policy, err = policy.Compile(spec); err != nil {
		return nil, err
	}
	g.tenantCap = g.policy.CapAlone()
	return g, nil
}

func (b *broker) expandProfiles(
	ctx context.Context, tenant string, rules *airlockv1.EgressPolicy,
) (*airlockv1.EgressPolicy, error) {
	names := policy.ProfilesIn(rules)
	if len(names) == 0 {
		return rules, nil
	}
	rows, err := b.db.ProfileListNamed(ctx, db.ProfileListNamedParams{TenantID: tenant, Names: names})
	if err != nil {
		return nil, err
	}
	profiles := map[string]*airlockv1.EgressPolicy{}
	for _, row := range rows {
		profiles[row.Name] = &airlockv1.EgressPolicy{Allow: row.AllowRules, Deny: row.DenyRules}
	}
	return policy.Expand(rules, profiles)
}

// judge checks a request from the start, and returns the secrets that it is to get.
func (b *broker) judge(g *grant, t policy.Target, r *http.Request) ([]policy.Secret, error) {
	meanings := outbound.Meanings(g.policy, t, r)
	if v := outbound.Judge(g.policy, t, r); !v.Allowed {
		if g.approval == "" || !outbound.Judge(g.policy.IfApproved(), t, r).Allowed {
			return nil, refused("%s", v.Reason)
		}
		if err := b.useApproval(r.Context(), g, t, outbound.Shown(meanings, r)); err != nil {
			return nil, err
		}
	}
	needed := credential.Needed(g.policy, t, meanings, r)
	if needed == nil {
		return nil, refused("none of the sandbox's secrets is for this request")
	}
	if i := slices.IndexFunc(needed, func(s policy.Secret) bool { return s.Aws }); i >= 0 {
		return needed, judgeS3(g.policy, needed[i], t, r)
	}
	return needed, nil
}

func (b *broker) useApproval(ctx context.Context, g *grant, t policy.Target, shown policy.Request) error {
	ctx, cancel := context.WithTimeout(ctx, lookupDeadline)
	defer cancel()
	used, err := b.db.ApprovalUse(ctx, db.ApprovalUseParams{
		ID:        outbound.Printable(g.approval),
		SandboxID: g.sandbox,
		Host:      t.Host(),
		Port:      int32(t.Port),
		Method:    shown.Method,
		Path:      shown.Path,
	})
	if err != nil {
		return errUnread(err)
	}
	if used == 0 {
		return refused("the record has no approval of this request")
	}
	return nil
}

// judgeS3 keeps a sandbox from reaching, through a path that it may use, objects that it may not.
func judgeS3(p *policy.Policy, s policy.Secret, t policy.Target, r *http.Request) error {
	if sig, _ := credential.SignatureOf(r); !sigv4.IsS3(sig.Service) {
		return nil
	}
	permitted := func(a credential.Access) bool {
		return p.Request(a.Target, a.Request).Allowed && s.Covers(a.Target, a.Request)
	}
	sources, ok := credential.CopySources(t, r)
	if !ok {
		return refused("the source of the copy or rename cannot be checked against the rules")
	}
	for _, source := range sources {
		if !permitted(source) {
			return refused("the source of the copy, %s%.200s, may not be read", source.Target, source.Request.Path)
		}
	}
	path := outbound.Seen(r).Path
	_, listsFolder := credential.ListedFolder(p, t, r, path)
	if bucket, onBucket := credential.BucketAccess(t, r, path); onBucket && !listsFolder && !permitted(bucket) {
		return refused("it may act on the whole bucket, which no rule allows")
	}
	return nil
}
