package layer

import (
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// Layer is an open layer. It never waits for a chunk: what needs one that is
// not here fails with a *MissingError, and may be tried again.
type Layer struct {
	reader *Reader
	id     string
	size   int64
	// users is guarded by the reader's lock.
	users int

	// form is held to read, and exclusively while the index takes the place of the rest.
	form  sync.RWMutex
	data  *os.File
	marks *pageMap
	below *Layer
	index index

	// writing keeps two writes to one page from undoing each other.
	writing sync.Mutex
}

// Size is in bytes.
func (l *Layer) Size() int64 { return l.size }

// Close ends one use of the layer.
func (l *Layer) Close() {
	l.reader.mu.Lock()
	defer l.reader.mu.Unlock()
	l.reader.release(l)
}

func (l *Layer) check(offset, length int64) error {
	if offset < 0 || length < 0 || offset > l.size || length > l.size-offset {
		return fmt.Errorf("%d bytes at %d are outside the layer: %w", length, offset, unix.EINVAL)
	}
	return nil
}

// ReadAt implements io.ReaderAt, for ranges inside the layer.
func (l *Layer) ReadAt(p []byte, offset int64) (int, error) {
	if err := l.check(offset, int64(len(p))); err != nil {
		return 0, err
	}
	skipped := int(offset % page)
	aligned := skipped == 0 && len(p)%page == 0
	pages := p
	if !aligned {
		pages = make([]byte, (skipped+len(p)+page-1)/page*page)
	}
	if err := l.readPages(pages, offset/page); err != nil {
		return 0, err
	}
	if !aligned {
		copy(p, pages[skipped:])
	}
	return len(p), nil
}

// readPages takes a nil layer for zeros.
func (l *Layer) readPages(p []byte, first int64) error {
	if l == nil {
		clear(p)
		return nil
	}
	l.form.RLock()
	defer l.form.RUnlock()
	if l.index != nil {
		return l.index.read(l.reader.dir, p, first)
	}
	for len(p) > 0 {
		marked, pages := l.marks.run(first, len(p)/page)
		var err error
		if marked {
			_, err = l.data.ReadAt(p[:pages*page], first*page)
		} else {
			err = l.below.readPages(p[:pages*page], first)
		}
		if err != nil {
			return err
		}
		p = p[pages*page:]
		first += int64(pages)
	}
	return nil
}

// WriteAt implements io.WriterAt for a top. What it has written outlives the process.
func (l *Layer) WriteAt(p []byte, offset int64) (int, error) {
	end := offset + int64(len(p))
	if err := l.check(offset, int64(len(p))); err != nil || len(p) == 0 {
		return 0, err
	}
	l.writing.Lock()
	defer l.writing.Unlock()
	for _, edge := range []int64{offset, end} {
		if edge%page == 0 {
			continue
		}
		if err := l.copyUp(edge / page); err != nil {
			return 0, err
		}
	}
	if _, err := l.data.WriteAt(p, offset); err != nil {
		return 0, err
	}
	if err := l.marks.mark(offset/page, end/page); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Files lists those of a top, and of the layers below it that are not merged, in the order in which to sync them.
// So a caller holds no lock while it does. One is closed once its layer is merged or out of use.
func (l *Layer) Files() []*os.File {
	if l == nil {
		return nil
	}
	l.form.RLock()
	defer l.form.RUnlock()
	if l.index != nil {
		return nil
	}
	return append(l.below.Files(), l.data, l.marks.file)
}

// copyUp brings a page into the top, so that a part of it can be written.
func (l *Layer) copyUp(n int64) error {
	if marked, _ := l.marks.run(n, 1); marked {
		return nil
	}
	content := make([]byte, page)
	if err := l.below.readPages(content, n); err != nil {
		return err
	}
	if _, err := l.data.WriteAt(content, n*page); err != nil {
		return err
	}
	return l.marks.mark(n, n+1)
}

// Discard makes a range of a top read as zeros, and gives its room back to the host.
// It fails with EOPNOTSUPP where the host's filesystem cannot do that.
func (l *Layer) Discard(offset, length int64) error {
	if err := l.check(offset, length); err != nil {
		return err
	}
	end := offset + length
	from := min(end, (offset+page-1)/page*page)
	to := max(from, end/page*page)
	if _, err := l.WriteAt(make([]byte, from-offset), offset); err != nil {
		return err
	}
	if _, err := l.WriteAt(make([]byte, end-to), to); err != nil || from == to {
		return err
	}
	l.writing.Lock()
	defer l.writing.Unlock()
	const punch = unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE
	if err := unix.Fallocate(int(l.data.Fd()), punch, from, to-from); err != nil {
		return err
	}
	// A window with nothing below reads as zeros as it is, and so costs the next merge nothing.
	for first := from / page; first < to/page; {
		next := min(to/page, (first/windowPages+1)*windowPages)
		if l.below.mayHaveData(first / windowPages) {
			if err := l.marks.mark(first, next); err != nil {
				return err
			}
		}
		first = next
	}
	return nil
}

func (l *Layer) mayHaveData(window int64) bool {
	if l == nil {
		return false
	}
	l.form.RLock()
	defer l.form.RUnlock()
	if l.index != nil {
		return len(l.index[window]) > 0
	}
	return l.marks.window(window) != bitmap{} || l.below.mayHaveData(window)
}
