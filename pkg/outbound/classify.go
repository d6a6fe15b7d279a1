package outbound

import (
	"net/netip"
	"slices"
)

// special are the ranges of IANA's special-purpose registries that are not
// globally reachable, and those of IPv6 that hold an IPv4 address.
var special = prefixes(
	"0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12",
	"192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24", "192.168.0.0/16", "198.18.0.0/15", "198.51.100.0/24",
	"203.0.113.0/24", "224.0.0.0/3",
	"168.63.129.16/32", // Azure's host services, on an address that looks public.
	"2001::/23", "2001:db8::/32", "2002::/16", "3fff::/20",
)

// globalIPv6 leaves out loopback, local and mapped addresses, and NAT64.
var globalIPv6 = netip.MustParsePrefix("2000::/3")

// nat64 is the well-known prefix under which a translator offers IPv4 addresses (RFC 6052).
var nat64 = netip.MustParsePrefix("64:ff9b::/96")

// destination is where packets to an address end up.
func destination(addr netip.Addr) netip.Addr {
	if nat64.Contains(addr) {
		return netip.AddrFrom4([4]byte(addr.AsSlice()[12:]))
	}
	return addr.Unmap()
}

func prefixes(texts ...string) (all []netip.Prefix) {
	for _, text := range texts {
		all = append(all, netip.MustParsePrefix(text))
	}
	return all
}

func within(ranges []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Contains(addr) })
}

// Ranges is the operator's word on addresses.
type Ranges struct {
	// Open may be reached although they are private or the host's own.
	Open []netip.Prefix
	// Closed may not be reached, whatever else says.
	Closed []netip.Prefix
}

// Objection says why an address may not be dialled, or returns "". own are the
// host's addresses.
func (r Ranges) Objection(addr netip.Addr, own []netip.Addr) string {
	dialled := addr.Unmap()
	switch addr = destination(addr); {
	case !addr.IsValid() || addr.Zone() != "" || addr.IsUnspecified():
		return "not a host's address"
	case within(r.Closed, addr), within(r.Closed, dialled):
		return "closed by the operator"
	case within(r.Open, addr), within(r.Open, dialled):
		return ""
	case within(special, addr), addr.Is6() && !globalIPv6.Contains(addr):
		return "private or special, and not opened by AIRLOCK_EGRESS_ALLOW_PRIVATE"
	case slices.Contains(own, addr):
		return "the cluster's own, and not opened by AIRLOCK_EGRESS_ALLOW_PRIVATE"
	}
	return ""
}
