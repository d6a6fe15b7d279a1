package client

import (
	"context"
	"crypto/rand"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/rpcmeta"
)

// retryDelays ride out the restart of a service.
var retryDelays = []time.Duration{200 * time.Millisecond, time.Second}

// retry repeats a unary call that found the server unavailable. An idempotency
// key makes that safe even where the outcome was unknown.
func retry(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if md, _ := metadata.FromOutgoingContext(ctx); len(md.Get(rpcmeta.IdempotencyKey)) == 0 {
		ctx = WithIdempotencyKey(ctx, rand.Text())
	}
	err := invoke(ctx, method, req, reply, conn, opts...)
	for _, delay := range retryDelays {
		if status.Code(err) != codes.Unavailable {
			break
		}
		conn.ResetConnectBackoff()
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return err
		}
		err = invoke(ctx, method, req, reply, conn, opts...)
	}
	return err
}
