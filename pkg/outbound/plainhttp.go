package outbound

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/airlock/airlock/pkg/policy"
)

// HasProxy reports whether connections go through an upstream proxy.
func (d *Dialer) HasProxy() bool { return d.proxy != nil }

// DialProxy connects to the upstream proxy itself.
func (d *Dialer) DialProxy(ctx context.Context, _, _ string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialDeadline)
	defer cancel()
	return d.proxy.dial(ctx)
}

// ProxyPlainHTTP has a transport hand plain HTTP to the upstream proxy as requests, where a tunnel
// will not do. dialProxy is DialProxy, or wraps it. Without a proxy it does nothing.
func (d *Dialer) ProxyPlainHTTP(t *http.Transport, rules func() *policy.Policy, dialProxy DialFunc) {
	if d.proxy == nil {
		return
	}
	plain := &plainHTTP{dialer: d, rules: rules, tunnelled: t.Clone(), toProxy: t.Clone()}
	plain.toProxy.DialContext = dialProxy
	t.RegisterProtocol("http", plain)
}

type plainHTTP struct {
	dialer             *Dialer
	rules              func() *policy.Policy
	tunnelled, toProxy *http.Transport
}

// RoundTrip prefers a tunnel, since only that has the proxy keep both the address and the Host header.
// It asks each time, since a refusal may be of one host alone.
func (h *plainHTTP) RoundTrip(r *http.Request) (*http.Response, error) {
	t, ok := TargetOf(r.URL)
	if !ok {
		return nil, fmt.Errorf("%.100q is not a host", r.URL.Host)
	}
	// Few proxies pass a WebSocket as a request, so it always tries.
	if r.Header.Get("Upgrade") == "" && h.dialer.proxy.names != namesNever {
		return h.forward(r, t)
	}
	body := &keptUntilRead{ReadCloser: r.Body}
	first := r.WithContext(r.Context())
	if r.Body != nil && r.Body != http.NoBody {
		first.Body = body
	}
	resp, err := h.tunnelled.RoundTrip(first)
	status, refused := errors.AsType[noTunnelError](err)
	if !refused || status >= http.StatusInternalServerError && status != http.StatusNotImplemented || body.read.Load() {
		return resp, err
	}
	return h.forward(r, t)
}

// keptUntilRead is a body that a failed dial does not close.
type keptUntilRead struct {
	io.ReadCloser
	read atomic.Bool
}

func (b *keptUntilRead) Read(p []byte) (int, error) {
	b.read.Store(true)
	return b.ReadCloser.Read(p)
}

func (b *keptUntilRead) Close() error {
	if !b.read.Load() {
		return nil
	}
	return b.ReadCloser.Close()
}

// forward sends a request whose target is a whole URL.
func (h *plainHTTP) forward(r *http.Request, t policy.Target) (*http.Response, error) {
	path, _, _ := strings.Cut(r.URL.RequestURI(), "?")
	if strings.EqualFold(r.Method, http.MethodTrace) || !strings.HasPrefix(path, "/") {
		// The proxy could answer these itself, with our password in the answer.
		return nil, &RefusedError{"TRACE and OPTIONS * are not sent to the upstream proxy"}
	}
	authority, err := h.authorityFor(r.Context(), t)
	if err != nil {
		return nil, err
	}
	out := r.Clone(r.Context())
	out.URL.Opaque = "//" + strings.TrimSuffix(authority, ":80") + path
	out.Header.Del("Max-Forwards")
	h.dialer.proxy.authorize(out.Header)
	resp, err := h.toProxy.RoundTrip(out)
	if err != nil {
		return nil, err
	}
	// A proxy's own error pages may quote the request, and so our password.
	if resp.StatusCode == http.StatusProxyAuthRequired || resp.Header.Get("X-Squid-Error") != "" {
		resp.Body.Close()
		return nil, noTunnelError(resp.StatusCode)
	}
	return resp, nil
}

// authorityFor is the host and port that the proxy is asked for.
func (h *plainHTTP) authorityFor(ctx context.Context, t policy.Target) (string, error) {
	if h.dialer.leavesToProxy(t) {
		return t.String(), checkUnresolved(t.Name)
	}
	found, err := h.dialer.resolveAll(ctx, t, h.rules())
	if err != nil {
		return "", err
	}
	if h.dialer.proxy.names == namesForHTTP {
		return t.String(), found.err // The proxy may choose any of the addresses, so none may be refused.
	}
	// Every proxy can reach IPv4.
	i := max(0, slices.IndexFunc(found.permitted, netip.Addr.Is4))
	return netip.AddrPortFrom(found.permitted[i], t.Port).String(), nil
}
