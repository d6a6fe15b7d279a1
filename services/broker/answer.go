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
)

// askForPlainAnswer removes the ways to get an echo back in pieces or in code.
func askForPlainAnswer(h http.Header) {
	for _, name := range []string{"Range", "If-Range", "Request-Range", "Sec-Websocket-Extensions", "Grpc-Accept-Encoding", "A-Im"} {
		h.Del(name)
	}
	h.Set("Accept-Encoding", "identity")
}

// hide masks all of an answer, or fails if it cannot read it.
func hide(resp *http.Response, patterns mask.Patterns) error {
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

	plain := io.Reader(raw)
	encoding := strings.ToLower(strings.Join(resp.Header.Values("Content-Encoding"), ","))
	if grpcEncoding := resp.Header.Get("Grpc-Encoding"); grpcEncoding != "" && grpcEncoding != "identity" {
		encoding = "gRPC " + grpcEncoding
	}
	switch {
	case encoding == "" || encoding == "identity" || raw == http.NoBody || resp.ContentLength == 0 || resp.Request.Method == http.MethodHead:
	case encoding == "gzip" || encoding == "x-gzip":
		var err error
		if plain, err = gzip.NewReader(raw); err != nil {
			return fmt.Errorf("its answer is not the gzip that it claims to be: %w", err)
		}
		resp.Header.Del("Content-Encoding")
		resp.Header.Del("Content-Length")
		resp.ContentLength = -1
	default:
		return fmt.Errorf("its answer is encoded as %.40q, in which the secret could not be hidden", encoding)
	}
	resp.Body = &body{Reader: patterns.Reader(plain), raw: raw, resp: resp, patterns: patterns}
	return nil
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
