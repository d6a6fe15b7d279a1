package snapshot

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/sparse"
)

const (
	page        = sparse.PageSize
	windowBytes = 1 << 20
	windowPages = windowBytes / page
	// transfers is how many chunks of one file move at once.
	transfers = 16
)

func extentsOf(c *snapshotv1.Chunk, size int64) (extents []sparse.Extent) {
	for i := range int64(windowPages) {
		if at := c.Window*windowBytes + i*page; c.Pages[i/8]&(1<<(i%8)) != 0 {
			if at >= size {
				return append(extents, sparse.Extent{Offset: at}) // Which validFile refuses.
			}
			extents = sparse.Append(extents, sparse.Extent{Offset: at, Length: min(page, size-at)})
		}
	}
	return extents
}

// Extents lists the parts of a file that its chunks hold.
func Extents(f *snapshotv1.File) (extents []sparse.Extent) {
	for _, c := range f.GetChunks() {
		for _, e := range extentsOf(c, f.Size) {
			extents = sparse.Append(extents, e)
		}
	}
	return extents
}

// Describe finds the pages in which a file differs from base, which is nil for
// zeros. It reads only the suspect parts, and contacts no store.
func (s *Space) Describe(ctx context.Context, file, base *os.File, suspect []sparse.Extent) (*snapshotv1.File, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	f := &snapshotv1.File{Size: info.Size()}
	now, before, differing := make([]byte, windowBytes), make([]byte, windowBytes), make([]byte, 0, windowBytes)
	chunk := &snapshotv1.Chunk{Window: -1}
	finish := func() {
		if len(differing) > 0 {
			chunk.Id, f.Chunks, differing = s.idOf(differing), append(f.Chunks, chunk), differing[:0]
		}
	}
	for _, e := range sparse.Pages(suspect) {
		for at, end := e.Offset, min(e.End(), f.Size); at < end; {
			if window := at / windowBytes; window != chunk.Window {
				finish()
				chunk = &snapshotv1.Chunk{Window: window, Pages: make([]byte, windowPages/8)}
			}
			n := min(end, (chunk.Window+1)*windowBytes) - at
			_, err := file.ReadAt(now[:n], at)
			if err == nil && base != nil {
				_, err = base.ReadAt(before[:n], at)
			}
			if err = errors.Join(err, ctx.Err()); err != nil {
				return nil, fmt.Errorf("compare %s: %w", file.Name(), err)
			}
			for from := int64(0); from < n; from += page {
				if to, i := min(n, from+page), (at+from)%windowBytes/page; !bytes.Equal(now[from:to], before[from:to]) {
					chunk.Pages[i/8] |= 1 << (i % 8)
					differing = append(differing, now[from:to]...)
				}
			}
			at += n
		}
	}
	finish()
	return f, nil
}

func eachChunk(ctx context.Context, all []*snapshotv1.Chunk, do func(context.Context, *snapshotv1.Chunk) error) error {
	group, going := errgroup.WithContext(ctx)
	group.SetLimit(transfers)
	for _, c := range all {
		if going.Err() == nil {
			group.Go(func() error { return do(going, c) })
		}
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return ctx.Err()
}

func (s *Space) chunkPath(c *snapshotv1.Chunk) string {
	return s.path(chunks, hex.EncodeToString(c.Id))
}

// Upload stores those chunks of a described file that the store lacks, and says
// how many bytes that added.
func (s *Space) Upload(ctx context.Context, f *snapshotv1.File, file io.ReaderAt) (int64, error) {
	var distinct []*snapshotv1.Chunk
	seen := map[string]bool{}
	for _, c := range f.Chunks {
		if !seen[string(c.Id)] {
			seen[string(c.Id)], distinct = true, append(distinct, c)
		}
	}
	var added atomic.Int64
	err := eachChunk(ctx, distinct, func(ctx context.Context, c *snapshotv1.Chunk) error {
		return s.ensure(ctx, s.chunkPath(c), func() error {
			extents := extentsOf(c, f.Size)
			data := make([]byte, 0, sparse.Total(extents))
			for _, e := range extents {
				data = data[:len(data)+int(e.Length)]
				if _, err := file.ReadAt(data[len(data)-int(e.Length):], e.Offset); err != nil {
					return err
				}
			}
			// Or it would spoil every snapshot that has this chunk.
			if !bytes.Equal(s.idOf(data), c.Id) {
				return fmt.Errorf("the worker's copy of chunk %x has changed", c.Id)
			}
			object := s.seal(c.Id, data)
			added.Add(int64(len(object)))
			return storeFailed(s.store.Put(ctx, s.chunkPath(c), object))
		})
	})
	return added.Load(), err
}

// Download checks a file's chunks, and writes them where they belong.
func (s *Space) Download(ctx context.Context, f *snapshotv1.File, file io.WriterAt) error {
	return eachChunk(ctx, f.Chunks, func(ctx context.Context, c *snapshotv1.Chunk) error {
		object, err := s.read(ctx, s.chunkPath(c), 2*windowBytes)
		if err != nil {
			return err
		}
		extents := extentsOf(c, f.Size)
		data, err := s.unseal(c.Id, object)
		if err == nil && int64(len(data)) != sparse.Total(extents) {
			err = errors.New("its size is not what the manifest says")
		}
		if err != nil {
			return damaged(s.chunkPath(c), err)
		}
		for _, e := range extents {
			if _, err := file.WriteAt(data[:e.Length], e.Offset); err != nil {
				return err
			}
			data = data[e.Length:]
		}
		return nil
	})
}
