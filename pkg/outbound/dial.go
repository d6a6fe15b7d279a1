// Package outbound is the one way out, for the egress gateway and the broker
// alike: it resolves a name, refuses private and special addresses, and dials the
// very address that it checked.
package outbound

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/policy"
)

const (
	dialDeadline = 20 * time.Second
	maxAddresses = 8
	// ownRefresh is how soon a new address of the host's is known.
	ownRefresh = time.Second
)

// Dialer holds the operator's settings.
type Dialer struct {
	ranges   Ranges
	resolver *net.Resolver
	roots    *x509.CertPool
	proxy    *url.URL

	mu      sync.Mutex
	own     []netip.Addr
	ownTime time.Time
}

// RefusedError means that an address may not be reached.
type RefusedError struct{ Reason string }

func (e *RefusedError) Error() string { return e.Reason }

// Dial connects to a target, and says at which address.
func (d *Dialer) Dial(ctx context.Context, t policy.Target, p *policy.Policy) (net.Conn, netip.Addr, error) {
	ctx, cancel := context.WithTimeout(ctx, dialDeadline)
	defer cancel()
	addrs, err := d.permitted(ctx, t, p)
	for i, addr := range addrs {
		// An address that does not answer leaves time for the others.
		deadline, _ := ctx.Deadline()
		attempt, cancel := context.WithTimeout(ctx, time.Until(deadline)/time.Duration(len(addrs)-i))
		var conn net.Conn
		conn, err = d.connect(attempt, netip.AddrPortFrom(addr, t.Port))
		if cancel(); err == nil {
			return conn, addr, nil
		}
	}
	// The guest is told why, but not the host's own address or its proxy's.
	if failure, ok := errors.AsType[*net.OpError](err); ok {
		err = failure.Err
	}
	return nil, netip.Addr{}, err
}

func (d *Dialer) permitted(ctx context.Context, t policy.Target, p *policy.Policy) (permitted []netip.Addr, err error) {
	addrs := []netip.Addr{t.Addr}
	if t.Name != "" {
		// The dot keeps the host's search domains out of it.
		if addrs, err = d.resolver.LookupNetIP(ctx, "ip", t.Name+"."); err != nil {
			if failure, ok := errors.AsType[*net.DNSError](err); ok && failure.IsNotFound {
				return nil, errors.New("no such host")
			}
			return nil, errors.New("the upstream resolver did not answer")
		}
	}
	own, err := d.ownAddresses()
	if err != nil {
		return nil, err
	}
	refusal := &RefusedError{"it has no address"}
	for _, addr := range addrs {
		addr = addr.Unmap()
		if objection := d.ranges.Objection(addr, own); objection != "" {
			refusal.Reason = "its address is " + objection
		} else if v := p.Address(addr, t.Port); !v.Allowed {
			refusal.Reason = v.Reason
		} else if len(permitted) < maxAddresses {
			permitted = append(permitted, addr)
		}
	}
	if permitted == nil {
		return nil, refusal
	}
	return permitted, nil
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

// connect asks a proxy for the address and not the name, which it might resolve
// to another.
func (d *Dialer) connect(ctx context.Context, to netip.AddrPort) (net.Conn, error) {
	if d.proxy == nil {
		return new(net.Dialer).DialContext(ctx, "tcp", to.String())
	}
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", d.proxy.Host)
	if err != nil {
		return nil, errors.New("the upstream proxy cannot be reached")
	}
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	req := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: to.String()}, Host: to.String(), Header: http.Header{}}
	if user := d.proxy.User; user != nil {
		password, _ := user.Password()
		req.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)))
	}
	tunnel := Peekable(conn)
	_ = req.Write(conn) // Reading fails too.
	resp, err := http.ReadResponse(tunnel.Reader, req)
	if !stop() || err != nil || resp.StatusCode != http.StatusOK {
		conn.Close()
		if err != nil {
			return nil, errors.New("the upstream proxy did not answer")
		}
		return nil, fmt.Errorf("the upstream proxy answered %d", resp.StatusCode)
	}
	return tunnel, nil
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
