package outbound

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"time"

	"github.com/airlock/airlock/pkg/policy"
)

// TargetOf reads the host and port of an http:// or https:// URL.
func TargetOf(u *url.URL) (policy.Target, bool) {
	usualPort := map[string]string{"http": "80", "https": "443"}[u.Scheme]
	t, ok := ParseTarget(net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), usualPort)))
	return t, ok && usualPort != "" && t.Port != 0
}

// CheckURL is for a URL that a tenant gives, and that we will call. Its error does not quote it.
func (d *Dialer) CheckURL(ctx context.Context, text string) (*url.URL, error) {
	u, err := url.Parse(text)
	if err != nil {
		return nil, errors.New("it is not a URL")
	}
	t, ok := TargetOf(u)
	switch {
	case !ok:
		return nil, errors.New("want a URL with a host, such as https://example.com/path")
	case u.User != nil || u.Fragment != "":
		return nil, errors.New("leave out the user, the password and the fragment")
	case t.Name == "":
		// A name is checked at each call, since its addresses may change.
		return u, d.Check(ctx, t, new(policy.Policy))
	}
	return u, nil
}

// NewClient is for calls that Airlock makes on a tenant's behalf. It obeys the operator's word on
// addresses, and the rules against addresses in p. It follows no redirect.
func (d *Dialer) NewClient(p *policy.Policy, timeout time.Duration) *http.Client {
	const maxHeadBytes = 64 << 10
	transport := &http.Transport{
		TLSClientConfig:        d.TLS(""),
		IdleConnTimeout:        30 * time.Second,
		TLSHandshakeTimeout:    timeout,
		MaxIdleConnsPerHost:    16,
		MaxResponseHeaderBytes: maxHeadBytes,
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			t, ok := ParseTarget(address)
			if !ok {
				return nil, fmt.Errorf("%.100q is not a host and a port", address)
			}
			conn, _, err := d.Dial(ctx, t, p)
			return conn, err
		},
	}
	d.ProxyPlainHTTP(transport, func() *policy.Policy { return p }, d.DialProxy)
	return &http.Client{
		Transport:     transport,
		Timeout:       timeout,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}

// WithoutURL takes from a client's error the URL, which may hold a token.
func WithoutURL(err error) error {
	if failure, ok := errors.AsType[*url.Error](err); ok {
		err = failure.Err
	}
	// This one has our own address.
	if failure, ok := errors.AsType[*net.OpError](err); ok {
		err = failure.Err
	}
	return err
}
