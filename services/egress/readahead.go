package egress

import (
	"net"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/airlock/airlock/pkg/outbound"
)

const (
	// recordBytes is the most that one TLS record carries.
	recordBytes = 16 << 10
	// maxReadAheads is how many of a sandbox's connections may hold a buffer at once. The others do without.
	maxReadAheads = 16
)

// readAhead takes all that a fast host has sent in one system call, where TLS asks for
// about a record at a time. It takes a buffer only after a large read, and gives it back once that is empty.
type readAhead struct {
	net.Conn
	buffers *semaphore.Weighted

	// mu keeps Close from taking the buffer away from a read.
	mu sync.Mutex
	// behind is set if the last read may have left bytes in the socket.
	behind bool
	buf    *[batchBytes]byte
	unread []byte
}

func (c *readAhead) Read(p []byte) (n int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.buf == nil {
		if !c.behind || !c.buffers.TryAcquire(1) {
			n, err = c.Conn.Read(p)
			c.behind = n == len(p) && n >= recordBytes
			return n, err
		}
		c.buf = batches.Get().(*[batchBytes]byte)
		n, err = c.Conn.Read(c.buf[:]) // A socket gives bytes or an error, and never both.
		c.unread = c.buf[:n]
		c.behind = n >= recordBytes
	}
	n = copy(p, c.unread)
	c.unread = c.unread[n:]
	if len(c.unread) == 0 {
		c.release()
	}
	return n, err
}

// release needs c.mu.
func (c *readAhead) release() {
	if c.buf != nil {
		batches.Put(c.buf)
		c.buffers.Release(1)
		c.buf = nil
	}
}

func (c *readAhead) Close() error {
	err := c.Conn.Close() // It ends a read that waits.
	c.mu.Lock()
	defer c.mu.Unlock()
	c.release()
	return err
}

func (c *readAhead) CloseWrite() error { return outbound.CloseWrite(c.Conn) }
