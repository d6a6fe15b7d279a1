package identity

import (
	"errors"
	"net"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"

	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/services/agent/internal/sockets"
)

// Callers is a listener that knows its connections. In a new VM those of the old
// one look alive, and their streams would hold commands back.
type Callers struct {
	net.Listener
	open sync.Map
}

// Track wraps the agent's listener.
func Track(listener net.Listener) *Callers { return &Callers{Listener: listener} }

type caller struct {
	net.Conn
	of *Callers
}

// Accept implements net.Listener.
func (c *Callers) Accept() (net.Conn, error) {
	conn, err := c.Listener.Accept()
	if err != nil {
		return nil, err
	}
	c.open.Store(conn, nil)
	return caller{conn, c}, nil
}

func (c caller) Close() error {
	c.of.open.Delete(c.Conn)
	return c.Conn.Close()
}

func (c *Callers) closeAllBut(present net.Addr) {
	for key := range c.open.Range {
		if conn := key.(*net.TCPConn); conn.RemoteAddr().String() != present.String() {
			_ = conn.SetLinger(0)
			conn.Close()
		}
	}
}

// resetConnections breaks the workload's connections to the outside, whose other
// ends stayed with the old VM. A program that is reading would wait for ever.
func resetConnections() (err error) {
	for _, c := range outward(sockets.Read()) {
		err = errors.Join(err, netlink.SocketDestroy(net.TCPAddrFromAddrPort(c.Local), net.TCPAddrFromAddrPort(c.Remote)))
	}
	return errors.Join(err, resetInContainers())
}

// outward picks the connections that wait on another machine.
func outward(all []sockets.Socket) []sockets.Socket {
	return slices.DeleteFunc(all, func(c sockets.Socket) bool {
		local, remote := c.Local.Addr(), c.Remote.Addr()
		waits := c.State == sockets.Established || c.State == sockets.FinWait2
		return !waits || local != guest.Workload.Guest || !remote.Is4() || remote == local || remote.IsLoopback()
	})
}
