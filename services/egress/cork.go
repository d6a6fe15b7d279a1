package egress

import (
	"cmp"
	"crypto/tls"
	"net"
	"sync"
)

// corkedTLS sends all the records of one Write in one system call. Only one
// goroutine may write to it.
type corkedTLS struct {
	*tls.Conn
	raw *cork
}

func (c corkedTLS) Write(p []byte) (int, error) {
	const record = 16 << 10
	if len(p) <= record || len(p) > batchBytes/2 {
		return c.Conn.Write(p)
	}
	buf := batches.Get().(*[batchBytes]byte)
	defer batches.Put(buf)
	c.raw.hold(buf[:0])
	n, err := c.Conn.Write(p)
	return n, cmp.Or(c.raw.release(), err)
}

// cork gathers writes between hold and release. TLS also writes as it reads.
type cork struct {
	net.Conn
	mu   sync.Mutex
	held []byte
}

func (c *cork) hold(buf []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.held = buf
}

func (c *cork) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.held == nil {
		return c.Conn.Write(p)
	}
	c.held = append(c.held, p...)
	return len(p), nil
}

func (c *cork) release() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, err := c.Conn.Write(c.held)
	c.held = nil
	return err
}
