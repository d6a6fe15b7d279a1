package qemu

import (
	"hash/maphash"
	"io"
	"runtime"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/sparse"
)

const (
	page = sparse.PageSize
	// stretchPages are read at once, and fit a core's cache.
	stretchPages = 64
)

// pageSums has a hash of each page that was saved, by stretch. Zero stands for none.
// The kernel only tells which pages have changed since the load, and these tell which have since the last save.
type pageSums map[int64]*[stretchPages]uint64

var seed = maphash.MakeSeed()

// stretch is some adjacent pages that may have changed.
type stretch struct {
	sparse.Extent
	before, after *[stretchPages]uint64
	changed       []sparse.Extent
}

// copyChanged copies those of the suspect pages that differ from their sums, and lists them with the new sums.
func copyChanged(to io.WriterAt, from io.ReaderAt, suspect []sparse.Extent, saved pageSums) ([]sparse.Extent, pageSums, error) {
	const stretchBytes = stretchPages * page
	sums := pageSums{}
	var stretches []stretch
	for _, e := range suspect {
		for at := e.Offset; at < e.End(); {
			n := at / stretchBytes
			if sums[n] == nil {
				sums[n] = new([stretchPages]uint64)
			}
			end := min(e.End(), (n+1)*stretchBytes)
			stretches = append(stretches, stretch{Extent: sparse.Extent{Offset: at, Length: end - at}, before: saved[n], after: sums[n]})
			at = end
		}
	}
	// The guest stands still meanwhile, so its cores are free.
	var next atomic.Int64
	var group errgroup.Group
	for range min(runtime.GOMAXPROCS(0), 4) {
		group.Go(func() error {
			buf := make([]byte, stretchBytes)
			for i := next.Add(1) - 1; i < int64(len(stretches)); i = next.Add(1) - 1 {
				if err := stretches[i].copy(to, from, buf); err != nil {
					return err
				}
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return nil, nil, err
	}
	var changed []sparse.Extent
	for _, s := range stretches {
		for _, e := range s.changed {
			changed = sparse.Append(changed, e)
		}
	}
	return changed, sums, nil
}

func (s *stretch) copy(to io.WriterAt, from io.ReaderAt, buf []byte) error {
	if _, err := from.ReadAt(buf[:s.Length], s.Offset); err != nil {
		return err
	}
	for at := s.Offset; at < s.End(); at += page {
		i := at / page % stretchPages
		s.after[i] = max(1, maphash.Bytes(seed, buf[at-s.Offset:][:page]))
		if s.before == nil || s.before[i] != s.after[i] {
			s.changed = sparse.Append(s.changed, sparse.Extent{Offset: at, Length: page})
		}
	}
	for _, e := range s.changed {
		if _, err := to.WriteAt(buf[e.Offset-s.Offset:][:e.Length], e.Offset); err != nil {
			return err
		}
	}
	return nil
}
