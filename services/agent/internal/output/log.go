// Package output keeps what processes print, within a budget, for any number
// of readers.
package output

import (
	"math"
	"slices"
	"sync"
)

// Stream is standard output or standard error.
type Stream int

// The streams.
const (
	Stdout Stream = iota
	Stderr
)

const (
	// chunkBytes is the most that one Piece holds.
	chunkBytes = 64 << 10
	// chunkOverhead is charged per chunk, so that tiny ones are bounded too.
	chunkOverhead = 64
	// maxLag is how far a writer may run ahead of a lossless reader.
	maxLag = 128 << 10
)

// Store holds the logs of one sandbox.
type Store struct {
	perLog, total int

	mu   sync.Mutex
	cost int
	logs []*Log // Oldest first.
}

// NewStore keeps the last perLog bytes of each log, and total bytes in all.
func NewStore(perLog, total int) *Store { return &Store{perLog: perLog, total: total} }

// Log is the output of one process: both streams, in the order of arrival.
type Log struct {
	store *Store

	// All below is guarded by store.mu.
	chunks   []chunk
	end      int64
	cost     int
	lossless []*Reader
	lag      int64
	closed   bool
	changed  chan struct{}
}

type chunk struct {
	stream Stream
	offset int64
	data   []byte // Only ever appended to, so readers may share it.
}

func (c chunk) end() int64 { return c.offset + int64(len(c.data)) }
func (c chunk) cost() int  { return len(c.data) + chunkOverhead }

// NewLog starts an empty log.
func (s *Store) NewLog() *Log { return &Log{store: s, lag: maxLag} }

// Write appends data. It waits while a lossless reader is too far behind.
func (l *Log) Write(stream Stream, data []byte) {
	s := l.store
	s.mu.Lock()
	defer s.mu.Unlock()
	for l.end-l.needed() >= l.lag {
		changed := l.await()
		s.mu.Unlock()
		<-changed
		s.mu.Lock()
	}
	for piece := range slices.Chunk(data, chunkBytes) {
		l.add(stream, piece)
	}
	for l.cost > s.perLog && l.dropOldest() {
	}
	s.trim()
	l.notify()
}

func (l *Log) add(stream Stream, data []byte) {
	cost := len(data)
	if n := len(l.chunks); n > 0 && l.chunks[n-1].stream == stream && len(l.chunks[n-1].data)+len(data) <= chunkBytes {
		l.chunks[n-1].data = append(l.chunks[n-1].data, data...)
	} else {
		if n == 0 {
			l.store.logs = append(l.store.logs, l)
		}
		l.chunks = append(l.chunks, chunk{stream, l.end, slices.Clone(data)})
		cost += chunkOverhead
	}
	l.end += int64(len(data))
	l.cost += cost
	l.store.cost += cost
}

// needed is the offset from which everything must still be kept.
func (l *Log) needed() int64 {
	offset := l.end
	for _, r := range l.lossless {
		offset = min(offset, r.offset)
	}
	return offset
}

func (l *Log) canDrop() bool { return len(l.chunks) > 0 && l.chunks[0].end() <= l.needed() }

func (l *Log) dropOldest() bool {
	if !l.canDrop() {
		return false
	}
	l.cost -= l.chunks[0].cost()
	l.store.cost -= l.chunks[0].cost()
	l.chunks[0] = chunk{}
	if l.chunks = l.chunks[1:]; len(l.chunks) == 0 {
		l.chunks = nil
		l.store.logs = slices.DeleteFunc(l.store.logs, func(other *Log) bool { return other == l })
	}
	return true
}

// trim takes from the largest logs, so that a noisy process costs a quiet one nothing.
func (s *Store) trim() {
	for s.cost > s.total {
		var largest *Log
		for _, l := range s.logs {
			if l.canDrop() && (largest == nil || l.cost > largest.cost) {
				largest = l
			}
		}
		if largest == nil {
			return
		}
		largest.dropOldest()
	}
}

func (l *Log) await() <-chan struct{} {
	if l.changed == nil {
		l.changed = make(chan struct{})
	}
	return l.changed
}

func (l *Log) notify() {
	if l.changed != nil {
		close(l.changed)
		l.changed = nil
	}
}

func (l *Log) update(change func()) {
	l.store.mu.Lock()
	defer l.store.mu.Unlock()
	change()
	l.notify()
}

// Unblock stops Write from waiting, for the bounded rest of a process that has
// ended. Lossless readers still get all of it.
func (l *Log) Unblock() { l.update(func() { l.lag = math.MaxInt64 }) }

// AllowLag lets Write run that much further ahead of lossless readers.
func (l *Log) AllowLag(bytes int64) { l.update(func() { l.lag += bytes }) }

// Close marks the end of the output.
func (l *Log) Close() { l.update(func() { l.closed = true }) }

// Discard frees all that no lossless reader still needs.
func (l *Log) Discard() {
	l.update(func() {
		for l.dropOldest() {
		}
	})
}

// End is the number of bytes written so far.
func (l *Log) End() int64 {
	l.store.mu.Lock()
	defer l.store.mu.Unlock()
	return l.end
}
