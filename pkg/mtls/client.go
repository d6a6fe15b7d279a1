package mtls

import (
	"crypto/tls"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"

	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/telemetry"
)

// ClientTLS has the server prove that it has the role.
func (id *Identity) ClientTLS(role Role) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, RootCAs: id.roots, ServerName: role.Hostname(),
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &id.current.Load().cert, nil },
	}
}

// Addresses reads a list of host:port with commas between.
func Addresses(list string) ([]string, error) {
	addresses := strings.Split(list, ",")
	for i := range addresses {
		addresses[i] = strings.TrimSpace(addresses[i])
		if _, port, err := net.SplitHostPort(addresses[i]); err != nil || port == "" {
			return nil, fmt.Errorf("%q is not a service's address; write host:port, with commas between several", addresses[i])
		}
	}
	return addresses, nil
}

// Dial connects to the services of a role, and spreads calls over those that are up.
func (id *Identity) Dial(addresses string, role Role) (*grpc.ClientConn, error) {
	return dial(addresses, id.ClientTLS(role))
}

// DialWorker connects to one worker, which no other can stand in for.
func (id *Identity) DialWorker(address, name string) (*grpc.ClientConn, error) {
	config := id.ClientTLS(Worker)
	config.VerifyConnection = func(state tls.ConnectionState) error {
		if NameOf(state) != name {
			return fmt.Errorf("worker %s answers at the address of worker %s", NameOf(state), name)
		}
		return nil
	}
	return dial(address, config)
}

func dial(list string, config *tls.Config) (*grpc.ClientConn, error) {
	addresses, err := Addresses(list)
	if err != nil {
		return nil, err
	}
	var state resolver.State
	for _, address := range addresses {
		state.Addresses = append(state.Addresses, resolver.Address{Addr: address})
	}
	fixed := manual.NewBuilderWithScheme("airlock")
	fixed.InitialState(state)
	return grpc.NewClient("airlock:///"+config.ServerName, slices.Concat(limits.DialOptions(), telemetry.DialOptions(), []grpc.DialOption{
		grpc.WithResolvers(fixed),
		grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"round_robin": {}}]}`),
		grpc.WithTransportCredentials(credentials.NewTLS(config)),
		grpc.WithNoProxy(),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: pingInterval, Timeout: 3 * pingInterval}),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.5, Jitter: 0.2, MaxDelay: time.Second},
			MinConnectTimeout: 20 * time.Second,
		}),
	})...)
}
