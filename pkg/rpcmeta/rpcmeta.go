// Package rpcmeta names the metadata that travels with calls.
package rpcmeta

import (
	"context"
	"crypto/sha256"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
)

const (
	// IdempotencyKey comes from the caller, and is passed all the way down.
	IdempotencyKey = "idempotency-key"
	// CommitFirst comes from the caller. It has a read of a volume commit that volume's writer first.
	CommitFirst = "commit-first"
	// Tenant is whom a gateway has authenticated.
	Tenant = "airlock-tenant"
	// KeyID is the key that it did so by.
	KeyID = "airlock-key"
	// Operator is set if that key is an operator's.
	Operator = "airlock-operator"
	// Seed follows from that key's secret. New keys are derived from it.
	Seed = "airlock-seed"
	// Confirmed is set if the gateway has just found the placement in the record.
	Confirmed = "airlock-confirmed"
	// Generation is the placement that a gateway believes a worker to hold.
	Generation = "airlock-generation"
)

// Get returns the first value of an incoming call's metadata key, or "".
func Get(ctx context.Context, key string) string {
	if values := metadata.ValueFromIncomingContext(ctx, key); len(values) > 0 {
		return values[0]
	}
	return ""
}

// Onward returns a context for the next hop, with the caller's idempotency key
// and the given pairs. Nothing else that the caller sent goes along.
func Onward(ctx context.Context, pairs ...string) context.Context {
	md := metadata.Pairs(pairs...)
	if key := Get(ctx, IdempotencyKey); key != "" {
		md.Set(IdempotencyKey, key)
	}
	return metadata.NewOutgoingContext(ctx, md)
}

// Fingerprint tells a retry from another request under the same idempotency key.
func Fingerprint(req proto.Message) []byte {
	// A request that arrived in one piece always marshals.
	data, _ := proto.MarshalOptions{Deterministic: true}.MarshalAppend([]byte(proto.MessageName(req)+"\x00"), req)
	sum := sha256.Sum256(data)
	return sum[:]
}

// StreamWith gives a stream another context.
func StreamWith(ctx context.Context, stream grpc.ServerStream) grpc.ServerStream {
	return streamWith{stream, ctx}
}

type streamWith struct {
	grpc.ServerStream
	ctx context.Context
}

func (s streamWith) Context() context.Context { return s.ctx }
