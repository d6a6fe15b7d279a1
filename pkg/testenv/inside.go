package testenv

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"strings"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/vmnet"
)

// Inside is a native client on a guest's side of the egress gateway: it dials from
// the sandbox's namespace, and trusts what the guest trusts.
type Inside struct {
	*vmnet.Namespace
	TLS *tls.Config
}

// Inside enters a sandbox's network.
func (s *Stack) Inside(ctx context.Context, sandbox string) (*Inside, error) {
	var roots bytes.Buffer
	if _, err := s.Client.Download(ctx, &airlockv1.ReadFileRequest{SandboxId: sandbox, Path: "/etc/airlock/roots.pem"}, &roots); err != nil {
		return nil, err
	}
	in := &Inside{TLS: &tls.Config{RootCAs: x509.NewCertPool()}}
	vmm, err := s.VMM(sandbox)
	if err != nil || !in.TLS.RootCAs.AppendCertsFromPEM(roots.Bytes()) {
		return nil, errors.Join(errors.New("the guest has no roots, or no VMM"), err)
	}
	in.Namespace, err = vmnet.Of(vmm.PID())
	return in, err
}

func (in *Inside) dialAddress(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = in.Do(func() (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Dial resolves and connects as the guest would.
func (in *Inside) Dial(ctx context.Context, _, address string) (net.Conn, error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	if net.ParseIP(host) == nil {
		resolver := net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return in.dialAddress(ctx, network, net.JoinHostPort(guest.Workload.Host.String(), "53"))
		}}
		addrs, err := resolver.LookupNetIP(ctx, "ip4", strings.TrimSuffix(host, ".")+".")
		if err != nil {
			return nil, err
		}
		host = addrs[0].String()
	}
	return in.dialAddress(ctx, "tcp4", net.JoinHostPort(host, port))
}
