package tokens

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/services/broker/internal/brokertest"
	"github.com/airlock/airlock/services/broker/internal/db"
	"github.com/airlock/airlock/services/broker/internal/secret"
)

// provider rotates its refresh token at each use, and ends the grant if an old one comes again.
type provider struct {
	*brokertest.Rig
	t    *testing.T
	name string

	mu     sync.Mutex
	issued int
	asked  int
	// before runs once a token has been issued, and before the broker hears of it.
	before func()
	// refusal, if set, is the answer.
	refusal string
	// inBody has it take the client's secret only as a parameter.
	inBody bool
}

func newProvider(t *testing.T, rig *brokertest.Rig, refreshToken string) *provider {
	p := &provider{Rig: rig, t: t, name: strings.ReplaceAll(t.Name(), "/", "."), before: func() {}}
	rig.Hosts.Handle("/"+p.name, p)
	p.set(refreshToken)
	return p
}

func (p *provider) set(refreshToken string) {
	credentials := &airlockv1.OAuth2Credentials{
		TokenUrl: p.URL + "/" + p.name, ClientId: "me", ClientSecret: "client-secret", RefreshToken: refreshToken, Scope: "a b",
	}
	req := &airlockv1.SetSecretRequest{Name: p.name, Hosts: []string{"api.test"}, Oauth2: credentials}
	row, plain, err := secret.Check(p.t.Context(), p.Dialer, req)
	brokertest.Must(0, err)(p.t)
	row.TenantID = "default"
	brokertest.Must(secret.Store(p.t.Context(), db.New(p.Postgres), p.Vault, row, plain, credentials))(p.t)
}

func (p *provider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.asked++
	w.Header().Set("Content-Type", "application/json")
	_, password, _ := r.BasicAuth()
	if p.inBody {
		password = r.PostFormValue("client_secret")
	}
	refusal := p.refusal
	switch {
	case password != "client-secret" || r.PostFormValue("scope") != "a b":
		refusal = `{"error": "invalid_client"}`
	case r.PostFormValue("grant_type") == "refresh_token" && r.PostFormValue("refresh_token") != fmt.Sprint("refresh-", p.issued):
		refusal = `{"error": "invalid_grant", "error_description": "it was used twice"}`
	}
	if refusal != "" {
		w.WriteHeader(http.StatusBadRequest)
		fmt.Fprint(w, refusal)
		return
	}
	p.issued++
	p.before()
	fmt.Fprintf(w, `{"access_token": "access-%d", "refresh_token": "refresh-%[1]d", "expires_in": 3600}`, p.issued)
}

func (p *provider) change(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
}

func (p *provider) broker() *Source { return New(p.Postgres, p.Vault, p.Dialer) }

func (p *provider) row() db.Secret {
	return brokertest.Must(db.New(p.Postgres).SecretGet(p.t.Context(), db.SecretGetParams{TenantID: "default", Name: p.name}))(p.t)
}

func (p *provider) makeDue() {
	brokertest.Must(p.Postgres.Exec(p.t.Context(), "UPDATE secrets SET token_due_time = 'epoch' WHERE name = $1", p.name))(p.t)
}

func (p *provider) want(access string, asked int) {
	p.t.Helper()
	token, err := p.broker().Get(p.t.Context(), p.row(), new(policy.Policy))
	got := token.Access
	if err != nil {
		got = err.Error()
	}
	p.change(func() {
		if !strings.HasSuffix(got, access) || p.asked != asked {
			p.t.Errorf("got %q after %d requests, want %q after %d", got, p.asked, access, asked)
		}
	})
}

