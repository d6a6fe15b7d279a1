// Package outbound is the one way out, for the egress gateway and the broker
// alike: it resolves a name, refuses private and special addresses, and dials the
// very address that it checked.
package outbound

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/policy"
)

const (
	dialDeadline = 20 * time.Second
	// maxAddresses is how many of each family are tried.
	maxAddresses = 8
	// ownRefresh is how soon a new address of the host's is known.
	ownRefresh = time.Second
)

// Dialer holds the operator's settings.
type Dialer struct {
	ranges Ranges
	roots  *x509.CertPool
	// lookUp takes the network "ip4", "ip6" or "ip".
	lookUp func(ctx context.Context, network, name string) ([]netip.Addr, error)
	// connect takes host:port, and goes through the proxy if there is one.
	connect func(ctx context.Context, address string) (net.Conn, error)
	proxy   *upstreamProxy

	mu      sync.Mutex
	own     []netip.Addr
	ownTime time.Time
}

// RefusedError means that an address may not be reached.
type RefusedError struct{ Reason string }

func (e *RefusedError) Error() string { return e.Reason }

// Dial connects to a target, and says at which address. That is the zero Addr if the proxy has chosen it.
func (d *Dialer) Dial(ctx context.Context, t policy.Target, p *policy.Policy) (net.Conn, netip.Addr, error) {
	ctx, cancel := context.WithTimeout(ctx, dialDeadline)
	defer cancel()
	if d.leavesToProxy(t) {
		if err := checkUnresolved(t.Name); err != nil {
			return nil, netip.Addr{}, err
		}
		conn, err := d.connect(ctx, t.String())
		return conn, netip.Addr{}, err
	}
	conn, addr, err := d.race(ctx, t.Port, d.resolve(ctx, t, p))
	// The guest is told why, but not the host's own address or its proxy's.
	if failure, ok := errors.AsType[*net.OpError](err); ok {
		err = failure.Err
	}
	return conn, destination(addr), err
}

// Check fails if Dial would refuse a target. It resolves a name, and connects to nothing.
func (d *Dialer) Check(ctx context.Context, t policy.Target, p *policy.Policy) error {
	if d.leavesToProxy(t) {
		return checkUnresolved(t.Name)
	}
	_, err := d.resolveAll(ctx, t, p)
	return err
}

// answer is the outcome of one lookup.
type answer struct {
	permitted []netip.Addr
	// err says why there are no addresses, or why one was left out.
	err error
}

var (
	errNoSuchHost = errors.New("no such host")
	errNoResolver = errors.New("the upstream resolver did not answer")
)

// resolve looks for both families of addresses at once. It closes the channel after the last answer.
func (d *Dialer) resolve(ctx context.Context, t policy.Target, p *policy.Policy) <-chan answer {
	answers := make(chan answer, 2)
	if t.Name == "" {
		answers <- d.sift([]netip.Addr{t.Addr}, t.Port, p)
		close(answers)
		return answers
	}
	var lookups sync.WaitGroup
	for _, network := range []string{"ip6", "ip4"} {
		lookups.Go(func() {
			// The dot keeps the host's search domains out of it.
			addrs, err := d.lookUp(ctx, network, t.Name+".")
			if _, filtered := errors.AsType[*net.AddrError](err); filtered && network == "ip6" {
				// Go counts an AAAA record that holds an IPv4 address under neither family.
				addrs, err = d.lookUp(ctx, "ip", t.Name+".")
			}
			if failure, ok := errors.AsType[*net.DNSError](err); ok && !failure.IsNotFound {
				answers <- answer{err: errNoResolver}
			} else if len(addrs) == 0 {
				answers <- answer{err: errNoSuchHost}
			} else {
				answers <- d.sift(addrs, t.Port, p)
			}
		})
	}
	go func() {
		lookups.Wait()
		close(answers)
	}()
	return answers
}

// resolveAll fails only if no address is permitted. Otherwise the answer's err is a refusal of another, or nil.
func (d *Dialer) resolveAll(ctx context.Context, t policy.Target, p *policy.Policy) (all answer, _ error) {
	ctx, cancel := context.WithTimeout(ctx, dialDeadline)
	defer cancel()
	for a := range d.resolve(ctx, t, p) {
		all.permitted = append(all.permitted, a.permitted...)
		all.err = moreTelling(all.err, a.err)
	}
	if len(all.permitted) == 0 {
		return answer{}, all.err
	}
	if !IsRefusal(all.err) {
		all.err = nil
	}
	return all, nil
}

// IsRefusal reports whether an error is, or wraps, a RefusedError.
func IsRefusal(err error) bool {
	_, refused := errors.AsType[*RefusedError](err)
	return refused
}

// moreTelling chooses between the errors of two lookups. That one family has no address says the least.
func moreTelling(a, b error) error {
	if a == nil || IsRefusal(b) || b != nil && errors.Is(a, errNoSuchHost) {
		return b
	}
	return a
}

// sift keeps the addresses that may be dialled.
func (d *Dialer) sift(addrs []netip.Addr, port uint16, p *policy.Policy) (a answer) {
	own, err := d.ownAddresses()
	if err != nil {
		return answer{err: err}
	}
	for _, addr := range addrs {
		addr = addr.Unmap()
		if objection := d.ranges.Objection(addr, own); objection != "" {
			a.err = &RefusedError{"its address is " + objection}
		} else if v := p.Address(destination(addr), port); !v.Allowed {
			a.err = &RefusedError{v.Reason}
		} else if len(a.permitted) < maxAddresses {
			a.permitted = append(a.permitted, addr)
		}
	}
	return a
}

func (d *Dialer) ownAddresses() ([]netip.Addr, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if time.Since(d.ownTime) < ownRefresh {
		return d.own, nil
	}
	found, err := net.InterfaceAddrs()
	if err != nil {
		return nil, err
	}
	d.own, d.ownTime = nil, time.Now()
	for _, a := range found {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil {
			d.own = append(d.own, prefix.Addr())
		}
	}
	return d.own, nil
}

// TLS is the configuration that verifies a host.
func (d *Dialer) TLS(host string, protocols ...string) *tls.Config {
	return &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: d.roots, ServerName: host, NextProtos: protocols}
}

// Conn is a connection whose next bytes can be looked at.
type Conn struct {
	net.Conn
	Reader *bufio.Reader
}

// Peekable wraps a connection.
func Peekable(conn net.Conn) *Conn { return &Conn{conn, bufio.NewReader(conn)} }

func (c *Conn) Read(p []byte) (int, error) { return c.Reader.Read(p) }

// CloseWrite passes on the end of one direction.
func (c *Conn) CloseWrite() error { return CloseWrite(c.Conn) }

// CloseWrite ends the sending side of a connection that has one, or else all of it.
func CloseWrite(conn io.Closer) error {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return conn.Close()
}
