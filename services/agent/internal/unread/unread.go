// Package unread bounds the replies that wait in the agent for slow readers. They take the
// guest's own memory, and its kernel panics when PID 1 has used that up.
package unread

import (
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/apierr"
)

const (
	// copies counts a waiting message, its encoding, and the encoding of the one before it.
	copies = 3
	// smallBytes always pass, so that commands can still be started and watched.
	smallBytes = 4 << 10
)

// Limit ends a stream whose next reply would take more than its bytes, together with
// all other replies that are being sent.
func Limit(bytes int64) grpc.StreamServerInterceptor {
	held := new(atomic.Int64)
	return func(server any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		limited := &limitedStream{ServerStream: stream, held: held, limit: bytes}
		err := handler(server, limited)
		// Handlers reword the errors of Send as their own.
		if limited.refused {
			return errFull
		}
		return err
	}
}

var errFull = apierr.Partly(apierr.LimitReached.New(
	"the sandbox has too much output waiting for readers; read or end some calls, or give it more memory"))

type limitedStream struct {
	grpc.ServerStream
	held    *atomic.Int64
	limit   int64
	refused bool
}

func (s *limitedStream) SendMsg(reply any) error {
	size := int64(proto.Size(reply.(proto.Message)))
	if size <= smallBytes {
		return s.ServerStream.SendMsg(reply)
	}
	defer s.held.Add(-copies * size)
	if s.held.Add(copies*size) > s.limit {
		s.refused = true
		return errFull
	}
	return s.ServerStream.SendMsg(reply)
}
