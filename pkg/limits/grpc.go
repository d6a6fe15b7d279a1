package limits

import (
	"google.golang.org/grpc"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/mem"
)

// FitBuffersToChunks gives gRPC a size of buffer for one chunk, which would otherwise
// take 1 MiB. It changes the whole process, and must be called from init.
func FitBuffersToChunks() {
	sizes := []int{256, 4 << 10, 16 << 10, 32 << 10, 40 << 10, 72 << 10, ChunkBytes + 8<<10, 1 << 20}
	experimental.SetDefaultBufferPool(mem.NewTieredBufferPool(sizes...))
}

// ReadyGoroutines spares a quiet server's calls the growth of a new stack. Further calls still get a goroutine each.
var ReadyGoroutines = grpc.NumStreamWorkers(2)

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
