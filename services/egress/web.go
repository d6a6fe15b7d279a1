package egress

import (
	"cmp"
	"context"
	"errors"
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
	l, p := conn.Conn.(*leg), s.policy.Load()
	t, scheme := l.target, "http"
	if l.secure {
		scheme = "https"
	}
	outbound.Disarm(r)
	meanings := outbound.Meanings(r)
	entry := l.entry(scheme)
	entry.Method, entry.Path = r.Method, meanings[0].Path

	v := outbound.Judge(p, t, r)
	defer s.requests.Add(-1)
	if s.requests.Add(1) > maxRequests {
		v = policy.Verdict{Reason: fmt.Sprint("the sandbox has ", maxRequests, " requests in progress")}
	}
	release, err := outbound.ChargeHead(s.account, r)
	if err != nil {
		entry.Status = http.StatusForbidden
		s.journal.record(entry, v, err)
		outbound.RefuseHead(w, r, conn, t.Host(), err)
		return
	}
	defer release()
	if !v.Allowed {
		entry.Status = http.StatusForbidden
		s.journal.refuse(entry, v)
		s.refuseRequest(w, r, l, v.Reason)
		return
	}

	var secrets []string
	if l.secure {
		for _, secret := range credential.Needed(p, t, meanings, r) {
			secrets = append(secrets, secret.Name)
		}
	}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	defer s.track(func(now *policy.Policy) bool {
		// Only the broker knows which address it has dialled.
		return stillAllowed(now, t, meanings, secrets) && (secrets == nil || !now.DeniesMoreAddresses(p))
	}, cancel)()

	x := &exchange{w: w, entry: entry, viaBroker: secrets != nil}
	hop := outbound.Hop{Transport: s.upstream, Scheme: scheme, Address: t.String(), Rewrite: x.sending, Answer: x.answered, Fail: x.failed}
	hop.Account = s.account
	if x.viaBroker {
		hop.Transport, hop.Address = s.toBroker, mtls.Broker.Hostname()
		hop.Rewrite = func(out *http.Request) {
			x.sending(out)
			out.Header.Set(credential.SandboxHeader, s.id)
			out.Header.Set(credential.GenerationHeader, fmt.Sprint(s.generation))
			out.Header.Set(credential.TargetHeader, t.String())
		}
	}
	r.Host = cmp.Or(r.Host, t.String())
	// Deferred, since an answer that breaks off ends the handler with a panic.
	defer func() {
		entry.SentBytes, entry.ReceivedBytes = x.sent.Load(), x.received.Load()
		// A request that failed may have reached its host all the same.
		if _, refused := errors.AsType[*outbound.RefusedError](x.err); !refused {
			entry.Secrets = secrets
		}
		s.journal.record(entry, v, x.err)
	}()
	outbound.Forward(w, r.WithContext(ctx), hop)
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
