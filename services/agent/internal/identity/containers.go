package identity

import (
	"errors"
	"net"
	"path/filepath"
	"runtime"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// namespacePatterns are where Docker, and others such as Podman, keep their containers' networks.
var namespacePatterns = []string{"/run/docker/netns/*", "/run/netns/*"}

// resetInContainers is resetConnections for the other networks in the guest.
func resetInContainers() (err error) {
	for _, pattern := range namespacePatterns {
		paths, _ := filepath.Glob(pattern) // The patterns are our own.
		for _, path := range paths {
			err = errors.Join(err, resetIn(path))
		}
	}
	return err
}

func resetIn(namespace string) error {
	var open []*netlink.Socket
	err := inNamespace(namespace, func() error {
		v4, err := netlink.SocketDiagTCP(unix.AF_INET)
		v6, _ := netlink.SocketDiagTCP(unix.AF_INET6) // A kernel need not have IPv6.
		open = append(v4, v6...)
		return err
	})
	for _, s := range open {
		waits := s.State == netlink.TCP_ESTABLISHED || s.State == netlink.TCP_FIN_WAIT2
		if !waits || !isOutside(s.ID.Destination) {
			continue
		}
		local := &net.TCPAddr{IP: s.ID.Source, Port: int(s.ID.SourcePort)}
		remote := &net.TCPAddr{IP: s.ID.Destination, Port: int(s.ID.DestinationPort)}
		err = errors.Join(err, inNamespace(namespace, func() error { return netlink.SocketDestroy(local, remote) }))
	}
	return err
}

// isOutside reports whether the guest reaches an address through its gateway.
func isOutside(address net.IP) bool {
	if address.To4() == nil {
		return false
	}
	routes, _ := netlink.RouteGet(address)
	return len(routes) > 0 && routes[0].Gw != nil
}

// inNamespace runs do on a thread of its own, which then ends.
func inNamespace(path string, do func() error) error {
	handle, err := netns.GetFromPath(path)
	if err != nil {
		return err
	}
	defer handle.Close()
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		if err := netns.Set(handle); err != nil {
			done <- err
			return
		}
		done <- do()
	}()
	return <-done
}
