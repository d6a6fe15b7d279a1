package layer

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"sync"

	"github.com/airlock/airlock/pkg/sparse"
)

const bitmapBytes = int64(len(bitmap{}))

// pageMap says which pages a layer's data file holds. Holes could not, since some filesystems make them as they like.
// Its file has a bitmap for each window. One caller at a time may mark pages.
type pageMap struct {
	file *os.File

	mu      sync.RWMutex
	windows map[int64]bitmap
}

func readPageMap(file *os.File) (*pageMap, error) {
	extents, err := sparse.Extents(file)
	if err != nil {
		return nil, err
	}
	m := &pageMap{file: file, windows: map[int64]bitmap{}}
	for _, e := range extents {
		r := bufio.NewReader(io.NewSectionReader(file, e.Offset, e.Length))
		for at := e.Offset; at < e.End(); at += bitmapBytes {
			var b bitmap
			if _, err := io.ReadFull(r, b[:]); err != nil {
				return nil, fmt.Errorf("read %s: %w", file.Name(), err)
			}
			if b != (bitmap{}) {
				m.windows[at/bitmapBytes] = b
			}
		}
	}
	return m, nil
}

func (m *pageMap) window(n int64) bitmap {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.windows[n]
}

// run says whether a page is marked, and how many from there on are alike, up to most and within its window.
func (m *pageMap) run(first int64, most int) (marked bool, pages int) {
	b := m.window(first / windowPages)
	from := int(first % windowPages)
	marked = b.has(from)
	for pages < most && from+pages < windowPages && b.has(from+pages) == marked {
		pages++
	}
	return marked, pages
}

// mark records the pages from first up to end. Their data must have been written.
func (m *pageMap) mark(first, end int64) error {
	for first < end {
		n := first / windowPages
		before := m.window(n)
		after := before
		for ; first < min(end, (n+1)*windowPages); first++ {
			after.set(int(first % windowPages))
		}
		if after == before {
			continue
		}
		if _, err := m.file.WriteAt(after[:], n*bitmapBytes); err != nil {
			return err
		}
		m.mu.Lock()
		m.windows[n] = after
		m.mu.Unlock()
	}
	return nil
}
