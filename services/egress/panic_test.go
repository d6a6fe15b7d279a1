package egress

import (
	"errors"
	"io"
	"net"
	"testing"

	"github.com/miekg/dns"

	"github.com/airlock/airlock/pkg/outbound"
)

// A sandbox with no policy and no limiters panics on first use, which stands in for a bug.
func TestAPanicEndsOnlyItsConnectionOrLookup(t *testing.T) {
	s := &sandbox{life: t.Context()}
	ours, guest := net.Pipe()
	wasReset := false
	l := &leg{Conn: outbound.Peekable(ours), reset: func() { wasReset = true }}
	l.target.Port = dnsPort
	s.serve(l)
	if _, err := guest.Read(make([]byte, 1)); !errors.Is(err, io.EOF) || !wasReset {
		t.Errorf("the guest got %v; reset: %t", err, wasReset)
	}

	query, err := new(dns.Msg).SetQuestion("a.test.", dns.TypeA).Pack()
	if err != nil {
		t.Fatal(err)
	}
	if reply := s.answer(query); reply != nil {
		t.Errorf("got %q", reply)
	}
}
