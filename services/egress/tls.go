package egress

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/policy"
)

// serveTLS checks the name in the handshake, and opens the stream unless a rule
// exempts it.
func (s *sandbox) serveTLS(l *leg) {
	_ = l.SetDeadline(time.Now().Add(greetingDeadline))
	hello, err := peekHello(l)
	if err != nil {
		s.journal.refuse(l.entry("tls"), policy.Verdict{Reason: "its TLS handshake is malformed"})
		l.Close()
		return
	}
	// An address has no name in TLS. Some clients send it all the same.
	name, _ := policy.Name(hello.ServerName)
	if t := l.target; t.Name != "" && name != t.Name || t.Name == "" && hello.ServerName != "" && hello.ServerName != t.Host() {
		reason := fmt.Sprintf("the TLS handshake names %.100q, on a connection to %s", hello.ServerName, t)
		s.journal.refuse(l.entry("tls"), policy.Verdict{Reason: reason})
		const unrecognizedName = "\x15\x03\x03\x00\x02\x02\x70" // As a fatal alert.
		_, _ = io.WriteString(l, unrecognizedName)
		l.Close()
		return
	}

	if p := s.policy.Load(); p.Passthrough(l.target) && p.Opaque(l.target).Allowed {
		_ = l.SetDeadline(time.Time{})
		if t := s.openTunnel(l, "tls"); t != nil {
			t.run()
		}
		return
	}
	inner, err := s.terminate(l, hello.SupportedProtos)
	if err != nil {
		s.journal.record(l.entry("tls"), s.policy.Load().Connect(l.target), err)
		l.Close()
		return
	}
	_ = l.SetDeadline(time.Time{})
	s.dispatch(&leg{Conn: outbound.Peekable(inner), target: l.target, reset: l.reset, hungUp: l.hungUp, secure: true, protocol: inner.ConnectionState().NegotiatedProtocol})
}

func (s *sandbox) terminate(l *leg, offered []string) (*corkedTLS, error) {
	cert, err := s.minter.certificate(s.life, l.target)
	if err != nil {
		return nil, err
	}
	raw := &cork{Conn: l}
	conn := tls.Server(raw, &tls.Config{
		MinVersion: tls.VersionTLS12, Certificates: []tls.Certificate{*cert}, SessionTicketsDisabled: true,
		// Whatever else the client speaks is then asked of the host.
		NextProtos: slices.Concat([]string{"h2", "http/1.1"}, offered),
	})
	if err := conn.HandshakeContext(s.life); err != nil {
		return nil, fmt.Errorf("the guest ended the handshake (%w); if it pins certificates, use a passthrough rule", err)
	}
	return &corkedTLS{conn, raw}, nil
}

// peekHello has crypto/tls parse the ClientHello, and leaves its bytes to be read again.
func peekHello(l *leg) (hello *tls.ClientHelloInfo, err error) {
	var seen bytes.Buffer
	enough := errors.New("enough")
	err = tls.Server(listenOnly{l, io.TeeReader(l.Conn, &seen)}, &tls.Config{
		GetConfigForClient: func(h *tls.ClientHelloInfo) (*tls.Config, error) {
			hello = h
			return nil, enough
		},
	}).Handshake()
	if hello == nil {
		return nil, err
	}
	l.Conn = &outbound.Conn{Conn: l.Conn, Reader: bufio.NewReader(io.MultiReader(&seen, l.Conn))}
	return hello, nil
}

type listenOnly struct {
	net.Conn
	r io.Reader
}

func (c listenOnly) Read(p []byte) (int, error) { return c.r.Read(p) }
func (listenOnly) Write(p []byte) (int, error)  { return len(p), nil }
