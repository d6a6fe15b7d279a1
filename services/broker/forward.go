package broker

import (
	"context"
	"net"
	"net/http"
	"sync"

	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/credential"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/policy"
)

const maxPools = 1024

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
	if err == nil {
		needed, err = b.judge(g, t, r)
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

	u, err := b.open(g, t, r, needed)
	if err != nil {
		outbound.Refuse(w, t.Host(), err)
		return
	}
	send := outbound.RoundTripFunc(func(out *http.Request) (*http.Response, error) {
		return u.send(out, b.pools.get(g, b.dialer), account)
	})
	outbound.Forward(w, r, outbound.Hop{
		Transport: send, Scheme: "https", Address: t.String(), Account: account,
		Rewrite: func(*http.Request) {},
		Answer: func(resp *http.Response) error {
			u.noteStatus(resp, b.tokens)
			return u.hide(resp)
		},
		Fail: func(err error) { outbound.Refuse(w, t.Host(), u.hideIn(err)) },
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
