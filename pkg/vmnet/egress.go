package vmnet

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

const (
	egressPort = 7071
	dnsPort    = 53
)

// EgressSockets opens the listener that gets every TCP connection of the guest's,
// and the socket that gets its DNS queries, to whatever address.
func (n *Namespace) EgressSockets() (tcp, dns *os.File, err error) {
	err = n.Do(func() (err error) {
		// A transparent socket keeps the address that was dialled as its own.
		if tcp, err = bound(unix.SOCK_STREAM, egressPort, unix.IP_TRANSPARENT); err != nil {
			return err
		}
		if err = unix.Listen(int(tcp.Fd()), 1024); err == nil {
			dns, err = bound(unix.SOCK_DGRAM, dnsPort, unix.IP_PKTINFO)
		}
		if err != nil {
			tcp.Close()
		}
		return err
	})
	if err != nil {
		return nil, nil, fmt.Errorf("open the egress sockets: %w", err)
	}
	return tcp, dns, nil
}

func bound(kind, port, option int) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_INET, kind|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_IP, option, 1),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1),
		unix.Bind(fd, &unix.SockaddrInet4{Port: port}),
	); err != nil {
		unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), "egress"), nil
}
