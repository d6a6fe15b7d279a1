// Package vmnet gives each VM a network namespace that holds its taps and has
// no uplink. The namespace has no name and no mount: it lasts as long as the
// VMM or an open Namespace, so no crash can leak it.
package vmnet

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/guest"
)

// Namespace is one VM's network.
type Namespace struct{ file *os.File }

// New makes a namespace with the taps of guest.Links, which owner may attach to.
func New(owner int) (*Namespace, error) {
	n := new(Namespace)
	err := confine.OnSpareThread(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return err
		}
		if err := furnish(owner); err != nil {
			return err
		}
		n.file, err = os.Open("/proc/thread-self/ns/net")
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("make a network namespace: %w", err)
	}
	return n, nil
}

// Of opens the namespace of a running VMM.
func Of(pid int) (*Namespace, error) {
	f, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", pid))
	if err != nil {
		return nil, err
	}
	return &Namespace{f}, nil
}

func furnish(owner int) error {
	for name, value := range map[string]string{
		"ipv4/ip_forward":                "0", // It is inherited from the host.
		"ipv4/icmp_ratelimit":            "0",
		"ipv4/tcp_retries2":              "255", // Eight hours, for a paused guest to acknowledge.
		"ipv6/conf/default/disable_ipv6": "1",
	} {
		if err := os.WriteFile("/proc/sys/net/"+name, []byte(value), 0); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	h, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer h.Close()
	for _, l := range guest.Links {
		tap := &netlink.Tuntap{
			LinkAttrs: netlink.LinkAttrs{Name: l.Tap},
			Mode:      netlink.TUNTAP_MODE_TAP,
			Flags:     netlink.TUNTAP_NO_PI | netlink.TUNTAP_VNET_HDR,
			Owner:     uint32(owner),
			Group:     uint32(owner),
		}
		if err := h.LinkAdd(tap); err != nil {
			return fmt.Errorf("add tap %s: %w", l.Tap, err)
		}
		if err := l.RaiseHostEnd(h, tap); err != nil {
			return err
		}
	}
	// With every address local, whatever a guest dials reaches the egress gateway's
	// sockets, or is refused at once instead of timing out.
	const loopback = 1
	if err := h.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loopback}}); err != nil {
		return err
	}
	everywhere := &net.IPNet{IP: net.IPv4zero, Mask: net.CIDRMask(0, 32)}
	if err := h.RouteAdd(&netlink.Route{LinkIndex: loopback, Dst: everywhere, Type: unix.RTN_LOCAL, Scope: netlink.SCOPE_HOST}); err != nil {
		return fmt.Errorf("add the local route: %w", err)
	}
	return installFirewall()
}

// File is the namespace, for starting a process in it.
func (n *Namespace) File() *os.File { return n.file }

// Do runs fn inside the namespace. Sockets that it opens stay there.
func (n *Namespace) Do(fn func() error) error {
	return confine.OnSpareThread(func() error {
		if err := unix.Setns(int(n.file.Fd()), unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("enter the network namespace: %w", err)
		}
		return fn()
	})
}

// OpenTap attaches to a link's tap, for a VMM that takes descriptors.
func (n *Namespace) OpenTap(l guest.Link) (tap *os.File, err error) {
	err = n.Do(func() error {
		request, err := unix.NewIfreq(l.Tap)
		if err != nil {
			return err
		}
		request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
		fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		tap = os.NewFile(uintptr(fd), l.Tap)
		if err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
			tap.Close()
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("open tap %s: %w", l.Tap, err)
	}
	return tap, nil
}

// DialAgent makes one attempt to connect to the guest's agent.
func (n *Namespace) DialAgent(ctx context.Context) (conn net.Conn, err error) {
	// No keep-alives: a paused guest answers none.
	dialer := net.Dialer{KeepAlive: -1}
	err = n.Do(func() (err error) {
		conn, err = dialer.DialTCP(ctx, "tcp4", netip.AddrPort{}, netip.AddrPortFrom(guest.Control.Guest, guest.AgentPort))
		return err
	})
	if err != nil {
		return nil, err
	}
	return conn, nil
}

// Close lets go of the namespace.
func (n *Namespace) Close() error { return n.file.Close() }

// Check reports why this host cannot make a VM's network.
func Check() error {
	n, err := New(0)
	if err != nil {
		return err
	}
	return n.Close()
}
