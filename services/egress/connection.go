package egress

import (
	"errors"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/policy"
)

const (
	// greetingDeadline is how long a client may stay silent where it must speak first.
	greetingDeadline = time.Minute
	// serverFirstDelay is how long it may elsewhere, before the host is dialled in
	// case that speaks first.
	serverFirstDelay = 50 * time.Millisecond
)

// leg is a guest's connection, outside or inside its TLS.
type leg struct {
	*outbound.Conn
	target policy.Target
	// reset breaks the connection, so that the guest cannot take it for its end.
	reset func()
	// hungUp reports, without reading, whether the guest has closed its side.
	hungUp func() bool
	// spoke reports, without reading, whether bytes of the guest wait. It is nil inside TLS.
	spoke func() bool
	// secure is set inside TLS, and protocol is what was agreed there.
	secure   bool
	protocol string
}

func (l *leg) entry(protocol string) *airlockv1.EgressLogEntry {
	return &airlockv1.EgressLogEntry{Protocol: protocol, Host: l.target.Host(), Port: int32(l.target.Port)}
}

func (l *leg) scheme() string {
	if l.secure {
		return "https"
	}
	return "http"
}

func (s *sandbox) accept(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			daemon.Sleep(s.life, 100*time.Millisecond)
			continue
		}
		// The socket is transparent, so its own address is the one that was dialled.
		to := conn.LocalAddr().(*net.TCPAddr).AddrPort()
		t := policy.Target{Name: s.names.nameOf(to.Addr().Unmap()), Port: to.Port()}
		if t.Name == "" {
			t.Addr = to.Addr().Unmap()
		}
		if s.connections.Load() >= maxConnections || !s.connects.Allow() {
			s.journal.refuse((&leg{target: t}).entry("tcp"), policy.Verdict{Reason: "too many connections, open or per second"})
			reset(conn)
			time.Sleep(time.Millisecond) // A flood then overflows its queue, not our CPU.
			continue
		}
		go s.serve(&leg{
			Conn:   outbound.Peekable(s.admit(conn, t)),
			target: t,
			reset:  func() { reset(conn) },
			hungUp: func() bool { return hungUp(conn) },
			spoke:  func() bool { return hasUnread(conn) },
		})
	}
}

func reset(conn net.Conn) {
	_ = conn.(*net.TCPConn).SetLinger(0)
	conn.Close()
}

func hungUp(conn net.Conn) (closed bool) {
	raw, err := conn.(*net.TCPConn).SyscallConn()
	if err != nil {
		return true
	}
	err = raw.Control(func(fd uintptr) {
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}, 0)
		closed = n > 0
	})
	return closed || err != nil
}

func hasUnread(conn net.Conn) bool {
	var n int
	if raw, err := conn.(*net.TCPConn).SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { n, _ = unix.IoctlGetInt(int(fd), unix.SIOCINQ) })
	}
	return n > 0
}

// admit counts a connection, and has it end with the sandbox, or with the rule
// that allows it.
func (s *sandbox) admit(conn net.Conn, t policy.Target) net.Conn {
	s.connections.Add(1)
	// One that is refused from the start stays, to be told why.
	wasAllowed := s.policy.Load().Connect(t).Allowed
	untrack := s.track(func(p *policy.Policy) bool {
		return s.life.Err() == nil && (!wasAllowed || p.Connect(t).Allowed)
	}, func() { reset(conn) })
	return meteredConn{&trackedConn{Conn: conn, release: sync.OnceFunc(func() {
		untrack()
		s.connections.Add(-1)
	})}, s.meters, s.life}
}

func (s *sandbox) serve(l *leg) {
	var panicked error
	defer func() {
		if panicked != nil {
			l.reset()
			l.Close()
		}
	}()
	defer daemon.Recover(s.life, "serve a guest's connection", &panicked)
	if l.target.Port == dnsPort {
		s.serveDNSStream(l)
		return
	}
	s.dispatch(l)
}

// dispatch finds out what a guest speaks, and sees the connection to its end.
func (s *sandbox) dispatch(l *leg) {
	onlyWeb := l.target.Web() || l.protocol == "h2" || l.protocol == "http/1.1"
	p := s.policy.Load()
	opaque := !onlyWeb && p.IfApproved().Opaque(l.target).Allowed
	patience := greetingDeadline
	if opaque && p.Opaque(l.target).Allowed {
		patience = serverFirstDelay
	} else if !onlyWeb && !p.Connect(l.target).Allowed {
		patience = 10 * serverFirstDelay // Time enough to be told why, if it speaks HTTP.
	}
	speech := sniff(l.Conn, patience)

	var early *tunnel
	if speech == silence && opaque {
		if early = s.openTunnel(l, "tcp"); early == nil {
			return
		}
		// The client may still turn out to speak TLS or HTTP, after a slow start or to
		// get past the checks. Then the host must see none of it on this connection.
		if speech = sniff(l.Conn, 0); speech == speaksTLS && !l.secure || speech == speaksHTTP {
			early.abandon()
		}
	}
	switch {
	case speech == speaksTLS && !l.secure:
		s.serveTLS(l)
	case speech == speaksHTTP, onlyWeb && speech != silence:
		s.passToWeb(l)
	case onlyWeb:
		l.Close()
	case early != nil:
		early.run()
	default:
		if t := s.openTunnel(l, "tcp"); t != nil {
			t.run()
		}
	}
}
