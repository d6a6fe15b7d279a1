package sigv4

import (
	"bufio"
	"errors"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/airlock/airlock/pkg/outbound"
)

// The kinds of body that X-Amz-Content-Sha256 can name.
const (
	signedChunks             = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"
	signedChunksAndTrailer   = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER"
	unsigned                 = "UNSIGNED-PAYLOAD"
	unsignedChunksAndTrailer = "STREAMING-UNSIGNED-PAYLOAD-TRAILER"
)

const maxTrailerLines = 16

var errChunks = errors.New("the request's body is not the aws-chunked that it claims to be")

// dropChunkSignatures turns a body whose chunks are signed one by one into its unsigned
// kind, which TLS protects. So no chunk has to be held, as it would to be signed.
func dropChunkSignatures(r *http.Request, hasTrailer bool) error {
	length, err := strconv.ParseUint(r.Header.Get("X-Amz-Decoded-Content-Length"), 10, 63)
	if err != nil || r.Body == nil {
		return &outbound.RefusedError{Reason: errChunks.Error()}
	}
	body := &chunks{r: bufio.NewReader(r.Body), framed: hasTrailer}
	if hasTrailer {
		r.Header.Set(hashHeader, unsignedChunksAndTrailer)
		setBody(r, body, -1)
		return nil
	}
	r.Header.Set(hashHeader, unsigned)
	r.Header.Del("X-Amz-Decoded-Content-Length")
	encodings := strings.FieldsFunc(strings.Join(r.Header.Values("Content-Encoding"), ","), func(r rune) bool {
		return r == ',' || r == ' '
	})
	r.Header.Del("Content-Encoding")
	if rest := slices.DeleteFunc(encodings, func(e string) bool { return e == "aws-chunked" }); len(rest) > 0 {
		r.Header.Set("Content-Encoding", strings.Join(rest, ","))
	}
	setBody(r, body, int64(length))
	return nil
}

// chunks reads an aws-chunked body, less its signatures.
type chunks struct {
	r *bufio.Reader
	// framed keeps the sizes and the trailer. Otherwise only the data is given.
	framed bool

	// framing comes before the left bytes of a chunk's data.
	framing        string
	left           int64
	started, ended bool
}

func (c *chunks) Read(p []byte) (int, error) {
	for c.framing == "" && c.left == 0 {
		if c.ended {
			return 0, io.EOF
		}
		framing, err := c.nextChunk()
		if err != nil {
			return 0, err
		}
		if c.framed {
			c.framing = framing
		}
	}
	if c.framing != "" {
		n := copy(p, c.framing)
		c.framing = c.framing[n:]
		return n, nil
	}
	n, err := c.r.Read(p[:min(int64(len(p)), c.left)])
	c.left -= int64(n)
	if errors.Is(err, io.EOF) {
		err = errChunks
	}
	return n, err
}

// nextChunk reads up to a chunk's data, or after the last chunk to the end. It returns what it read, less signatures.
func (c *chunks) nextChunk() (framing string, err error) {
	if c.started {
		if end, err := c.line(); err != nil || end != "" {
			return "", errChunks
		}
		framing = "\r\n"
	}
	c.started = true
	head, err := c.line()
	if err != nil {
		return "", errChunks
	}
	sizeText, _, _ := strings.Cut(head, ";")
	size, err := strconv.ParseUint(sizeText, 16, 63)
	if err != nil {
		return "", errChunks
	}
	c.left = int64(size)
	framing += sizeText + "\r\n"
	if size > 0 {
		return framing, nil
	}
	trailer, err := c.trailer()
	c.ended = err == nil
	return framing + trailer, err
}

// trailer skips empty lines, since some clients put one before the trailer's signature.
func (c *chunks) trailer() (string, error) {
	var kept strings.Builder
	for range maxTrailerLines {
		line, err := c.line()
		if errors.Is(err, io.EOF) && line == "" {
			return kept.String() + "\r\n", nil
		}
		if err != nil {
			break
		}
		if line != "" && !strings.HasPrefix(strings.ToLower(line), "x-amz-trailer-signature:") {
			kept.WriteString(line + "\r\n")
		}
	}
	return "", errChunks
}

// line fails for one that is longer than the reader's buffer.
func (c *chunks) line() (string, error) {
	line, err := c.r.ReadSlice('\n')
	return strings.TrimRight(string(line), "\r\n"), err
}