func TestTokens(t *testing.T) {
	rig := brokertest.New(t)

	t.Run("one renewal however many race", func(t *testing.T) {
		p := newProvider(t, rig, "refresh-0")
		brokers := []*Source{p.broker(), p.broker(), p.broker()}
		for round := 1; round <= 5; round++ {
			row := p.row()
			var requests sync.WaitGroup
			for i := range 300 {
				requests.Go(func() {
					token, err := brokers[i%3].Get(t.Context(), row, new(policy.Policy))
					if token.Access != fmt.Sprint("access-", round) {
						t.Errorf("round %d: got %q, %v", round, token.Access, err)
					}
				})
			}
			requests.Wait()
			p.want(fmt.Sprint("access-", round), round)
			p.makeDue()
		}
	})

	t.Run("client credentials in the body", func(t *testing.T) {
		p := newProvider(t, rig, "")
		p.change(func() { p.inBody = true })
		p.want("access-1", 2)
	})

	t.Run("a refusal has its cause and no secret", func(t *testing.T) {
		p := newProvider(t, rig, "refresh-0")
		p.change(func() { p.refusal = `{"error": "invalid_grant", "error_description": "refresh-0 is\nrevoked"}` })
		p.want("the provider answered 400 invalid_grant: ********* is?revoked", 1)
		p.want("is?revoked", 1)
		p.change(func() { p.refusal = "" })
		p.makeDue()
		p.want("access-1", 2)

		// A token that is still valid outlasts an outage, and the refresh token is kept.
		p.change(func() { p.refusal = "<html>refresh-1" })
		p.makeDue()
		p.want("access-1", 3)
		if problem := p.row().TokenProblem; problem != "the provider answered 400" {
			t.Errorf("the problem is %q", problem)
		}
		p.change(func() { p.refusal = "" })
		p.makeDue()
		p.want("access-2", 4)
	})

	t.Run("the cap's addresses hold", func(t *testing.T) {
		p := newProvider(t, rig, "")
		capped := brokertest.Must(policy.Compile(&fleetv1.Policy{Cap: &airlockv1.EgressPolicy{Deny: []string{"127.0.0.1"}}}))(t)
		_, _ = p.broker().Get(t.Context(), p.row(), capped.CapAlone())
		p.want(`its address is denied by the rule "127.0.0.1"`, 0)
	})

	t.Run("a refused token is renewed, but not at once", func(t *testing.T) {
		p := newProvider(t, rig, "")
		token := brokertest.Must(p.broker().Get(t.Context(), p.row(), new(policy.Policy)))(t)
		p.broker().Doubt(t.Context(), token)
		if row := p.row(); row.TokenDueTime.Sub(row.TokenAskTime) != minLife {
			t.Errorf("it is due after %s", row.TokenDueTime.Sub(row.TokenAskTime))
		}
	})

	t.Run("a secret that is set meanwhile keeps nothing of the old", func(t *testing.T) {
		p := newProvider(t, rig, "refresh-0")
		p.change(func() { p.before = func() { p.set("another-grant") } })
		p.want("access-1", 1)
		if p.row().Token != nil {
			t.Error("the old grant's token was stored")
		}
	})

	t.Run("setting the same grant again keeps its latest refresh token", func(t *testing.T) {
		p := newProvider(t, rig, "refresh-0")
		p.change(func() { p.before = sync.OnceFunc(func() { p.set("refresh-0") }) })
		p.want("access-1", 1)
		p.set("refresh-0")
		p.want("access-2", 2)
	})

	t.Run("a late failure overwrites no newer token", func(t *testing.T) {
		p := newProvider(t, rig, "refresh-0")
		stale := p.row()
		p.want("access-1", 1)
		// As a broker does that took the lease over while the first could not yet store its token.
		brokertest.Must(p.broker().renew(t.Context(), stale, new(policy.Policy)))(t)
		p.makeDue()
		p.want("access-2", 3)
	})

	t.Run("a request that leaves loses no refresh token", func(t *testing.T) {
		p := newProvider(t, rig, "refresh-0")
		ctx, leave := context.WithCancel(t.Context())
		p.change(func() { p.before = leave })
		_, _ = p.broker().Get(ctx, p.row(), new(policy.Policy))
		p.want("access-1", 1)
		p.makeDue()
		p.want("access-2", 2)
	})

	t.Run("a token is used only once it is stored", func(t *testing.T) {
		p := newProvider(t, rig, "refresh-0")
		stopped := make(chan struct{})
		p.change(func() {
			p.before = sync.OnceFunc(func() {
				rig.Server.Stop(syscall.SIGINT)
				close(stopped)
			})
		})
		row, got := p.row(), make(chan Token, 1)
		go func() {
			token, _ := p.broker().Get(t.Context(), row, new(policy.Policy))
			got <- token
		}()
		<-stopped
		select {
		case token := <-got:
			t.Fatalf("with the database down, it gave %q", token.Access)
		case <-time.After(5 * pollInterval): // Nothing is to happen, so there is no event to wait for.
		}
		brokertest.Must(0, rig.Server.Start())(t)
		if token := <-got; token.Access != "access-1" {
			t.Fatalf("got %q", token.Access)
		}
		rig.Postgres.Reset()
		p.makeDue()
		p.want("access-2", 2)
	})
}
