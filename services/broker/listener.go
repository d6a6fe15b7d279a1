package broker

import (
	"context"
	"crypto/tls"
	"net"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/outbound"
)

const handshakeDeadline = time.Minute

// egressListener opens TLS itself, so that the heads of requests can be counted as they arrive.
type egressListener struct {
	net.Listener
	config  *tls.Config
	buffers *budget.Budget
}

func (l egressListener) Accept() (net.Conn, error) {
	raw, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	secure := tls.Server(raw, l.config)
	handshake := sync.OnceValue(func() error {
		ctx, cancel := context.WithTimeout(context.Background(), handshakeDeadline)
		defer cancel()
		return secure.HandshakeContext(ctx)
	})
	// A head names its sandbox only once it is whole, so until then its machine pays for it.
	machine, _, _ := net.SplitHostPort(raw.RemoteAddr().String())
	return &outbound.HeadConn{
		Conn:    egressConn{Conn: secure, tls: secure, handshake: handshake},
		Account: l.buffers.Account("machine "+machine, ""),
	}, nil
}

// egressConn is a connection from an egress gateway. Its first read waits for the handshake.
type egressConn struct {
	net.Conn
	tls       *tls.Conn
	handshake func() error
}

func (c egressConn) Read(p []byte) (int, error) {
	if err := c.handshake(); err != nil {
		return 0, err
	}
	return c.Conn.Read(p)
}

func (c egressConn) CloseWrite() error { return c.tls.CloseWrite() }
