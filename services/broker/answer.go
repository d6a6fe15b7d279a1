package broker

import (
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/airlock/airlock/pkg/credential"
	"github.com/airlock/airlock/services/broker/internal/mask"
	"github.com/airlock/airlock/services/broker/internal/ranges"
)

// askForPlainAnswer removes the ways to get an echo back in code, and those for pieces that package ranges does not see to.
func askForPlainAnswer(h http.Header) {
	for _, name := range []string{"Request-Range", "Sec-Websocket-Extensions", "Grpc-Accept-Encoding", "A-Im"} {
		h.Del(name)
	}
	h.Set("Accept-Encoding", "identity")
}

// hide masks all of an answer, or fails if it cannot read it.
func (u *use) hide(resp *http.Response) error {
	patterns := u.patterns
	credential.StripOwnHeaders(resp.Header)
	patterns.Header(resp.Header)
	patterns.Header(resp.Trailer)
	raw := resp.Body
	if resp.StatusCode == http.StatusSwitchingProtocols {
		upgraded, ok := raw.(io.ReadWriteCloser)
		if !ok {
			return errors.New("the host switched protocols unasked")
		}
		resp.Body = struct {
			io.Reader
			io.WriteCloser
		}{patterns.WebSocket(raw), upgraded}
		return nil
	}

	masked, err := u.maskBody(resp)
	if err != nil {
		return err
	}
	resp.Body = &body{Reader: masked, raw: raw, resp: resp, patterns: patterns}
	return nil
}

// encodingOf is empty for an answer whose bytes can be read as they are.
func encodingOf(resp *http.Response) string {
	if grpcEncoding := resp.Header.Get("Grpc-Encoding"); grpcEncoding != "" && grpcEncoding != "identity" {
		return "gRPC " + grpcEncoding
	}
	encoding := strings.ToLower(strings.Join(resp.Header.Values("Content-Encoding"), ","))
	// Some S3 stores keep "aws-chunked" from an object's upload, though they have unpacked it.
	if encoding == "identity" || encoding == "aws-chunked" {
		return ""
	}
	return encoding
}

// masked holds back a fixed amount where the length is known, since no one then waits for a piece.
// In a stream it holds back only the start of a match, which a guest can time. So it does not do
// that for the unsent values, whose first letters that would give away.
func (u *use) masked(body io.Reader, length int64) io.Reader {
	if length >= 0 {
		return u.patterns.PatientReader(body)
	}
	return u.unsent.EagerReader(u.sent.Reader(body))
}

func (u *use) maskBody(resp *http.Response) (io.Reader, error) {
	encoding := encodingOf(resp)
	empty := resp.Body == http.NoBody || resp.ContentLength == 0 || resp.Request.Method == http.MethodHead
	partial := resp.StatusCode == http.StatusPartialContent
	switch {
	case partial && u.part != nil:
		return u.part.Narrow(resp, u.patterns.PatientReader)
	case encoding == "", empty, partial && u.uncheckedRanges:
		return u.masked(resp.Body, resp.ContentLength), nil
	case encoding != "gzip" && encoding != "x-gzip":
		return nil, fmt.Errorf("its answer is encoded as %.40q, in which the secret could not be hidden", encoding)
	}
	unpacked, err := gzip.NewReader(resp.Body)
	if err != nil {
		return nil, fmt.Errorf("its answer is not the gzip that it claims to be: %w", err)
	}
	resp.Header.Del("Content-Encoding")
	resp.Header.Del("Content-Length")
	ranges.DropDigests(resp.Header)
	masked := u.masked(unpacked, resp.ContentLength)
	resp.ContentLength = -1
	return masked, nil
}

// body masks the trailers, which are complete once it is closed.
type body struct {
	io.Reader
	raw      io.Closer
	resp     *http.Response
	patterns mask.Patterns
}

func (b *body) Close() error {
	defer func() { b.patterns.Header(b.resp.Trailer) }()
	return b.raw.Close()
}
