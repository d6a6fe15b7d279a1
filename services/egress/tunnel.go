package egress

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/policy"
)

// tunnel carries bytes that are not HTTP, or that may not be opened.
type tunnel struct {
	s        *sandbox
	guest    *leg
	host     net.Conn
	protocol string
	unopened bool
	untrack  func()

	abandoned atomic.Bool
	// received is set once downDone is closed.
	received int64
	downDone chan struct{}
}

// openTunnel dials, and starts to pass on what the host says. On failure it logs
// why, closes the guest's connection and returns nil.
func (s *sandbox) openTunnel(l *leg, protocol string) *tunnel {
	// A TLS stream that is left unopened is only so while a rule says to.
	unopened := protocol == "tls"
	if l.secure {
		protocol = "tls"
	}
	judge := func(p *policy.Policy) policy.Verdict { return p.Opaque(l.target) }
	// A client that has said something may have closed only its own side, and wait for the answer.
	silent := l.Reader.Buffered() == 0
	// It may also speak while it waits. Inside TLS that cannot be told from the alert that closes.
	left := func() bool { return silent && l.hungUp() && (l.secure || !l.spoke()) }
	d := s.decide(s.life, question{target: l.target, protocol: protocol, judge: judge, left: left})
	v := d.Verdict
	if !v.Allowed {
		s.journal.refuse(l.entry(protocol), v)
		l.Close()
		return nil
	}
	host, err := s.dialFor(l)
	s.journal.record(l.entry(protocol), v, err)
	if err != nil {
		l.Close()
		return nil
	}
	t := &tunnel{s: s, guest: l, host: host, protocol: protocol, unopened: unopened, downDone: make(chan struct{})}
	t.untrack = s.track(func(p *policy.Policy) bool {
		return judge(d.under(p)).Allowed && (!unopened || p.Passthrough(l.target))
	}, t.cut)
	go t.down()
	return t
}

func (s *sandbox) dialFor(l *leg) (net.Conn, error) {
	conn, err := s.dial(s.life, l.target)
	if err != nil || !l.secure {
		return conn, err
	}
	config := s.dialer.TLS(l.target.Host())
	if l.protocol != "" {
		config.NextProtos = []string{l.protocol}
	}
	ctx, cancel := context.WithTimeout(s.life, greetingDeadline)
	defer cancel()
	secure := tls.Client(conn, config)
	if err := secure.HandshakeContext(ctx); err != nil {
		conn.Close()
		return nil, err
	}
	return secure, nil
}

// cut makes both directions fail, and so has run close them.
func (t *tunnel) cut() {
	t.guest.reset()
	_ = t.host.SetDeadline(time.Now())
}

func (t *tunnel) down() {
	defer close(t.downDone)
	switch err := t.copyDown(); {
	case t.abandoned.Load():
	case err != nil:
		t.cut()
	default:
		_ = t.guest.CloseWrite()
	}
}

func (t *tunnel) copyDown() (err error) {
	defer daemon.Recover(t.s.life, "pass on what a host says", &err)
	t.received, err = io.Copy(t.guest, t.host)
	return err
}

// abandon drops the host's connection, and leaves the guest's.
func (t *tunnel) abandon() {
	t.abandoned.Store(true)
	t.untrack()
	t.host.Close()
	<-t.downDone
}

// run passes on what the guest says, until both directions have ended.
func (t *tunnel) run() {
	defer t.untrack()
	defer t.guest.Close()
	defer t.host.Close()
	var said io.Reader = t.guest
	if !t.unopened { // A handshake may well hold "http/1.1".
		said = &notHTTP{Reader: said}
	}
	sent, err := io.Copy(t.host, said)
	if errors.Is(err, errHiddenHTTP) {
		t.s.journal.refuse(t.guest.entry(t.protocol), policy.Verdict{Reason: err.Error()})
		t.cut()
	} else if err != nil || outbound.CloseWrite(t.host) != nil {
		// A host that has stopped reading may still have said its last words.
		_ = t.host.SetReadDeadline(time.Now().Add(time.Second))
	}
	<-t.downDone
	entry := t.guest.entry(t.protocol)
	entry.Verdict, entry.SentBytes, entry.ReceivedBytes = airlockv1.EgressLogEntry_CLOSED, sent, t.received
	t.s.journal.add(entry)
}
