package outbound

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/policy"
)

// resolving gives a name's addresses, those of IPv6 after a delay.
func resolving(addresses string, ipv6Delay time.Duration) func(context.Context, string, string) ([]netip.Addr, error) {
	return func(ctx context.Context, network, _ string) (addrs []netip.Addr, _ error) {
		if network == "ip6" {
			select {
			case <-time.After(ipv6Delay):
			case <-ctx.Done():
				return nil, &net.DNSError{IsTimeout: true}
			}
		}
		for text := range strings.FieldsSeq(addresses) {
			if addr := netip.MustParseAddr(text); addr.Is6() == (network == "ip6") {
				addrs = append(addrs, addr)
			}
		}
		return addrs, nil
	}
}

// No packet is sent, and the clock is the test's. An address that ends in 1 answers, one
// that ends in 2 refuses, one that ends in 3 answers after a second, and others are silent.
func TestAddressesAreTriedAsRFC8305Says(t *testing.T) {
	for _, c := range []struct {
		addresses string
		ipv6Delay time.Duration
		want      string
	}{
		{"11.0.0.9 11.0.0.1", 0, "0s 11.0.0.9, 250ms 11.0.0.1: 11.0.0.1"},
		{"11.0.0.2 11.0.0.1", 0, "0s 11.0.0.2, 0s 11.0.0.1: 11.0.0.1"},
		{"11.0.0.3 11.0.0.9", 0, "0s 11.0.0.3, 250ms 11.0.0.9: 11.0.0.3"},
		{"11.0.0.9 11.0.0.1 2400::9 2400::8", 10 * time.Millisecond,
			"10ms 2400::9, 260ms 11.0.0.9, 510ms 2400::8, 760ms 11.0.0.1: 11.0.0.1"},
		{"11.0.0.1 2400::1", time.Hour, "50ms 11.0.0.1: 11.0.0.1"},
		{"11.0.0.9 2400::1", time.Second, "50ms 11.0.0.9, 1s 2400::1: 2400::1"},
		{"10.0.0.1 11.9.0.1 11.0.0.1", 0, "0s 11.0.0.1: 11.0.0.1"},
		{"64:ff9b::a00:1 64:ff9b::b09:1 64:ff9b::b00:1", 0, "0s 64:ff9b::b00:1: 11.0.0.1"},
		{"11.0.0.9", 0, "0s 11.0.0.9: i/o timeout"},
		{"11.0.0.2", 0, "0s 11.0.0.2: connection refused"},
		{"10.0.0.1", time.Second, ": its address is private or special, and not opened by AIRLOCK_EGRESS_ALLOW_PRIVATE"},
		{"", 0, ": no such host"},
	} {
		synctest.Test(t, func(t *testing.T) {
			var mu sync.Mutex
			var tried []string
			start := time.Now()
			d := &Dialer{lookUp: resolving(c.addresses, c.ipv6Delay), ownTime: start.Add(time.Hour)}
			d.connect = func(ctx context.Context, address string) (net.Conn, error) {
				host, _, _ := net.SplitHostPort(address)
				mu.Lock()
				tried = append(tried, fmt.Sprint(time.Since(start), " ", host))
				mu.Unlock()
				switch host[len(host)-1] {
				case '2':
					return nil, syscall.ECONNREFUSED
				case '3':
					time.Sleep(time.Second)
				case '8', '9':
					<-ctx.Done()
					return nil, errTimeout
				}
				conn, _ := net.Pipe()
				return conn, nil
			}
			rules, _ := policy.Compile(&fleetv1.Policy{Rules: &airlockv1.EgressPolicy{Deny: []string{"11.9.0.0/16"}}})
			_, addr, err := d.Dial(t.Context(), policy.Target{Name: "a.test", Port: 443}, rules)
			outcome := addr.String()
			if err != nil {
				outcome = err.Error()
			}
			synctest.Wait()
			if got := strings.Join(tried, ", ") + ": " + outcome; got != c.want {
				t.Errorf("%s:\ngot  %s\nwant %s", c.addresses, got, c.want)
			}
		})
	}
}

// A listener whose queue is full drops packets, as a dead host does.
func TestADeadFirstAddressIsNotWaitedFor(t *testing.T) {
	live, err := net.Listen("tcp4", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer live.Close()
	port := live.Addr().(*net.TCPAddr).Port
	dead, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer syscall.Close(dead)
	at := &syscall.SockaddrInet4{Port: port, Addr: [4]byte{127, 0, 0, 2}}
	if err := errors.Join(syscall.Bind(dead, at), syscall.Listen(dead, 0)); err != nil {
		t.Fatal(err)
	}
	filler, err := net.Dial("tcp4", fmt.Sprint("127.0.0.2:", port))
	if err != nil {
		t.Fatal(err)
	}
	defer filler.Close()

	firstEnded := make(chan error, 1)
	d := &Dialer{ranges: Ranges{Open: prefixes("127.0.0.0/8")}, lookUp: resolving("127.0.0.2 127.0.0.1", 0)}
	d.connect = func(ctx context.Context, address string) (net.Conn, error) {
		conn, err := connectDirectly(ctx, address)
		if strings.HasPrefix(address, "127.0.0.2") {
			firstEnded <- err
		}
		return conn, err
	}
	conn, addr, err := d.Dial(t.Context(), policy.Target{Name: "a.test", Port: uint16(port)}, new(policy.Policy))
	if err != nil {
		t.Fatal(err)
	}
	conn.Close()
	if first := <-firstEnded; addr.String() != "127.0.0.1" || !errors.Is(first, context.Canceled) {
		t.Errorf("it reached %s, and the first attempt ended with %v", addr, first)
	}
}
