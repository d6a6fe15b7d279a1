// Package mtls is how services know each other: mutual TLS, with the role of
// each in its certificate.
package mtls

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"

	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/settings"
)

// Role is a kind of service.
type Role string

// The roles.
const (
	Gateway   Role = "gateway"
	Scheduler Role = "scheduler"
	Worker    Role = "worker"
)

func (r Role) hostname() string { return string(r) + ".airlock.internal" }

// Identity is one service's credentials.
type Identity struct {
	cert  tls.Certificate
	roots *x509.CertPool
}

// FromEnv reads the file that AIRLOCK_IDENTITY_FILE names.
func FromEnv() (*Identity, error) {
	path, err := settings.Required("AIRLOCK_IDENTITY_FILE")
	if err != nil {
		return nil, err
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return Parse(data)
}

// Parse reads PEM with a key, its certificate and, last, the root to trust.
func Parse(data []byte) (*Identity, error) {
	cert, err := tls.X509KeyPair(data, data)
	if err != nil {
		return nil, fmt.Errorf("read the service's identity: %w", err)
	}
	root, err := x509.ParseCertificate(cert.Certificate[len(cert.Certificate)-1])
	if err != nil || !root.IsCA {
		return nil, errors.Join(errors.New("the service's identity must end with the root certificate"), err)
	}
	id := &Identity{cert: cert, roots: x509.NewCertPool()}
	id.roots.AddCert(root)
	return id, nil
}

// NewServer makes a gRPC server that only the given roles can connect to.
func (id *Identity) NewServer(callers []Role, options ...grpc.ServerOption) *grpc.Server {
	config := &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{id.cert},
		ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: id.roots,
		VerifyConnection: func(state tls.ConnectionState) error {
			peer := state.PeerCertificates[0]
			if !slices.ContainsFunc(callers, func(r Role) bool { return peer.VerifyHostname(r.hostname()) == nil }) {
				return fmt.Errorf("%v may not call this service", peer.DNSNames)
			}
			return nil
		},
	}
	return grpc.NewServer(append(append(limits.ServerOptions(), options...),
		grpc.Creds(credentials.NewTLS(config)),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: pingInterval}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: pingInterval / 2}),
	)...)
}

// pingInterval bounds how long calls hang on a peer that has vanished.
const pingInterval = 30 * time.Second

// Dial connects to a service, which must prove that it has the role.
func (id *Identity) Dial(address string, role Role) (*grpc.ClientConn, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{id.cert}, RootCAs: id.roots, ServerName: role.hostname()}
	return grpc.NewClient(address, append(limits.DialOptions(),
		grpc.WithTransportCredentials(credentials.NewTLS(config)),
		grpc.WithNoProxy(),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: pingInterval}),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.5, Jitter: 0.2, MaxDelay: 2 * time.Second},
			MinConnectTimeout: 20 * time.Second,
		}),
	)...)
}
