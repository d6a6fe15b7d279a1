// Package chunks joins io's readers and writers to streams of messages.
package chunks

import (
	"bytes"
	"errors"
	"io"

	"github.com/airlock/airlock/pkg/limits"
)

// Send passes all of r to send, as it comes. It returns only r's errors: when
// sending on a gRPC stream fails, it is the stream's answer that says why.
func Send(r io.Reader, send func([]byte) error) error {
	for buf := make([]byte, limits.ChunkBytes); ; {
		n, err := r.Read(buf)
		// A message must not change once it has been sent.
		if n > 0 && send(bytes.Clone(buf[:n])) != nil || errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}
