package outbound

import (
	"net/netip"
	"strings"
	"testing"
)

// These addresses are only ever classified, never dialled.
func TestObjection(t *testing.T) {
	ranges := Ranges{Open: prefixes("10.5.0.0/16"), Closed: prefixes("10.5.9.0/24", "11.1.0.0/16")}
	own := []netip.Addr{netip.MustParseAddr("11.2.0.1")}
	for want, addresses := range map[string]string{
		"": "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 169.253.255.255 172.15.255.255 172.32.0.0 198.20.0.0 223.255.255.255 " +
			"10.5.0.1 ::ffff:10.5.0.1 2400::1 64:ff9b::b00:1",
		"private": "0.0.0.1 10.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.0.0.1 169.254.169.254 172.16.0.0 172.31.255.255 192.0.0.192 " +
			"192.168.0.1 198.19.255.255 224.0.0.1 255.255.255.255 ::1 fe80::1 fd00:ec2::254 ff02::1 " +
			"::ffff:127.0.0.1 ::ffff:169.254.169.254 ::10.0.0.1 64:ff9b::a00:1 64:ff9b::a9fe:a9fe 64:ff9b:1::b00:1 2002:a00:1:: 2001::1 2001:db8::1",
		"not a host": "0.0.0.0 :: fe80::1%eth0",
		"operator":   "10.5.9.1 11.1.0.1 64:ff9b::b01:1",
		"own":        "11.2.0.1 ::ffff:11.2.0.1 64:ff9b::b02:1",
	} {
		for address := range strings.FieldsSeq(addresses) {
			if got := ranges.Objection(netip.MustParseAddr(address), own); !strings.Contains(got, want) || want == "" && got != "" {
				t.Errorf("%s: got %q, want %q", address, got, want)
			}
		}
	}
}
