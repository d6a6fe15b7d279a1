// Package mtls is how services know each other: mutual TLS, with the role of
// each in its certificate.
package mtls

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/peer"

	"github.com/airlock/airlock/pkg/apierr"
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
	Egress    Role = "egress"
	Broker    Role = "broker"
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

func (r Role) holds(state tls.ConnectionState) bool {
	return len(state.PeerCertificates) > 0 && state.PeerCertificates[0].VerifyHostname(r.hostname()) == nil
}

// NameOf is the worker that a verified peer belongs to.
func NameOf(state tls.ConnectionState) string { return state.PeerCertificates[0].Subject.CommonName }

// Peer is the connection that a gRPC call came on.
func Peer(ctx context.Context) tls.ConnectionState {
	p, _ := peer.FromContext(ctx)
	return p.AuthInfo.(credentials.TLSInfo).State
}

// Reserve keeps one service for a role, and that role to that service.
func Reserve(service string, role Role) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		if strings.HasPrefix(info.FullMethod, "/"+service+"/") != role.holds(Peer(ctx)) {
			return nil, apierr.Forbidden.New("%s is not for this service to call", info.FullMethod)
		}
		return handler(ctx, req)
	}
}

// ServerTLS lets only the given roles connect.
func (id *Identity) ServerTLS(callers ...Role) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{id.cert},
		ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: id.roots,
		VerifyConnection: func(state tls.ConnectionState) error {
			if !slices.ContainsFunc(callers, func(r Role) bool { return r.holds(state) }) {
				return errors.New("that role may not call this service")
			}
			return nil
		},
	}
}

// ClientTLS has the server prove that it has the role.
func (id *Identity) ClientTLS(role Role) *tls.Config {
	return &tls.Config{MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{id.cert}, RootCAs: id.roots, ServerName: role.hostname()}
}

// NewServer makes a gRPC server that only the given roles can connect to.
func (id *Identity) NewServer(callers []Role, options ...grpc.ServerOption) *grpc.Server {
	return grpc.NewServer(append(append(limits.ServerOptions(), options...),
		grpc.Creds(credentials.NewTLS(id.ServerTLS(callers...))),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: pingInterval}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: pingInterval / 2}),
	)...)
}

// pingInterval bounds how long calls hang on a peer that has vanished.
const pingInterval = 30 * time.Second

// Dial connects to a service, which must prove that it has the role.
func (id *Identity) Dial(address string, role Role) (*grpc.ClientConn, error) {
	return grpc.NewClient(address, append(limits.DialOptions(),
		grpc.WithTransportCredentials(credentials.NewTLS(id.ClientTLS(role))),
		grpc.WithNoProxy(),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: pingInterval}),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.5, Jitter: 0.2, MaxDelay: 2 * time.Second},
			MinConnectTimeout: 20 * time.Second,
		}),
	)...)
}
