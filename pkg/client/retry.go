package client

import (
	"context"
	"crypto/rand"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rpcmeta"
)

// retryDelays ride out the restart of a service.
var retryDelays = []time.Duration{200 * time.Millisecond, time.Second}

// rateRetries are a second apart, as the server asks.
const rateRetries = 10

// retry repeats a unary call that found the server unavailable, or came too soon. An idempotency
// key makes that safe even where the outcome was unknown.
func retry(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if md, _ := metadata.FromOutgoingContext(ctx); len(md.Get(rpcmeta.IdempotencyKey)) == 0 {
		ctx = WithIdempotencyKey(ctx, rand.Text())
	}
	call := func() error {
		for try := 0; ; try++ {
			err := invoke(ctx, method, req, reply, conn, opts...)
			if !apierr.RateLimited.Has(err) || try == rateRetries || !wait(ctx, time.Second) {
				return err
			}
		}
	}
	err := call()
	for _, delay := range retryDelays {
		if status.Code(err) != codes.Unavailable {
			break
		}
		if conn.ResetConnectBackoff(); !wait(ctx, delay) {
			break
		}
		err = call()
	}
	return err
}

func wait(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
