package cache

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"sync/atomic"
	"time"
)

// reader is one request's view of an entry. If the shared download breaks, as when the sandbox that
// began it is deleted, the reader carries on with a download of its own.
type reader struct {
	entry *entry
	// head is the entry's, as of when the reader was made.
	head    *head
	request *http.Request
	next    http.RoundTripper
	file    *os.File
	offset  int64
	// direct is the host's body, once the entry has no more to give. It ends with the request.
	direct io.Reader

	closed atomic.Bool
}

func (r *reader) Read(p []byte) (int, error) {
	ctx := r.request.Context()
	for r.direct == nil {
		written, changed, end := r.entry.state()
		switch {
		case ctx.Err() != nil:
			return 0, ctx.Err()
		case r.closed.Load():
			return 0, os.ErrClosed
		case r.offset < written:
			return r.readFile(p[:min(int64(len(p)), written-r.offset)], end == nil)
		case errors.Is(end, io.EOF):
			return 0, io.EOF
		case end != nil:
			if err := r.goDirect(); err != nil {
				return 0, err
			}
		default:
			select {
			case <-changed:
			case <-ctx.Done():
			case <-time.After(r.entry.cache.stallAfter):
				// So a client that tries again gets a new download.
				r.entry.cache.remove(r.entry)
			}
		}
	}
	return r.direct.Read(p)
}

func (r *reader) readFile(p []byte, arriving bool) (int, error) {
	n, err := r.file.ReadAt(p, r.offset)
	if err != nil {
		if !errors.Is(err, os.ErrClosed) {
			r.entry.cache.remove(r.entry)
		}
		// Neither an early io.EOF nor the file's name may reach the guest.
		return 0, errors.New("the download cache could not read its file")
	}
	r.offset += int64(n)
	if arriving {
		r.entry.noteRead(r.offset)
	}
	return n, nil
}

func (r *reader) goDirect() error {
	if rest := r.entry.takeRest(); rest != nil {
		context.AfterFunc(r.request.Context(), rest.stop)
		r.direct = rest
		return nil
	}
	body, err := r.fetchAgain()
	if err != nil {
		return fmt.Errorf("the download broke off, and could not be repeated: %w", err)
	}
	r.direct = body
	return nil
}

// fetchAgain skips what the reader has had, and checks that that is the same as before.
func (r *reader) fetchAgain() (io.Reader, error) {
	out := r.request.Clone(r.request.Context())
	out.Header.Del("If-None-Match")
	out.Header.Del("If-Modified-Since")
	resp, err := r.next.RoundTrip(out)
	if err != nil {
		return nil, err
	}
	same := resp.StatusCode == http.StatusOK && resp.ContentLength == r.entry.length &&
		resp.Header.Get("Etag") == r.head.header.Get("Etag") &&
		startAlike(resp.Body, io.NewSectionReader(r.file, 0, r.offset), r.offset)
	if !same {
		resp.Body.Close()
		return nil, errors.New("the host's answer has changed")
	}
	return resp.Body, nil
}

func startAlike(a, b io.Reader, n int64) bool {
	sumA, sumB := sha256.New(), sha256.New()
	_, errA := io.CopyN(sumA, a, n)
	_, errB := io.CopyN(sumB, b, n)
	return errA == nil && errB == nil && bytes.Equal(sumA.Sum(nil), sumB.Sum(nil))
}

// Close may be called while Read is waiting.
func (r *reader) Close() error {
	if r.closed.Swap(true) {
		return nil
	}
	if r.file != nil {
		r.file.Close()
	}
	r.entry.cache.release(r.entry)
	return nil
}

// drop is Close for a reader that may be nil.
func (r *reader) drop() {
	if r != nil {
		r.Close()
	}
}
