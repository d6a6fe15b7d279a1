package process

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/sync/semaphore"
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
	heads := [2]head{{limit: limit, room: s.execRoom}, {limit: limit, room: s.execRoom}}
	stdout, stderr := &heads[output.Stdout], &heads[output.Stderr]
	defer stdout.release()
	defer stderr.release()
	resp := &airlockv1.ExecResponse{ProcessId: p.id}
	for {
		piece, err := reader.Next(ctx)
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return nil, status.FromContextError(err).Err()
		}
		heads[piece.Stream].add(piece.Data)
		resp.Truncated = resp.Truncated || piece.Missed > 0 // Only a retry can have missed any.
	}
	if req.BinaryOutput {
		resp.StdoutBytes, resp.StderrBytes = stdout.data, stderr.data
	} else {
		resp.Stdout, resp.Stderr = stdout.text(), stderr.text()
	}
	resp.Truncated = resp.Truncated || stdout.cut || stderr.cut
	resp.ExitCode, resp.Signal, resp.TimedOut, resp.OomKilled = p.exit.ExitCode, p.exit.Signal, p.exit.TimedOut, p.exit.OomKilled
	return resp, nil
}

// head keeps the start of a stream, as far as its limit and the room that all
// calls share allow.
type head struct {
	limit int
	room  *semaphore.Weighted
	data  []byte
	cut   bool
}

func (h *head) add(data []byte) {
	n := min(len(data), h.limit-len(h.data))
	if h.cut || !h.room.TryAcquire(int64(n)) {
		n = 0
	}
	h.data = append(h.data, data[:n]...)
	h.cut = h.cut || n < len(data)
}

func (h *head) release() { h.room.Release(int64(len(h.data))) }

// text never ends in half a character, and keeps to the limit even though a
// replaced byte takes three.
func (h *head) text() string {
	var d output.Decoder
	var b strings.Builder
	b.Grow(len(h.data))
	for piece := range slices.Chunk(h.data, 32<<10) {
		if b.Len() <= h.limit {
			b.WriteString(d.Decode(piece))
		}
	}
	if !h.cut {
		b.WriteString(d.Flush())
	}
	text, end := b.String(), h.limit
	if len(text) <= end {
		return text
	}
	h.cut = true
	for !utf8.RuneStart(text[end]) {
		end--
	}
	return text[:end]
}
