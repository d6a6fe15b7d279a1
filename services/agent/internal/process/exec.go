package process

import (
	"context"
	"errors"
	"io"
	"unicode/utf8"

	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/services/agent/internal/output"
)

const defaultOutputBytes = 1 << 20

// Exec implements airlockv1.ProcessServiceServer.
func (s *Service) Exec(ctx context.Context, req *airlockv1.ExecRequest) (*airlockv1.ExecResponse, error) {
	var opts options
	if req.Input != nil {
		opts.input = append([]byte(req.GetStdin()), req.GetStdinBytes()...)
	}
	p, reader, err := s.start(ctx, req, opts, true)
	if err != nil {
		return nil, err
	}
	defer reader.Close()

	limit := defaultOutputBytes
	if req.MaxOutputBytes != nil {
		limit = int(*req.MaxOutputBytes)
	}
	var heads [2]head
	resp := &airlockv1.ExecResponse{ProcessId: p.id}
	for {
		piece, err := reader.Next(ctx)
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return nil, status.FromContextError(err).Err()
		}
		heads[piece.Stream].add(piece.Data, limit)
		resp.Truncated = resp.Truncated || piece.Missed > 0 // Only a retry can have missed any.
	}
	stdout, stderr := &heads[output.Stdout], &heads[output.Stderr]
	if req.BinaryOutput {
		resp.StdoutBytes, resp.StderrBytes = stdout.data, stderr.data
	} else {
		resp.Stdout, resp.Stderr = stdout.text(limit), stderr.text(limit)
	}
	resp.Truncated = resp.Truncated || stdout.cut || stderr.cut
	resp.ExitCode, resp.Signal, resp.TimedOut, resp.OomKilled = p.exit.ExitCode, p.exit.Signal, p.exit.TimedOut, p.exit.OomKilled
	return resp, nil
}

// head keeps the start of a stream.
type head struct {
	data []byte
	cut  bool
}

func (h *head) add(data []byte, limit int) {
	room := min(len(data), limit-len(h.data))
	h.data = append(h.data, data[:room]...)
	h.cut = h.cut || room < len(data)
}

// text never ends in half a character, and keeps to the limit even though a
// replaced byte takes three.
func (h *head) text(limit int) string {
	var d output.Decoder
	text := d.Decode(h.data)
	if !h.cut {
		text += d.Flush()
	}
	if len(text) <= limit {
		return text
	}
	h.cut = true
	for !utf8.RuneStart(text[limit]) {
		limit--
	}
	return text[:limit]
}
