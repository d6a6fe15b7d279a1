package egress

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"time"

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

type legKey struct{}

// serveWeb gets TLS already opened, so to it HTTP/2 is always in the clear.
func (s *sandbox) serveWeb() {
	server := &http.Server{
		Handler: http.HandlerFunc(s.serveRequest), Protocols: new(http.Protocols), ErrorLog: outbound.Quiet,
		ConnContext:       func(ctx context.Context, c net.Conn) context.Context { return context.WithValue(ctx, legKey{}, c) },
		ReadHeaderTimeout: greetingDeadline, IdleTimeout: 5 * time.Minute, MaxHeaderBytes: outbound.MaxHeaderBytes,
		DisableGeneralOptionsHandler: true,
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	_ = server.Serve(s.web) // It ends with the sandbox.
}

func (s *sandbox) serveRequest(w http.ResponseWriter, r *http.Request) {
	l, p := r.Context().Value(legKey{}).(*leg), s.policy.Load()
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
	if !v.Allowed {
		entry.Status = http.StatusForbidden
		s.journal.refuse(entry, v)
		outbound.Refuse(w, t.Host(), &outbound.RefusedError{Reason: v.Reason})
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
