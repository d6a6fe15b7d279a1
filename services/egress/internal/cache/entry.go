package cache

import (
	"cmp"
	"container/list"
	"context"
	"errors"
	"io"
	"os"
	"sync"

	"github.com/airlock/airlock/pkg/daemon"
)

const (
	pieceBytes = 128 << 10
	// aheadBytes is how far a download runs ahead of its fastest reader, so that sandboxes' rate limits hold.
	aheadBytes = 4 << 20
)

// entry is one stored answer, whose body may still be arriving.
type entry struct {
	cache   *Cache
	key     key
	variant string
	path    string
	// length is -1 if the host has not stated it.
	length int64

	// These are guarded by cache.mu.
	head    *head
	charged size
	listed  bool
	readers int
	idleAt  *list.Element

	mu sync.Mutex
	// changed is closed, and replaced, whenever one of the fields below has changed.
	changed       chan struct{}
	written, read int64
	// end is nil while the body is arriving, and io.EOF once it is whole.
	end error
	// stop ends the request to the host, unless a reader has taken that over.
	stop context.CancelFunc
	// rest is the body after what was stored, for the first reader that meets errNotStored.
	rest *remainder
}

var (
	errNotStored = errors.New("the download cache has no room")
	errAbandoned = errors.New("no one reads the download")
)

func newEntry(c *Cache, k key, h *head, path string, length int64) *entry {
	return &entry{cache: c, key: k, head: h, path: path, length: length, changed: make(chan struct{})}
}

// change runs under e.mu, and wakes all who wait.
func (e *entry) change(change func()) {
	e.mu.Lock()
	defer e.mu.Unlock()
	change()
	close(e.changed)
	e.changed = make(chan struct{})
}

// state is what has been written, how the download has ended, and a channel that says when either changes.
func (e *entry) state() (written int64, changed <-chan struct{}, end error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.written, e.changed, e.end
}

func (e *entry) whole() bool {
	_, _, end := e.state()
	return errors.Is(end, io.EOF)
}

// abandon stops the download, if that is still under way.
func (e *entry) abandon() {
	e.change(func() {
		if e.end == nil {
			e.end = errAbandoned
		}
		if e.stop != nil {
			e.stop()
		}
	})
}

// takeRest gives the part of the body that was not stored, once.
func (e *entry) takeRest() (rest *remainder) {
	e.mu.Lock()
	defer e.mu.Unlock()
	rest = e.rest
	e.rest = nil
	e.stop = nil
	return rest
}

// fill copies the host's body into the entry's file, in the background. stop ends the body's request.
func (e *entry) fill(body io.ReadCloser, stop context.CancelFunc) {
	e.change(func() { e.stop = stop })
	go func() {
		unwritten, end := e.copyFrom(body)
		if !errors.Is(end, io.EOF) {
			e.cache.remove(e)
		}
		rest := &remainder{unwritten: unwritten, body: body, stop: stop}
		e.change(func() {
			if e.end == nil && errors.Is(end, errNotStored) {
				e.rest, rest = rest, nil
			} else {
				e.stop = nil
			}
			e.end = cmp.Or(e.end, end)
		})
		if rest != nil {
			rest.Close()
		}
	}()
}

// copyFrom ends with io.EOF for a whole body, and with errNotStored if it could not write what it had read.
func (e *entry) copyFrom(body io.Reader) (unwritten []byte, end error) {
	defer daemon.Recover(context.Background(), "store a download", &end)
	file, err := os.OpenFile(e.path, os.O_WRONLY, 0)
	if err != nil {
		return nil, errNotStored
	}
	defer file.Close()
	buf := make([]byte, pieceBytes)
	for written := int64(0); e.awaitReaders(); {
		n, err := body.Read(buf)
		written += int64(n)
		if !e.cache.reserve(e, written) {
			return buf[:n], errNotStored
		}
		if _, err := file.Write(buf[:n]); err != nil {
			return buf[:n], errNotStored
		}
		// A reader may leave once it has the stated length, and must find the entry whole then.
		if written == e.length {
			err = io.EOF
		}
		e.change(func() {
			e.written = written
			if errors.Is(err, io.EOF) && e.end == nil {
				e.end = io.EOF
			}
		})
		if err != nil {
			return nil, err
		}
	}
	return nil, errAbandoned
}

// awaitReaders waits until more is wanted, and reports whether the download is to go on.
func (e *entry) awaitReaders() bool {
	for {
		e.mu.Lock()
		ahead, ended, changed := e.written-e.read, e.end != nil, e.changed
		e.mu.Unlock()
		if ended || ahead < aheadBytes {
			return !ended
		}
		<-changed
	}
}

// noteRead tells a download that is under way how far a reader has come.
func (e *entry) noteRead(offset int64) {
	e.change(func() { e.read = max(e.read, offset) })
}

// remainder is a host's body, behind a piece of it that has been read already.
type remainder struct {
	unwritten []byte
	body      io.ReadCloser
	stop      context.CancelFunc
}

func (r *remainder) Read(p []byte) (int, error) {
	if len(r.unwritten) == 0 {
		return r.body.Read(p)
	}
	n := copy(p, r.unwritten)
	r.unwritten = r.unwritten[n:]
	return n, nil
}

func (r *remainder) Close() error {
	defer r.stop()
	return r.body.Close()
}
