package egress

import (
	"net"

	"github.com/airlock/airlock/pkg/outbound"
)

// recordBytes is the most that one TLS record carries.
const recordBytes = 16 << 10

// readAhead takes all that a fast host has sent in one system call, where TLS asks for
// about a record at a time. It holds a buffer only while the host is ahead of the reader.
type readAhead struct {
	net.Conn
	// behind is set if the last read may have left bytes in the socket.
	behind bool
	buf    *[batchBytes]byte
	unread []byte
}

func (c *readAhead) Read(p []byte) (int, error) {
	if c.buf == nil && !c.behind {
		n, err := c.Conn.Read(p)
		c.behind = n == len(p) && n >= recordBytes
		return n, err
	}
	var err error
	if c.buf == nil {
		c.buf = batches.Get().(*[batchBytes]byte)
		var filled int
		filled, err = c.Conn.Read(c.buf[:]) // A socket gives bytes or an error, and never both.
		c.unread = c.buf[:filled]
		c.behind = filled >= recordBytes
	}
	n := copy(p, c.unread)
	c.unread = c.unread[n:]
	if len(c.unread) == 0 {
		batches.Put(c.buf)
		c.buf = nil
	}
	return n, err
}

func (c *readAhead) CloseWrite() error { return outbound.CloseWrite(c.Conn) }
