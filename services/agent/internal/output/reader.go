package output

import (
	"context"
	"io"
	"slices"
	"sort"
)

// Reader follows a log from an offset.
type Reader struct {
	log    *Log
	offset int64
}

// Piece is some output, or a gap.
type Piece struct {
	Stream Stream
	// Data must not be changed.
	Data []byte
	// Missed is the size of a gap.
	Missed int64
	// Next is the offset after this piece.
	Next int64
}

// Follow starts a reader at offset, which must not be past End. A lossless one
// holds the writer back rather than miss anything, until it is closed.
func (l *Log) Follow(offset int64, lossless bool) *Reader {
	r := &Reader{log: l, offset: offset}
	if lossless {
		l.update(func() { l.lossless = append(l.lossless, r) })
	}
	return r
}

// Close ends the reader's hold on the log.
func (r *Reader) Close() {
	r.log.update(func() {
		r.log.lossless = slices.DeleteFunc(r.log.lossless, func(other *Reader) bool { return other == r })
	})
}

// Next waits for the next piece. It returns io.EOF at the end of a closed log.
func (r *Reader) Next(ctx context.Context) (Piece, error) {
	l := r.log
	for {
		l.store.mu.Lock()
		if r.offset < l.end {
			defer l.store.mu.Unlock()
			piece := l.pieceAt(r.offset)
			r.offset = piece.Next
			l.notify()
			return piece, nil
		}
		closed, changed := l.closed, l.await()
		l.store.mu.Unlock()
		if closed {
			return Piece{}, io.EOF
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return Piece{}, ctx.Err()
		}
	}
}

func (l *Log) pieceAt(offset int64) Piece {
	start := l.end
	if len(l.chunks) > 0 {
		start = l.chunks[0].offset
	}
	if offset < start {
		return Piece{Missed: start - offset, Next: start}
	}
	c := l.chunks[sort.Search(len(l.chunks), func(i int) bool { return l.chunks[i].end() > offset })]
	return Piece{Stream: c.stream, Data: slices.Clip(c.data[offset-c.offset:]), Next: c.end()}
}

// Before returns up to n of a stream's bytes from just before offset.
func (l *Log) Before(stream Stream, offset int64, n int) []byte {
	l.store.mu.Lock()
	defer l.store.mu.Unlock()
	var found []byte
	for _, c := range slices.Backward(l.chunks) {
		if c.stream == stream && c.offset < offset {
			data := c.data[:min(c.end(), offset)-c.offset]
			if found = slices.Concat(data[max(0, len(data)-(n-len(found))):], found); len(found) == n {
				break
			}
		}
	}
	return found
}
