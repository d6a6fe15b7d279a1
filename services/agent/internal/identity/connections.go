package identity

import (
	"encoding/hex"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/vishvananda/netlink"

	"github.com/airlock/airlock/pkg/guest"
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
	for _, path := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		table, _ := os.ReadFile(path)
		for _, ends := range outward(string(table)) {
			err = errors.Join(err, netlink.SocketDestroy(net.TCPAddrFromAddrPort(ends[0]), net.TCPAddrFromAddrPort(ends[1])))
		}
	}
	return err
}

// outward picks from the kernel's table the connections that wait on another machine.
func outward(table string) (found [][2]netip.AddrPort) {
	const established, finWait2 = "01", "05"
	for line := range strings.Lines(table) {
		if f := strings.Fields(line); len(f) > 3 && (f[3] == established || f[3] == finWait2) {
			local, remote := parseEnd(f[1]), parseEnd(f[2])
			if local.Addr() == guest.Workload.Guest && remote.Addr().Is4() && remote.Addr() != local.Addr() && !remote.Addr().IsLoopback() {
				found = append(found, [2]netip.AddrPort{local, remote})
			}
		}
	}
	return found
}

// parseEnd reads ADDRESS:PORT in hex, with the address in little-endian words.
func parseEnd(text string) netip.AddrPort {
	address, port, _ := strings.Cut(text, ":")
	raw, _ := hex.DecodeString(address)
	for word := range slices.Chunk(raw, 4) {
		slices.Reverse(word)
	}
	addr, _ := netip.AddrFromSlice(raw)
	number, _ := strconv.ParseUint(port, 16, 16)
	return netip.AddrPortFrom(addr.Unmap(), uint16(number))
}
