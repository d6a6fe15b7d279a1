// Package body reads the HTTP bodies that the edges must hold whole, and charges what a
// request holds to its caller.
package body

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/limits"
)

const (
	// deadline is how long a JSON body may take to arrive.
	deadline = time.Minute
	// copies counts a body as it is read, as it is decoded, and as it is sent on.
	copies = 3
	// MaxFileBytes is the size of the largest disk, and so bounds a file or an archive.
	MaxFileBytes = 1 << 40
)

type holderKey struct{}

// holder is what one request has taken from its caller's account.
type holder struct {
	account budget.Account

	mu    sync.Mutex
	held  int64
	ended bool
}

// WithAccount returns a context in which Hold charges account. Call release when the request has ended.
func WithAccount(ctx context.Context, account budget.Account) (_ context.Context, release func()) {
	h := &holder{account: account}
	return context.WithValue(ctx, holderKey{}, h), func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.account.Release(h.held)
		h.held, h.ended = 0, true
	}
}

// Hold charges n bytes until the request of ctx ends, or fails with apierr.LimitReached.
func Hold(ctx context.Context, n int) error {
	h, ok := ctx.Value(holderKey{}).(*holder)
	if !ok {
		return nil
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.ended {
		return context.Canceled
	}
	if err := h.account.Take(int64(n)); err != nil {
		return err
	}
	h.held += int64(n)
	return nil
}

// Held returns the request's body, with each read charged by Hold.
func Held(r *http.Request) io.ReadCloser { return heldBody{r.Body, r.Context()} }

type heldBody struct {
	io.ReadCloser
	ctx context.Context
}

func (b heldBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if refusal := Hold(b.ctx, copies*n); refusal != nil {
		return 0, refusal
	}
	return n, err
}

// CheckLength refuses a body that is declared too long, without waiting for any of it.
func CheckLength(r *http.Request, what string, most int64) error {
	if r.ContentLength > most {
		return apierr.TooLarge.New("Content-Length is %d, and %s is at most %d bytes", r.ContentLength, what, most)
	}
	return nil
}

var errTooLarge = apierr.TooLarge.New(
	"a JSON body is at most %d bytes; send large data as a file or as streamed input", limits.RequestBytes)

// ReadJSON returns a body without the white space around it, or nil if it is empty. It does not parse it.
func ReadJSON(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	if r.ContentLength == 0 {
		return nil, nil
	}
	if r.ContentLength > limits.RequestBytes {
		return nil, errTooLarge
	}
	control := http.NewResponseController(w)
	_ = control.SetReadDeadline(time.Now().Add(deadline))
	data, err := io.ReadAll(http.MaxBytesReader(w, Held(r), limits.RequestBytes))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return nil, errTooLarge
	}
	if apierr.LimitReached.Has(err) {
		return nil, err
	}
	// The deadline stays after a failure, or net/http would wait for the rest before it answered.
	if err != nil {
		return nil, apierr.Invalid.New("the body did not arrive whole: %v", err)
	}
	_ = control.SetReadDeadline(time.Time{})
	// Windows tools start UTF-8 with a byte order mark.
	data = bytes.TrimSpace(bytes.TrimPrefix(data, []byte("\uFEFF")))
	if len(data) == 0 {
		return nil, nil
	}
	return data, nil
}
