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
	if len(p) <= recordBytes || !c.raw.hold() {
		return c.Conn.Write(p)
	}
	n, err := c.Conn.Write(p)
	return n, cmp.Or(c.raw.release(), err)
}

// cork gathers writes between hold and release, and sends them a batch at a time. TLS also writes as it reads.
type cork struct {
	net.Conn
	mu sync.Mutex
	// held is nil unless it is gathering.
	held []byte
}

// hold reports false if it was gathering already.
func (c *cork) hold() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.held != nil {
		return false
	}
	c.held = batches.Get().(*[batchBytes]byte)[:0]
	return true
}

func (c *cork) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.held)+len(p) > cap(c.held) {
		if err := c.send(); err != nil {
			return 0, err
		}
	}
	if len(p) > cap(c.held) {
		return c.Conn.Write(p)
	}
	c.held = append(c.held, p...)
	return len(p), nil
}

// send needs c.mu.
func (c *cork) send() error {
	if len(c.held) == 0 {
		return nil
	}
	_, err := c.Conn.Write(c.held)
	c.held = c.held[:0]
	return err
}

func (c *cork) release() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.held == nil {
		return nil
	}
	err := c.send()
	batches.Put((*[batchBytes]byte)(c.held[:batchBytes]))
	c.held = nil
	return err
}
