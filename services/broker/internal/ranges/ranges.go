// Package ranges lets a guest ask for part of an answer, without getting part of an echoed secret.
//
// The host is asked for more, by a margin on each side that is as long as the longest text to hide.
// So an echo that reaches into the guest's part arrives whole, and is masked before the margins are cut off.
package ranges

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"regexp"
	"strconv"
	"strings"
)

// Numbers have at most 18 digits, so that no sum overflows.
var (
	rangeForm        = regexp.MustCompile(`^(?i:bytes)= *([0-9]{0,18})-([0-9]{0,18})$`)
	contentRangeForm = regexp.MustCompile(`^(?i:bytes) ([0-9]{1,18})-([0-9]{1,18})/([0-9]{1,18}|\*)$`)
)

const absent = -1

func number(text string) int64 {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return absent
	}
	return n
}

// Part is what a guest has asked for.
type Part struct {
	// Without first, last is a count of bytes at the end.
	first, last int64
	margin      int64
}

// Widen adds margins to a request's range. If it has none, several, or a malformed one,
// Widen returns nil, and has the request ask for the whole.
func Widen(r *http.Request, margin int) *Part {
	p := parse(r)
	if p == nil {
		AskForWhole(r)
		return nil
	}
	p.margin = int64(margin)
	switch {
	case p.first == absent:
		r.Header.Set("Range", fmt.Sprintf("bytes=-%d", p.last+p.margin))
	case p.last == absent:
		r.Header.Set("Range", fmt.Sprintf("bytes=%d-", max(0, p.first-p.margin)))
	default:
		r.Header.Set("Range", fmt.Sprintf("bytes=%d-%d", max(0, p.first-p.margin), p.last+p.margin))
	}
	return p
}

// AskForWhole removes a request's range.
func AskForWhole(r *http.Request) {
	r.Header.Del("Range")
	r.Header.Del("If-Range")
}

func parse(r *http.Request) *Part {
	m := rangeForm.FindStringSubmatch(strings.Join(r.Header.Values("Range"), ","))
	if m == nil || r.Method != http.MethodGet || r.ContentLength != 0 {
		return nil
	}
	p := &Part{first: number(m[1]), last: number(m[2])}
	if p.first == absent && p.last == absent || p.last != absent && p.last < p.first {
		return nil
	}
	return p
}

var errUnsafe = errors.New("it did not send the range that it was asked for, so the secret could not be hidden")

// cut says where the guest's part lies in what a host has sent. size may be absent.
type cut struct{ first, last, sentFirst, sentLast, size int64 }

func (c cut) pastEnd() bool { return c.size != absent && c.first >= c.size }

// cutOf fails unless the answer has both margins.
func (p *Part) cutOf(resp *http.Response) (c cut, ok bool) {
	m := contentRangeForm.FindStringSubmatch(strings.Join(resp.Header.Values("Content-Range"), ","))
	if m == nil {
		return c, false
	}
	c = cut{first: p.first, last: p.last, sentFirst: number(m[1]), sentLast: number(m[2]), size: number(m[3])}
	switch {
	case p.first == absent && c.size == absent:
		return c, false
	case p.first == absent:
		c.first = max(0, c.size-p.last)
		c.last = math.MaxInt64
	case p.last == absent:
		c.last = math.MaxInt64
	}
	// A host may send less than it was asked for. Only the very end needs no margin.
	if c.sentLast == c.size-1 {
		c.last = min(c.last, c.sentLast)
	} else {
		c.last = min(c.last, c.sentLast-p.margin)
	}
	return c, c.pastEnd() || c.sentFirst <= max(0, c.first-p.margin) && c.first <= c.last
}

// CanNarrow reports whether a 206 answer has the guest's part with both its margins.
func (p *Part) CanNarrow(resp *http.Response) bool {
	_, ok := p.cutOf(resp)
	return ok
}

// Narrow turns the head of a 206 answer into that for the guest's part, and returns that part's body.
// mask must hold back the start of a match until it has seen the rest.
func (p *Part) Narrow(resp *http.Response, mask func(io.Reader) io.Reader) (io.Reader, error) {
	c, ok := p.cutOf(resp)
	if !ok {
		return nil, errUnsafe
	}
	size := "*"
	if c.size != absent {
		size = strconv.FormatInt(c.size, 10)
	}
	if c.pastEnd() {
		resp.StatusCode = http.StatusRequestedRangeNotSatisfiable
		describe(resp, "bytes */"+size, 0)
		return http.NoBody, nil
	}
	length := c.last - c.first + 1
	describe(resp, fmt.Sprintf("bytes %d-%d/%s", c.first, c.last, size), length)
	masked := mask(&exactly{r: resp.Body, left: c.sentLast - c.sentFirst + 1})
	return io.LimitReader(&skipping{r: masked, skip: c.first - c.sentFirst}, length), nil
}

func describe(resp *http.Response, contentRange string, length int64) {
	resp.ContentLength = length
	resp.Header.Set("Content-Length", strconv.FormatInt(length, 10))
	resp.Header.Set("Content-Range", contentRange)
	DropDigests(resp.Header)
}

// DropDigests is for an answer whose body is no longer the one that its host sent.
func DropDigests(h http.Header) {
	for name := range h {
		if name == "Content-Md5" || name == "Content-Digest" || strings.HasPrefix(name, "X-Amz-Checksum-") {
			delete(h, name)
		}
	}
}

// exactly takes an early end for a break, since masking would let go of half a match at an end.
type exactly struct {
	r    io.Reader
	left int64
}

func (e *exactly) Read(p []byte) (int, error) {
	n, err := e.r.Read(p)
	e.left -= int64(n)
	if errors.Is(err, io.EOF) && e.left > 0 {
		err = io.ErrUnexpectedEOF
	}
	return n, err
}

type skipping struct {
	r    io.Reader
	skip int64
}

func (s *skipping) Read(p []byte) (int, error) {
	if s.skip > 0 {
		skipped, err := io.CopyN(io.Discard, s.r, s.skip)
		s.skip -= skipped
		if err != nil {
			return 0, err
		}
	}
	return s.r.Read(p)
}
