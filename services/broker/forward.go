package broker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/credential"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/services/broker/internal/db"
	"github.com/airlock/airlock/services/broker/internal/mask"
)

const (
	lookupDeadline = 10 * time.Second
	maxPools       = 1024
)

func (b *broker) serveRequests(ctx context.Context, identity *mtls.Identity, listener net.Listener) error {
	buffers := outbound.NewBudget()
	serve := func(w http.ResponseWriter, r *http.Request, conn *outbound.HeadConn) { b.forward(w, r, conn, buffers) }
	server := outbound.NewServer(2*outbound.MaxHeaderBytes, serve)
	config := identity.ServerTLS(mtls.Egress)
	config.NextProtos = []string{"h2", "http/1.1"}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	if err := server.Serve(egressListener{listener, config, buffers}); ctx.Err() == nil {
		return err
	}
	return nil
}

// grant is what the record says that a placement may use, at this moment.
type grant struct {
	tenant  string
	policy  *policy.Policy
	secrets map[string]db.Secret
	// pool names the connections that it may share: those that the same tenant
	// made under the same deny rules and cap.
	pool string
}

func refused(format string, args ...any) error {
	return &outbound.RefusedError{Reason: fmt.Sprintf(format, args...)}
}

// grantFor believes the gateway in nothing but its certificate, which names its worker.
func (b *broker) grantFor(r *http.Request) (*grant, error) {
	ctx, cancel := context.WithTimeout(r.Context(), lookupDeadline)
	defer cancel()
	generation, _ := strconv.ParseInt(r.Header.Get(credential.GenerationHeader), 10, 64)
	rows, err := b.db.SecretsOfPlacement(ctx, db.SecretsOfPlacementParams{
		ID: r.Header.Get(credential.SandboxHeader), Generation: generation, Worker: mtls.NameOf(*r.TLS),
	})
	if err != nil {
		slog.Warn("secrets were not read", "error", err)
		return nil, errors.New("the request needs a secret, and the broker cannot read its database")
	}
	if len(rows) == 0 {
		return nil, refused("the sandbox has no secret, or does not run on this worker")
	}
	g := &grant{secrets: map[string]db.Secret{}, pool: rows[0].Secret.TenantID + "\n" + strings.Join(rows[0].DenyRules, "\n") + string(rows[0].EgressCap)}
	g.tenant = rows[0].Secret.TenantID
	spec := &fleetv1.Policy{Rules: &airlockv1.EgressPolicy{Allow: rows[0].AllowRules, Deny: rows[0].DenyRules}}
	if spec.Cap, err = policy.ReadCap(rows[0].EgressCap); err != nil {
		return nil, err
	}
	for _, row := range rows {
		s := row.Secret
		g.secrets[s.Name] = s
		spec.Secrets = append(spec.Secrets, &fleetv1.Policy_Secret{Name: s.Name, Hosts: s.Hosts, SetsHeader: s.Header != "", ReplaceIn: s.ReplaceIn})
	}
	g.policy, err = policy.Compile(spec)
	return g, err
}

// open checks a request from the start, and returns the secrets that it is to get.
func (b *broker) open(g *grant, t policy.Target, r *http.Request) (needed []policy.Secret, values []string, err error) {
	if v := outbound.Judge(g.policy, t, r); !v.Allowed {
		return nil, nil, refused("%s", v.Reason)
	}
	if needed = credential.Needed(g.policy, t, outbound.Meanings(r), r); needed == nil {
		return nil, nil, refused("none of the sandbox's secrets is for this request")
	}
	for _, s := range needed {
		value, err := b.vault.Unseal(g.secrets[s.Name].Sealed, secretLabel(g.secrets[s.Name].TenantID, s.Name))
		if err != nil {
			return nil, nil, err
		}
		values = append(values, string(value))
	}
	return needed, values, nil
}

func (b *broker) forward(w http.ResponseWriter, r *http.Request, conn *outbound.HeadConn, buffers *budget.Budget) {
	r.TLS = new(conn.Conn.(egressConn).tls.ConnectionState())
	t, valid := outbound.ParseTarget(r.Header.Get(credential.TargetHeader))
	// Until the record has been read, the sandbox is only the gateway's claim, and its tenant is unknown.
	sandbox := r.Header.Get(credential.SandboxHeader)
	releaseClaimed, err := outbound.ChargeHead(buffers.Account("worker "+mtls.NameOf(*r.TLS), sandbox), r)
	if err != nil {
		outbound.RefuseHead(w, r, conn, t.Host(), err)
		return
	}
	defer releaseClaimed()
	g, err := b.grantFor(r)
	if outbound.Disarm(r); err == nil && !valid {
		err = refused("the request names no host")
	}
	var needed []policy.Secret
	var values []string
	if err == nil {
		needed, values, err = b.open(g, t, r)
	}
	if err != nil {
		outbound.Refuse(w, t.Host(), err)
		return
	}

	releaseClaimed()
	account := buffers.Account(g.tenant, sandbox)
	release, err := outbound.ChargeHead(account, r)
	if err != nil {
		outbound.RefuseHead(w, r, conn, t.Host(), err)
		return
	}
	defer release()

	var patterns mask.Patterns
	outbound.Forward(w, r, outbound.Hop{
		Transport: b.pools.get(g, b.dialer), Scheme: "https", Address: t.String(), Account: account,
		Rewrite: func(out *http.Request) {
			var forms []string
			for i, s := range needed {
				forms = append(forms, credential.Insert(out, s, values[i], g.secrets[s.Name].Header)...)
			}
			patterns = mask.Of(forms...)
			askForPlainAnswer(out.Header)
		},
		Answer: func(resp *http.Response) error { return hide(resp, patterns) },
		// An error may quote what the host sent.
		Fail: func(err error) {
			if _, isRefusal := errors.AsType[*outbound.RefusedError](err); !isRefusal {
				err = errors.New(patterns.Text(err.Error()))
			}
			outbound.Refuse(w, t.Host(), err)
		},
	})
}

// pools keeps connections to hosts.
type pools struct {
	mu  sync.Mutex
	all map[string]*outbound.Transports
}

func (p *pools) get(g *grant, dialer *outbound.Dialer) *outbound.Transports {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.all[g.pool] == nil {
		// The connections of those that are dropped close once they are idle.
		if p.all == nil || len(p.all) >= maxPools {
			p.all = map[string]*outbound.Transports{}
		}
		rules := g.policy
		p.all[g.pool] = outbound.NewTransports(dialer.TLS(""), outbound.Bounded(func(ctx context.Context, _, address string) (net.Conn, error) {
			t, _ := outbound.ParseTarget(address)
			conn, _, err := dialer.Dial(ctx, t, rules)
			return conn, err
		}))
	}
	return p.all[g.pool]
}
