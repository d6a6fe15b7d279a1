package egress

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync"

	"github.com/airlock/airlock/pkg/daemon"
)

const (
	batchBytes = 128 << 10
	// bulkBytes is how much a body must have brought before it is read ahead.
	bulkBytes = 1 << 20
)

var batches = sync.Pool{New: func() any { return new([batchBytes]byte) }}

// batched reads a body ahead, so that each Read returns all that has come
// meanwhile. TLS gives 16 KiB at a time, and passing on each such piece by itself
// costs three writes. Nothing waits for more: a slow stream stays unbuffered.
type batched struct {
	body io.ReadCloser

	mu      sync.Mutex
	changed sync.Cond
	// buf[start:end] has come and not been read. err follows it.
	buf        *[batchBytes]byte
	start, end int
	err        error
	// users are the reader and the filler. The last to leave returns the buffer.
	users  int
	closed bool
}

func newBatched(body io.ReadCloser) *batched {
	b := &batched{body: body, buf: batches.Get().(*[batchBytes]byte), users: 2}
	b.changed.L = &b.mu
	go b.fill()
	return b
}

func (b *batched) fill() {
	b.mu.Lock()
	defer b.mu.Unlock()
	defer b.leave()
	for b.err == nil && !b.closed {
		if b.start == b.end {
			b.start, b.end = 0, 0
		}
		if b.end == batchBytes {
			b.changed.Wait()
			continue
		}
		room := b.buf[b.end:]
		b.mu.Unlock()
		n, err := b.readBody(room)
		b.mu.Lock()
		b.end, b.err = b.end+n, err
		b.changed.Broadcast()
	}
}

func (b *batched) readBody(p []byte) (n int, err error) {
	defer daemon.Recover(context.Background(), "read a body ahead", &err)
	return b.body.Read(p)
}

func (b *batched) Read(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.start == b.end && b.err == nil {
		b.changed.Wait()
	}
	n := copy(p, b.buf[b.start:b.end])
	if b.start += n; b.start < b.end {
		return n, nil
	}
	b.changed.Broadcast()
	return n, b.err
}

func (b *batched) Close() error {
	b.mu.Lock()
	if !b.closed {
		b.closed = true
		b.changed.Broadcast()
		b.leave()
	}
	b.mu.Unlock()
	return b.body.Close()
}

func (b *batched) leave() {
	if b.users--; b.users == 0 {
		batches.Put(b.buf)
	}
}

// ready reports whether Read would return at once.
func (b *batched) ready() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.start < b.end || b.err != nil
}

// corkedBody keeps the guest's connection corked while more of the body is at hand, so
// that several pieces and their framing leave in one system call.
type corkedBody struct {
	*batched
	out *cork
}

func (b corkedBody) Read(p []byte) (int, error) {
	if !b.ready() {
		if err := b.out.release(); err != nil {
			return 0, err
		}
	}
	n, err := b.batched.Read(p)
	if err != nil {
		return n, cmp.Or(b.out.release(), err)
	}
	b.out.hold()
	return n, nil
}

func (b corkedBody) Close() error { return errors.Join(b.out.release(), b.batched.Close()) }

// bulkAware turns into a batched body once it has proved large.
type bulkAware struct {
	io.ReadCloser
	// out is nil unless the answer has a TLS connection to itself.
	out  *cork
	read int
}

func (b *bulkAware) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if b.read >= bulkBytes || err != nil {
		return n, err
	}
	b.read += n
	switch {
	case b.read < bulkBytes:
	case b.out == nil:
		b.ReadCloser = newBatched(b.ReadCloser)
	default:
		b.ReadCloser = corkedBody{newBatched(b.ReadCloser), b.out}
	}
	return n, nil
}
