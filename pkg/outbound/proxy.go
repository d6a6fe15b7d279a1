package outbound

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"

	"github.com/airlock/airlock/pkg/policy"
)

// proxyNames is when a proxy is given a name, which it might resolve to an address that we would refuse.
type proxyNames string

const (
	namesNever proxyNames = "never"
	// namesForHTTP is for plain HTTP, once all the name's addresses have passed here.
	namesForHTTP proxyNames = "http"
	// namesAlways resolves nothing here.
	namesAlways proxyNames = "always"
)

// upstreamProxy is the one that the operator has set.
type upstreamProxy struct {
	url   *url.URL
	names proxyNames
}

// noTunnelError is the status with which the proxy has answered CONNECT.
type noTunnelError int

func (e noTunnelError) Error() string { return fmt.Sprintf("the upstream proxy answered %d", int(e)) }

func (d *Dialer) leavesToProxy(t policy.Target) bool {
	return t.Name != "" && d.proxy != nil && d.proxy.names == namesAlways
}

// checkUnresolved refuses the names that are sure to lead to the proxy itself, or to its own network.
func checkUnresolved(name string) error {
	if !strings.Contains(name, ".") || strings.HasSuffix(name, ".localhost") || strings.HasSuffix(name, ".localdomain") {
		return &RefusedError{"its name is a local one, which the upstream proxy is not asked for"}
	}
	return nil
}

func (p *upstreamProxy) dial(ctx context.Context) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", p.url.Host)
	if err != nil {
		return nil, errors.New("the upstream proxy cannot be reached")
	}
	return conn, nil
}

func (p *upstreamProxy) authorize(h http.Header) {
	h.Del("Proxy-Authorization")
	if user := p.url.User; user != nil {
		password, _ := user.Password()
		h.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)))
	}
}

// tunnel asks the proxy to CONNECT to host:port.
func (p *upstreamProxy) tunnel(ctx context.Context, to string) (net.Conn, error) {
	conn, err := p.dial(ctx)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	req := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: to}, Host: to, Header: http.Header{}}
	p.authorize(req.Header)
	tunnel := Peekable(conn)
	_ = req.Write(conn) // Reading fails too.
	resp, err := http.ReadResponse(tunnel.Reader, req)
	if !stop() || err != nil {
		conn.Close()
		return nil, errors.New("the upstream proxy did not answer")
	}
	if resp.StatusCode != http.StatusOK {
		conn.Close()
		return nil, noTunnelError(resp.StatusCode)
	}
	return tunnel, nil
}
