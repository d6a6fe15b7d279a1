// Package chunks joins io's readers and writers to gRPC's streams of messages.
package chunks

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"slices"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/limits"
)

// Upload sends first, then all of r as it comes, then last if there is one, and
// returns the answer. If r fails the stream is left open, and the caller must
// cancel it: closing it would pass a part off as the whole.
func Upload[Req, Resp any](stream grpc.ClientStreamingClient[Req, Resp], first *Req, r io.Reader, wrap func([]byte) *Req, last *Req) (*Resp, error) {
	// Sending fails once the server has answered, and the answer says why.
	sendErr := stream.Send(first)
	for buf := make([]byte, limits.ChunkBytes); sendErr == nil; {
		n, err := r.Read(buf)
		if n > 0 {
			sendErr = stream.Send(wrap(bytes.Clone(buf[:n]))) // A message must not change once sent.
		}
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return nil, err
		}
	}
	if sendErr == nil && last != nil {
		sendErr = stream.Send(last)
	}
	if sendErr != nil && !errors.Is(sendErr, io.EOF) {
		return nil, sendErr
	}
	return stream.CloseAndRecv()
}

// Reader reads the data of a stream's messages.
type Reader struct {
	data []byte
	next func() ([]byte, error)
	err  error
}

// NewReader starts with a message that has been received already.
func NewReader[M interface{ GetData() []byte }](first M, recv func() (M, error)) *Reader {
	return &Reader{data: first.GetData(), next: func() ([]byte, error) {
		msg, err := recv()
		return msg.GetData(), err
	}}
}

func (r *Reader) fill() bool {
	for len(r.data) == 0 && r.err == nil {
		r.data, r.err = r.next()
	}
	return len(r.data) > 0
}

func (r *Reader) Read(p []byte) (int, error) {
	if !r.fill() {
		return 0, r.err
	}
	n := copy(p, r.data)
	r.data = r.data[n:]
	return n, nil
}

// WriteTo spares io.Copy a buffer.
func (r *Reader) WriteTo(w io.Writer) (total int64, err error) {
	for r.fill() {
		n, err := w.Write(r.data)
		if total, r.data = total+int64(n), r.data[n:]; err != nil {
			return total, err
		}
	}
	if errors.Is(r.err, io.EOF) {
		return total, nil
	}
	return total, r.err
}

// NewWriter gathers small writes into messages. Flush it at the end.
func NewWriter(send func([]byte) error) *bufio.Writer {
	return bufio.NewWriterSize(sender(send), limits.ChunkBytes)
}

type sender func([]byte) error

func (send sender) Write(p []byte) (n int, err error) {
	for piece := range slices.Chunk(p, limits.ChunkBytes) {
		if err := send(bytes.Clone(piece)); err != nil {
			return n, err
		}
		n += len(piece)
	}
	return n, nil
}
