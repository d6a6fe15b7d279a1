package telemetry

import (
	"context"
	"path"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/airlock/airlock/pkg/rpcmeta"
)

func onward(ctx context.Context) context.Context {
	if parent := Parent(ctx); parent != "" {
		return metadata.AppendToOutgoingContext(ctx, Header, parent)
	}
	return ctx
}

// DialOptions pass a trace on to another service.
func DialOptions() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			return invoke(onward(ctx), method, req, reply, conn, opts...)
		}),
		grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			return open(onward(ctx), desc, conn, method, opts...)
		}),
	}
}

// serve starts no trace of its own, so that the services' polling makes none.
func serve(ctx context.Context, method string, handle func(context.Context) error) error {
	parent := rpcmeta.Get(ctx, Header)
	if parent == "" {
		return handle(ctx)
	}
	return Timed(Continue(ctx, parent), path.Base(method), handle)
}

// ServerOptions make a phase of each call that is part of a trace.
func ServerOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.ChainUnaryInterceptor(func(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (resp any, err error) {
			err = serve(ctx, info.FullMethod, func(ctx context.Context) error {
				resp, err = handler(ctx, req)
				return err
			})
			return resp, err
		}),
		grpc.ChainStreamInterceptor(func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
			return serve(stream.Context(), info.FullMethod, func(ctx context.Context) error { return handler(server, rpcmeta.StreamWith(ctx, stream)) })
		}),
	}
}
