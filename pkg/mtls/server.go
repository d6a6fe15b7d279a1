package mtls

import (
	"context"
	"crypto/tls"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/peer"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/recovery"
	"github.com/airlock/airlock/pkg/telemetry"
)

// pingInterval bounds how long calls hang on a peer that has vanished.
const pingInterval = 10 * time.Second

// RoleOf is the role of a verified peer.
func RoleOf(state tls.ConnectionState) Role {
	return Role(strings.Join(state.PeerCertificates[0].Subject.OrganizationalUnit, ""))
}

// NameOf is the name of a verified peer.
func NameOf(state tls.ConnectionState) string { return state.PeerCertificates[0].Subject.CommonName }

// Peer is the connection that a gRPC call came on.
func Peer(ctx context.Context) tls.ConnectionState {
	p, _ := peer.FromContext(ctx)
	return p.AuthInfo.(credentials.TLSInfo).State
}

// Callers says which roles may call a gRPC service. All others are the gateway's.
type Callers map[string][]Role

func (c Callers) check(ctx context.Context, method string) error {
	service, _, _ := strings.Cut(strings.TrimPrefix(method, "/"), "/")
	roles, listed := c[service]
	if role := RoleOf(Peer(ctx)); !slices.Contains(roles, role) && (listed || role != Gateway) {
		return apierr.Forbidden.New("%s is not for this service to call", method)
	}
	return nil
}

func (c Callers) checkUnary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if err := c.check(ctx, info.FullMethod); err != nil {
		return nil, err
	}
	return handler(ctx, req)
}

func (c Callers) checkStream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	if err := c.check(stream.Context(), info.FullMethod); err != nil {
		return err
	}
	return handler(server, stream)
}

// ServerTLS lets only the given roles connect.
func (id *Identity) ServerTLS(callers ...Role) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: id.roots,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return &id.current.Load().cert, nil },
		VerifyConnection: func(state tls.ConnectionState) error {
			if !slices.Contains(callers, RoleOf(state)) {
				return errors.New("that role may not call this service")
			}
			return nil
		},
	}
}

// OpenTLS is for callers that have no identity yet.
func (id *Identity) OpenTLS() *tls.Config {
	config := id.ServerTLS()
	config.ClientAuth = tls.NoClientCert
	config.VerifyConnection = nil
	return config
}

// NewServer makes a gRPC server for gateways and the given callers.
func (id *Identity) NewServer(callers Callers, options ...grpc.ServerOption) *grpc.Server {
	roles := append(slices.Concat(slices.Collect(maps.Values(callers))...), Gateway)
	common := slices.Concat(recovery.ServerOptions(), limits.ServerOptions(), telemetry.ServerOptions())
	return grpc.NewServer(slices.Concat(common, []grpc.ServerOption{
		limits.ReadyGoroutines,
		grpc.Creds(credentials.NewTLS(id.ServerTLS(roles...))),
		grpc.ChainUnaryInterceptor(callers.checkUnary),
		grpc.ChainStreamInterceptor(callers.checkStream),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: 3 * pingInterval}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: pingInterval / 2}),
	}, options)...)
}
