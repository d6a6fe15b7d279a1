package limits

import "google.golang.org/grpc"

// ServerOptions apply the limits to a gRPC server.
func ServerOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.MaxRecvMsgSize(RequestBytes),
		grpc.MaxHeaderListSize(HeaderBytes),
		grpc.StaticStreamWindowSize(StreamWindowBytes),
		grpc.StaticConnWindowSize(ConnWindowBytes),
	}
}

// DialOptions apply the limits to a gRPC client.
func DialOptions() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(ResponseBytes)),
		grpc.WithMaxHeaderListSize(HeaderBytes),
		grpc.WithStaticStreamWindowSize(StreamWindowBytes),
		grpc.WithStaticConnWindowSize(ConnWindowBytes),
		grpc.WithDisableServiceConfig(),
	}
}
