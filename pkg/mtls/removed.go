package mtls

import (
	"context"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/apierr"
)

// Removed asks the record whether the operator has removed a worker.
type Removed func(ctx context.Context, worker string) (bool, error)

// Check fails for one that has been.
func (removed Removed) Check(ctx context.Context, worker string) error {
	gone, err := removed(ctx, worker)
	if gone {
		return apierr.Forbidden.New("worker %s has been removed, and its name is not used again; choose another", worker)
	}
	return err
}

// checkCaller asks at each call, since a connection and its certificate outlast a removal.
func (removed Removed) checkCaller(ctx context.Context) error {
	peer := Peer(ctx)
	if role := RoleOf(peer); role != Worker && role != Egress {
		return nil
	}
	return removed.Check(ctx, NameOf(peer))
}

// Unary refuses the calls of a removed worker, and of its egress gateway.
func (removed Removed) Unary(
	ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler,
) (any, error) {
	if err := removed.checkCaller(ctx); err != nil {
		return nil, err
	}
	return handler(ctx, req)
}

// Stream is Unary for streams.
func (removed Removed) Stream(
	server any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler,
) error {
	if err := removed.checkCaller(stream.Context()); err != nil {
		return err
	}
	return handler(server, stream)
}
