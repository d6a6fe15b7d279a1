package guest

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
)

// RaiseHostEnd configures the link's tap.
func (l Link) RaiseHostEnd(h *netlink.Handle, tap netlink.Link) error {
	if err := h.LinkSetHardwareAddr(tap, l.HostMAC); err != nil {
		return fmt.Errorf("set the MAC of %s: %w", l.Tap, err)
	}
	return raise(h, tap, l.Host, l.Guest, l.GuestMAC)
}

// RaiseGuestEnd configures the link's card.
func (l Link) RaiseGuestEnd(h *netlink.Handle, card netlink.Link) error {
	return raise(h, card, l.Guest, l.Host, l.HostMAC)
}

// raise gives both ends fixed neighbours, so a restored guest waits for no ARP.
func raise(h *netlink.Handle, dev netlink.Link, own, peer netip.Addr, peerMAC net.HardwareAddr) error {
	err := h.AddrAdd(dev, &netlink.Addr{IPNet: &net.IPNet{IP: own.AsSlice(), Mask: net.CIDRMask(30, 32)}})
	if err == nil {
		err = h.LinkSetUp(dev)
	}
	if err == nil {
		err = h.NeighSet(&netlink.Neigh{LinkIndex: dev.Attrs().Index, State: netlink.NUD_PERMANENT, IP: peer.AsSlice(), HardwareAddr: peerMAC})
	}
	if err != nil {
		return fmt.Errorf("raise %s: %w", dev.Attrs().Name, err)
	}
	return nil
}
