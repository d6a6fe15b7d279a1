// Package recovery keeps a panic in one gRPC call from ending its server. The
// caller gets apierr.Internal, and the log gets the stack.
package recovery

import (
	"context"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/daemon"
)

// ServerOptions must come before other interceptors, to cover those too.
func ServerOptions() []grpc.ServerOption {
	return []grpc.ServerOption{grpc.ChainUnaryInterceptor(Unary), grpc.ChainStreamInterceptor(Stream)}
}

// Unary is a grpc.UnaryServerInterceptor.
func Unary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (_ any, err error) {
	defer daemon.Recover(ctx, info.FullMethod, &err)
	return handler(ctx, req)
}

// Stream is a grpc.StreamServerInterceptor.
func Stream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) (err error) {
	defer daemon.Recover(stream.Context(), info.FullMethod, &err)
	return handler(server, stream)
}
