package outbound

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"os"
	"strings"
)

// FromEnv reads the operator's settings.
func FromEnv() (*Dialer, error) {
	resolver := &net.Resolver{PreferGo: true}
	d := &Dialer{lookUp: resolver.LookupNetIP, connect: connectDirectly}
	var errs [5]error
	d.ranges.Open, errs[0] = rangesFromEnv("AIRLOCK_EGRESS_ALLOW_PRIVATE")
	d.ranges.Closed, errs[1] = rangesFromEnv("AIRLOCK_EGRESS_DENY")
	d.roots, errs[2] = rootsFromEnv()
	if server := os.Getenv("AIRLOCK_EGRESS_RESOLVER"); server != "" {
		if _, _, err := net.SplitHostPort(server); err != nil {
			errs[3] = fmt.Errorf("AIRLOCK_EGRESS_RESOLVER=%s: want host:port", server)
		}
		resolver.Dial = func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, server)
		}
	}
	d.proxy, errs[4] = proxyFromEnv()
	if d.proxy != nil {
		d.connect = d.proxy.tunnel
	}
	return d, errors.Join(errs[:]...)
}

func connectDirectly(ctx context.Context, address string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, "tcp", address)
}

// proxyFromEnv gives nil if there is none.
func proxyFromEnv() (*upstreamProxy, error) {
	text := os.Getenv("AIRLOCK_EGRESS_PROXY")
	names := cmp.Or(proxyNames(strings.ToLower(strings.TrimSpace(os.Getenv("AIRLOCK_EGRESS_PROXY_NAMES")))), namesNever)
	switch {
	case names != namesNever && names != namesForHTTP && names != namesAlways:
		return nil, fmt.Errorf("AIRLOCK_EGRESS_PROXY_NAMES=%s: want never, http or always", names)
	case text == "" && names != namesNever:
		return nil, errors.New("AIRLOCK_EGRESS_PROXY_NAMES needs AIRLOCK_EGRESS_PROXY")
	case text == "":
		return nil, nil
	}
	// The error does not quote it, since it may hold a password.
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "http" || u.Port() == "" {
		return nil, errors.New("AIRLOCK_EGRESS_PROXY: want http://[user:password@]host:port")
	}
	return &upstreamProxy{url: u, names: names}, nil
}

func rangesFromEnv(name string) (ranges []netip.Prefix, err error) {
	for text := range strings.FieldsSeq(strings.ReplaceAll(os.Getenv(name), ",", " ")) {
		prefix, err := netip.ParsePrefix(text)
		if addr, notAddr := netip.ParseAddr(text); notAddr == nil {
			prefix, err = addr.Prefix(addr.BitLen())
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %q is not a CIDR such as 10.1.0.0/16", name, text)
		}
		ranges = append(ranges, prefix)
	}
	return ranges, nil
}

func rootsFromEnv() (*x509.CertPool, error) {
	roots, err := x509.SystemCertPool()
	path := os.Getenv("AIRLOCK_EGRESS_CA_FILE")
	if err != nil || path == "" {
		return roots, err
	}
	extra, err := os.ReadFile(path)
	if err == nil && !roots.AppendCertsFromPEM(extra) {
		err = fmt.Errorf("%s holds no PEM certificate", path)
	}
	if err != nil {
		return nil, fmt.Errorf("AIRLOCK_EGRESS_CA_FILE: %w", err)
	}
	return roots, nil
}
