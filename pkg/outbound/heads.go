package outbound

import (
	"bytes"
	"context"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/budget"
)

// From RFC 9113.
const (
	http2Preface      = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
	frameHeadBytes    = 9
	frameHeaders      = 0x1
	frameContinuation = 0x9
	flagEndHeaders    = 0x4
)

// maxFrameBytes bounds the buffer that each HTTP/2 connection keeps for a frame.
const maxFrameBytes = 64 << 10

type connKey struct{}

// NewServer makes a server for HTTP/1 and HTTP/2, whose listener must give HeadConns.
// Those come with TLS already opened, so to the server HTTP/2 is always in the clear.
func NewServer(maxHeaderBytes int, serve func(http.ResponseWriter, *http.Request, *HeadConn)) *http.Server {
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			conn := r.Context().Value(connKey{}).(*HeadConn)
			conn.expectHead(false)
			serve(w, r, conn)
		}),
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, connKey{}, conn)
		},
		ConnState: func(conn net.Conn, state http.ConnState) {
			if state == http.StateIdle {
				conn.(*HeadConn).expectHead(true)
			}
		},
		Protocols:                    new(http.Protocols),
		HTTP2:                        &http.HTTP2Config{MaxReadFrameSize: maxFrameBytes},
		MaxHeaderBytes:               maxHeaderBytes,
		ReadHeaderTimeout:            time.Minute,
		IdleTimeout:                  5 * time.Minute,
		DisableGeneralOptionsHandler: true,
		ErrorLog:                     Quiet,
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	return server
}

// HeadConn charges for the head of a request while it is arriving, which no handler sees.
// If there is no room, reading fails with a RefusedError and the server drops the connection.
type HeadConn struct {
	net.Conn
	Account budget.Account
	// Refused, if set, is told of that failure.
	Refused func(error)

	mu sync.Mutex
	// unfinished is the cost of the head that is arriving, and charged what has been taken for it.
	unfinished, charged int64
	// err lasts, since the server reads on after some failures.
	err error
	// prefaceBytes is how much of HTTP/2's preface has come. It is -1 for HTTP/1.
	prefaceBytes int

	// For HTTP/1: whether a handler has the request, and else how much of the next head has come.
	handling         bool
	textBytes, lines int

	// For HTTP/2: the part of a frame's head that has come, what is left of its payload,
	// and whether a block of headers goes on in a further frame.
	frameHead   []byte
	payloadLeft int
	blockOpen   bool
}

// Read charges for what earlier reads brought. Only by reading on does the server show that
// those were all head, and not the start of a body.
func (c *HeadConn) Read(p []byte) (int, error) {
	if err := c.chargeUnfinished(); err != nil {
		return 0, err
	}
	n, err := c.Conn.Read(p)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unfinished = c.scan(p[:n])
	return n, err
}

func (c *HeadConn) chargeUnfinished() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return c.err
	}
	c.err = c.charge(c.unfinished)
	if c.err != nil && c.Refused != nil {
		c.Refused(c.err)
	}
	return c.err
}

// scan returns the cost of the head that is unfinished after data.
func (c *HeadConn) scan(data []byte) int64 {
	if c.prefaceBytes >= 0 && c.prefaceBytes < len(http2Preface) {
		n := min(len(data), len(http2Preface)-c.prefaceBytes)
		if string(data[:n]) == http2Preface[c.prefaceBytes:c.prefaceBytes+n] {
			c.prefaceBytes += n
			data = data[n:]
		} else {
			c.prefaceBytes = -1
		}
	}
	if c.prefaceBytes >= 0 {
		return c.scanFrames(data)
	}
	if !c.handling {
		c.textBytes += len(data)
		c.lines += bytes.Count(data, []byte("\n"))
	}
	return headCost(c.textBytes, c.lines)
}

// scanFrames takes an unfinished block for the largest, since a few bytes can stand for many fields.
func (c *HeadConn) scanFrames(data []byte) int64 {
	for len(data) > 0 {
		if len(c.frameHead) < frameHeadBytes {
			n := min(len(data), frameHeadBytes-len(c.frameHead))
			c.frameHead = append(c.frameHead, data[:n]...)
			data = data[n:]
			if len(c.frameHead) < frameHeadBytes {
				break
			}
			c.payloadLeft = int(c.frameHead[0])<<16 | int(c.frameHead[1])<<8 | int(c.frameHead[2])
		}
		n := min(len(data), c.payloadLeft)
		c.payloadLeft -= n
		data = data[n:]
		if c.payloadLeft > 0 {
			break
		}
		if kind, flags := c.frameHead[3], c.frameHead[4]; kind == frameHeaders || kind == frameContinuation {
			c.blockOpen = flags&flagEndHeaders == 0
		}
		c.frameHead = c.frameHead[:0]
	}
	if c.blockOpen {
		return headCost(MaxHeaderBytes, 0)
	}
	return 0
}

// charge needs c.mu. It makes cost the amount that is charged.
func (c *HeadConn) charge(cost int64) error {
	switch {
	case cost > c.charged:
		if err := take(c.Account, cost-c.charged); err != nil {
			return err
		}
	case cost < c.charged:
		c.Account.Release(c.charged - cost)
	}
	c.charged = cost
	return nil
}

// expectHead says whether HTTP/1's next bytes are a head, or belong to a request that is being handled.
func (c *HeadConn) expectHead(expected bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.prefaceBytes == len(http2Preface) {
		return
	}
	c.handling = !expected
	c.textBytes, c.lines, c.unfinished = 0, 0, 0
	_ = c.charge(0) // Releasing cannot fail.
}

// CloseWrite passes on the end of one direction.
func (c *HeadConn) CloseWrite() error { return CloseWrite(c.Conn) }

// Close gives back what is charged.
func (c *HeadConn) Close() error {
	c.mu.Lock()
	c.err = net.ErrClosed
	_ = c.charge(0) // Releasing cannot fail.
	c.mu.Unlock()
	return c.Conn.Close()
}
