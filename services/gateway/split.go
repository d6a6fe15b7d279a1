package gateway

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/limits"
)

const (
	maxConnections = 20_000
	// greetingDeadline is how long a new connection may stay silent.
	greetingDeadline = 30 * time.Second
	// http2Greeting starts an HTTP/2 connection, and no HTTP/1 request.
	http2Greeting = "PRI "
)

// split sorts connections into HTTP/2, for gRPC's own server, and the rest. gRPC
// can also run under net/http, but there it buffers uploads without bound.
// Closing either listener closes both.
func split(listener net.Listener, secure *tls.Config) (grpcSide, httpSide net.Listener) {
	closed := make(chan struct{})
	h2, h1 := &branch{listener, make(chan net.Conn), closed}, &branch{listener, make(chan net.Conn), closed}
	go func() {
		defer close(closed)
		var open atomic.Int32
		for {
			conn, err := listener.Accept()
			switch {
			case errors.Is(err, net.ErrClosed):
				return
			case err != nil:
				slog.Warn("a connection was not accepted", "error", err)
				time.Sleep(100 * time.Millisecond)
			case open.Load() >= maxConnections:
				conn.Close()
			default:
				open.Add(1)
				go sort(&sniffedConn{Conn: conn, release: sync.OnceFunc(func() { open.Add(-1) })}, secure, h2, h1)
			}
		}
	}()
	return h2, h1
}

// sort opens TLS first. Where that is offered, only this machine may do without.
func sort(conn *sniffedConn, secure *tls.Config, h2, h1 *branch) {
	defer daemon.Recover(context.Background(), "sort a connection", nil)
	const tlsHandshake = 0x16
	_ = conn.SetDeadline(time.Now().Add(greetingDeadline))
	err := conn.sniff()
	switch {
	case err != nil || secure == nil:
	case conn.head[0] == tlsHandshake:
		conn = &sniffedConn{Conn: tls.Server(conn, secure), release: conn.release}
		err = conn.sniff()
	case !fromThisMachine(conn):
		_, _ = io.WriteString(conn, "HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\nThis server needs TLS; use https://\n")
		_ = conn.CloseWrite()
		_, _ = io.CopyN(io.Discard, conn, limits.HeaderBytes) // Or closing would reset the answer.
		err = errors.ErrUnsupported
	}
	if errors.Join(err, conn.SetDeadline(time.Time{})) != nil {
		conn.Close()
		return
	}
	to := h1
	if string(conn.head) == http2Greeting {
		to = h2
	}
	select {
	case to.conns <- conn:
	case <-to.closed:
		conn.Close()
	}
}

type branch struct {
	net.Listener
	conns  chan net.Conn
	closed chan struct{}
}

func (b *branch) Accept() (net.Conn, error) {
	select {
	case conn := <-b.conns:
		return conn, nil
	case <-b.closed:
		return nil, net.ErrClosed
	}
}

// sniffedConn gives back the bytes that were read to sort it.
type sniffedConn struct {
	net.Conn
	head    []byte
	release func()
}

func (c *sniffedConn) sniff() error {
	c.head = make([]byte, len(http2Greeting))
	_, err := io.ReadFull(c.Conn, c.head)
	return err
}

func (c *sniffedConn) Read(p []byte) (int, error) {
	if len(c.head) == 0 {
		return c.Conn.Read(p)
	}
	n := copy(p, c.head)
	c.head = c.head[n:]
	return n, nil
}

// TLS is nil on a plain connection.
func (c *sniffedConn) TLS() *tls.ConnectionState {
	if secure, ok := c.Conn.(*tls.Conn); ok {
		return new(secure.ConnectionState())
	}
	return nil
}

// CloseWrite lets net/http deliver its refusal of a body that is still arriving.
func (c *sniffedConn) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return nil
}

func (c *sniffedConn) Close() error {
	c.release()
	return c.Conn.Close()
}
