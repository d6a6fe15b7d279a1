// Package grpcmeter charges a budget for the large gRPC messages that are still arriving on
// a connection. gRPC holds all of a message before anyone sees it, so a peer that began
// one on each of its streams, and finished none, would otherwise meet no limit.
package grpcmeter

import (
	"encoding/binary"
	"net"
	"sync"

	"golang.org/x/net/http2"

	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/limits"
)

const (
	// freeBytes is the size up to which a message is not charged. It is above that of a stream's chunks.
	freeBytes = limits.ChunkBytes + 32<<10
	// prefixBytes is what gRPC puts before each message: a flag and a length.
	prefixBytes = 5
)

// NewBudget makes the budget for all the connections of one process.
func NewBudget() *budget.Budget {
	return budget.New(budget.Limits{
		Name:    "arriving",
		What:    "data in messages that have not arrived whole",
		Total:   limits.ArrivingBytes,
		Sandbox: limits.SandboxArrivingBytes,
	})
}

// Client meters the replies on a client's connection, which must not be encrypted.
// account is asked at each large message. Past the budget, reading fails.
func Client(conn net.Conn, account func() budget.Account) net.Conn {
	c := newConn(conn, account)
	c.sent.skip = len(http2.ClientPreface)
	return c
}

// Server is Client for the requests on a connection that a server has accepted.
func Server(conn net.Conn, account func() budget.Account) net.Conn {
	c := newConn(conn, account)
	c.received.skip = len(http2.ClientPreface)
	c.isServer = true
	return c
}

type meteredConn struct {
	net.Conn
	account  func() budget.Account
	isServer bool

	mu             sync.Mutex
	sent, received frameScanner
	// streams has those on which messages may still come. It is nil once the connection is closed.
	streams map[uint32]*message
	// newest is the last stream that was opened. Their numbers only grow.
	newest uint32
}

func newConn(conn net.Conn, account func() budget.Account) *meteredConn {
	return &meteredConn{Conn: conn, account: account, streams: map[uint32]*message{}}
}

func (c *meteredConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.mu.Lock()
	defer c.mu.Unlock()
	if refusal := c.received.scan(p[:n], c.noteData, c.noteReceived); refusal != nil {
		return 0, refusal
	}
	return n, err
}

// Write looks before it writes, so that a stream is known before its answer can come.
func (c *meteredConn) Write(p []byte) (int, error) {
	c.mu.Lock()
	_ = c.sent.scan(p, func(uint32, []byte) error { return nil }, c.noteSent) // Only data can be refused.
	c.mu.Unlock()
	return c.Conn.Write(p)
}

func (c *meteredConn) Close() error {
	c.mu.Lock()
	for id := range c.streams {
		c.endStream(id)
	}
	c.streams = nil
	c.mu.Unlock()
	return c.Conn.Close()
}

func (c *meteredConn) noteReceived(f frame) {
	if c.isServer {
		c.noteOpening(f)
	}
	if f.kind == http2.FrameRSTStream || f.endsStream() {
		c.endStream(f.stream)
	}
}

func (c *meteredConn) noteSent(f frame) {
	if !c.isServer {
		c.noteOpening(f)
	}
	// A server that has answered drops what else the client sends.
	if f.kind == http2.FrameRSTStream || c.isServer && f.endsStream() {
		c.endStream(f.stream)
	}
}

// noteOpening takes a frame of the client's.
func (c *meteredConn) noteOpening(f frame) {
	if f.kind == http2.FrameHeaders && f.stream > c.newest && c.streams != nil {
		c.newest = f.stream
		c.streams[f.stream] = new(message)
	}
}

func (c *meteredConn) endStream(id uint32) {
	if m := c.streams[id]; m != nil {
		m.release()
		delete(c.streams, id)
	}
}

func (c *meteredConn) noteData(stream uint32, data []byte) error {
	m := c.streams[stream]
	if m == nil {
		return nil // gRPC drops it too.
	}
	return m.add(data, c.account)
}

// message is the one that is arriving on a stream.
type message struct {
	prefix []byte
	// size is what its prefix says, and missing how much of that has yet to come.
	size, missing int64
	account       budget.Account
	charged       int64
}

// add takes the stream's next bytes, which may span messages.
func (m *message) add(data []byte, account func() budget.Account) error {
	for len(data) > 0 {
		if m.missing == 0 {
			data = m.addToPrefix(data)
			continue
		}
		n := min(int64(len(data)), m.missing)
		data = data[n:]
		m.missing -= n
		switch {
		case m.missing == 0:
			m.release()
		case m.size > freeBytes:
			if m.charged == 0 {
				m.account = account()
			}
			if err := m.account.Take(n); err != nil {
				return err
			}
			m.charged += n
		}
	}
	return nil
}

// addToPrefix returns what is left of data.
func (m *message) addToPrefix(data []byte) []byte {
	n := min(len(data), prefixBytes-len(m.prefix))
	m.prefix = append(m.prefix, data[:n]...)
	if len(m.prefix) == prefixBytes {
		m.size = int64(binary.BigEndian.Uint32(m.prefix[1:]))
		m.missing = m.size
		m.prefix = m.prefix[:0]
	}
	return data[n:]
}

func (m *message) release() {
	if m.charged > 0 {
		m.account.Release(m.charged)
		m.charged = 0
	}
}
