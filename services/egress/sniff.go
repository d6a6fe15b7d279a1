package egress

import (
	"bytes"
	"errors"
	"io"
	"regexp"
	"time"

	"github.com/airlock/airlock/pkg/outbound"
)

type speech int

const (
	silence speech = iota
	speaksTLS
	speaksHTTP
	speaksOther
)

const (
	tlsFirstType, tlsAlert, tlsHandshake, tlsLastType = 0x14, 0x15, 0x16, 0x17
	// linePatience is how long the rest of what may be a request line is waited for.
	linePatience = 250 * time.Millisecond
)

var (
	requestLine      = regexp.MustCompile(`^[A-Za-z-]{1,32} \S+ HTTP/\d`)
	requestLineStart = regexp.MustCompile(`^[A-Z]{1,32}( \S*( H?T?T?P?/?)?)?$`)
)

// sniff looks at a client's first bytes. Zero patience has no end.
func sniff(c *outbound.Conn, patience time.Duration) speech {
	defer c.SetReadDeadline(time.Time{}) //nolint:errcheck // The next read fails too.
	if patience > 0 {
		_ = c.SetReadDeadline(time.Now().Add(patience))
	}
	if _, err := c.Reader.Peek(1); err != nil {
		return silence
	}
	_ = c.SetReadDeadline(time.Now().Add(linePatience))
	for {
		head, _ := c.Reader.Peek(c.Reader.Buffered())
		switch {
		case head[0] >= tlsFirstType && head[0] <= tlsLastType:
			if head, _ = c.Reader.Peek(6); isTLSRecord(head) {
				return speaksTLS
			}
			return speaksOther
		case requestLine.Match(head):
			return speaksHTTP
		case !requestLineStart.Match(head):
			return speaksOther
		case len(head) == c.Reader.Size():
			return speaksHTTP // With a long URL.
		}
		if _, err := c.Reader.Peek(len(head) + 1); err != nil {
			return speaksOther
		}
	}
}

// isTLSRecord takes all that a lenient server would, which is more than honest
// clients send: any version, and other records before the hello.
func isTLSRecord(head []byte) bool {
	const clientHello = 1
	if len(head) < 6 || head[1] == 3 {
		return true
	}
	length := int(head[3])<<8 | int(head[4])
	return head[0] == tlsHandshake && length > 0 && head[5] == clientHello || head[0] == tlsAlert && length == 2
}

var errHiddenHTTP = errors.New("an HTTP request was disguised as another protocol")

// notHTTP fails a stream whose first line turns out to be a request line after all,
// however slowly or oddly it came, before that line's end is passed on. So no
// server sees a request whose Host has not been checked.
type notHTTP struct {
	io.Reader
	// tail is the end of the line so far, without its white space.
	tail    []byte
	cleared bool
}

var httpVersion = regexp.MustCompile(`(?i)HTTP/[\d.]+$`)

func (r *notHTTP) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	for i := 0; i < n && !r.cleared; i++ {
		switch b := p[i]; {
		case (b == '\n' || b == '\r') && httpVersion.Match(r.tail):
			return 0, errHiddenHTTP
		case b == '\n':
			r.cleared = len(r.tail) > 0
		case b > ' ' && (b != '0' || !bytes.HasSuffix(r.tail, []byte("0"))):
			r.tail = append(r.tail[max(0, len(r.tail)-32):], b)
		}
	}
	return n, err
}
