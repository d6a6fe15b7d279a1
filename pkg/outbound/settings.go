package outbound

import (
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
	d := &Dialer{resolver: &net.Resolver{PreferGo: true}}
	var errs [5]error
	d.ranges.Open, errs[0] = rangesFromEnv("AIRLOCK_EGRESS_ALLOW_PRIVATE")
	d.ranges.Closed, errs[1] = rangesFromEnv("AIRLOCK_EGRESS_DENY")
	d.roots, errs[2] = rootsFromEnv()
	if server := os.Getenv("AIRLOCK_EGRESS_RESOLVER"); server != "" {
		if _, _, err := net.SplitHostPort(server); err != nil {
			errs[3] = fmt.Errorf("AIRLOCK_EGRESS_RESOLVER=%s: want host:port", server)
		}
		d.resolver.Dial = func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, server)
		}
	}
	if text := os.Getenv("AIRLOCK_EGRESS_PROXY"); text != "" {
		// The error does not quote it, since it may hold a password.
		if d.proxy, _ = url.Parse(text); d.proxy == nil || d.proxy.Scheme != "http" || d.proxy.Port() == "" {
			errs[4] = errors.New("AIRLOCK_EGRESS_PROXY: want http://[user:password@]host:port")
		}
	}
	return d, errors.Join(errs[:]...)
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
