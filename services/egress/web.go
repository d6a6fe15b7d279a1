package egress

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"slices"

	"github.com/airlock/airlock/pkg/credential"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/policy"
)

// handOff is a listener for connections that have been accepted already.
type handOff struct {
	net.Listener
	conns chan net.Conn
	done  <-chan struct{}
}

func (h *handOff) pass(conn net.Conn) {
	select {
	case h.conns <- conn:
	case <-h.done:
		conn.Close()
	}
}

func (h *handOff) Accept() (net.Conn, error) {
	select {
	case conn := <-h.conns:
		return conn, nil
	case <-h.done:
		return nil, net.ErrClosed
	}
}

// passToWeb gives a connection to the sandbox's HTTP server.
func (s *sandbox) passToWeb(l *leg) {
	s.web.pass(&outbound.HeadConn{Conn: l, Account: s.account, Refused: func(err error) {
		s.journal.record(l.entry("tcp"), policy.Verdict{}, err)
	}})
}

func (s *sandbox) serveWeb() {
	_ = outbound.NewServer(outbound.MaxHeaderBytes, s.serveRequest).Serve(s.web) // It ends with the sandbox.
}

// refuseRequest answers with a refusal. Over HTTP/2 a guest that reads no answers could leave
// 250 of them waiting on each connection, with their requests, so it loses the connection.
func (s *sandbox) refuseRequest(w http.ResponseWriter, r *http.Request, l *leg, reason string) {
	defer s.refusing.Add(-1)
	if s.refusing.Add(1) > maxRequests {
		l.reset()
		return
	}
	outbound.Refuse(w, l.target.Host(), &outbound.RefusedError{Reason: reason})
	if r.ProtoMajor == 2 {
		_ = http.NewResponseController(w).Flush() // It fails if the guest has left.
	}
}

func (s *sandbox) serveRequest(w http.ResponseWriter, r *http.Request, conn *outbound.HeadConn) {
	l := conn.Conn.(*leg)
	outbound.Disarm(r)
	entry := l.entry(l.scheme())
	meanings := outbound.Meanings(s.policy.Load(), l.target, r)
	entry.Method, entry.Path = r.Method, meanings[0].Path

	defer s.requests.Add(-1)
	tooMany := s.requests.Add(1) > maxRequests
	release, err := outbound.ChargeHead(s.account, r)
	if err != nil {
		entry.Status = http.StatusForbidden
		s.journal.record(entry, policy.Verdict{}, err)
		outbound.RefuseHead(w, r, conn, l.target.Host(), err)
		return
	}
	defer release()
	d := decision{Verdict: policy.Verdict{Reason: tooManyRequests}}
	if !tooMany {
		d = s.decide(r.Context(), question{
			target:   l.target,
			protocol: l.scheme(),
			shown:    outbound.Shown(meanings, r),
			left:     l.hungUp,
			judge:    func(p *policy.Policy) policy.Verdict { return outbound.Judge(p, l.target, r) },
		})
	}
	if !d.Allowed {
		entry.Status = http.StatusForbidden
		s.journal.refuse(entry, d.Verdict)
		s.refuseRequest(w, r, l, d.Reason)
		return
	}
	x := &exchange{w: w, entry: entry}
	if inner, secure := l.Conn.Conn.(*corkedTLS); secure && r.ProtoMajor == 1 {
		x.out = inner.raw
	}
	s.forward(x, r, l, d)
}

var tooManyRequests = fmt.Sprint("the sandbox has ", maxRequests, " requests in progress")

// forward sees an allowed request to its end.
func (s *sandbox) forward(x *exchange, r *http.Request, l *leg, d decision) {
	t, p := l.target, s.policy.Load()
	meanings := outbound.Meanings(p, t, r)
	var secrets []string
	if l.secure {
		for _, secret := range credential.Needed(p, t, meanings, r) {
			secrets = append(secrets, secret.Name)
		}
	}
	x.viaBroker = secrets != nil
	// Neither a hit, nor a connection to the broker or to a proxy, shows which address is reached.
	addressUnknown := func() bool { return x.cached.Load() || x.viaBroker || !l.secure && s.dialer.HasProxy() }
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	defer s.track(func(now *policy.Policy) bool {
		return stillAllowed(d.under(now), t, meanings, secrets) && (!addressUnknown() || !now.DeniesMoreAddresses(p))
	}, cancel)()

	hop := outbound.Hop{
		Transport: s.upstream, Scheme: l.scheme(), Address: t.String(), Account: s.account,
		Rewrite: x.sending, Answer: x.answered, Fail: x.failed,
	}
	// A worker of an earlier release does not say whose a sandbox is.
	if s.downloads != nil && s.tenant != "" {
		hop.Transport = s.throughCache(t, x)
		hop.Answer = func(resp *http.Response) error {
			s.downloads.Invalidate(s.tenant, l.scheme(), t.String(), r, resp.StatusCode)
			return x.answered(resp)
		}
	}
	if x.viaBroker {
		hop.Transport, hop.Address = s.toBroker, mtls.Broker.Hostname()
		hop.Rewrite = func(out *http.Request) {
			x.sending(out)
			out.Header.Set(credential.SandboxHeader, s.id)
			out.Header.Set(credential.GenerationHeader, fmt.Sprint(s.generation))
			out.Header.Set(credential.TargetHeader, t.String())
			if d.approval != "" {
				out.Header.Set(credential.ApprovalHeader, d.approval)
			}
		}
	}
	r = r.WithContext(ctx)
	r.Host = cmp.Or(r.Host, t.String())
	// Deferred, since an answer that breaks off ends the handler with a panic.
	defer func() {
		x.entry.SentBytes, x.entry.ReceivedBytes = x.sent.Load(), x.received.Load()
		x.entry.Cached = x.cached.Load()
		// A request that failed may have reached its host all the same.
		if !outbound.IsRefusal(x.err) {
			x.entry.Secrets = secrets
		}
		s.journal.record(x.entry, d.Verdict, x.err)
	}()
	outbound.Forward(x.w, r, hop)
}

func stillAllowed(p *policy.Policy, t policy.Target, meanings []policy.Request, secrets []string) bool {
	for _, req := range meanings {
		detached := func(name string) bool {
			return !slices.ContainsFunc(p.Secrets, func(s policy.Secret) bool { return s.Name == name && s.Covers(t, req) })
		}
		if !p.Request(t, req).Allowed || slices.ContainsFunc(secrets, detached) {
			return false
		}
	}
	return true
}
