package snapshot

import (
	"bytes"
	"context"
	"io"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/sparse"
)

// transfers is how many chunks of one file move at once.
const transfers = 16

func extentsOf(c *snapshotv1.Chunk, size int64) (extents []sparse.Extent) {
	for i := range int64(WindowPages) {
		if at := (FirstPage(c) + i) * page; c.Pages[i/8]&(1<<(i%8)) != 0 {
			extents = sparse.Append(extents, sparse.Extent{Offset: at, Length: min(page, size-at)})
		}
	}
	return extents
}

// Extents lists the parts of a file that its chunks hold, in whole pages.
func Extents(f *snapshotv1.File) (extents []sparse.Extent) {
	for _, c := range f.GetChunks() {
		extents = append(extents, extentsOf(c, f.Size)...)
	}
	return sparse.Pages(extents)
}

// Describe lists the pages of a small file that are not zeros. It contacts no store.
func (s *Space) Describe(data []byte) *snapshotv1.File {
	f := &snapshotv1.File{Size: int64(len(data))}
	zeros := make([]byte, page)
	for window, content := range slices.Collect(slices.Chunk(data, WindowBytes)) {
		chunk := &snapshotv1.Chunk{Window: int64(window), Pages: make([]byte, WindowPages/8)}
		var kept []byte
		for i, p := range slices.Collect(slices.Chunk(content, page)) {
			if !bytes.Equal(p, zeros[:len(p)]) {
				chunk.Pages[i/8] |= 1 << (i % 8)
				kept = append(kept, p...)
			}
		}
		if kept != nil {
			chunk.Id = s.ChunkID(kept)
			f.Chunks = append(f.Chunks, chunk)
		}
	}
	return f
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

// Upload stores those chunks of a described file that the store lacks, and says
// how many bytes that added.
func (s *Space) Upload(ctx context.Context, f *snapshotv1.File, file io.ReaderAt) (int64, error) {
	var added atomic.Int64
	err := eachChunk(ctx, f.Chunks, func(ctx context.Context, c *snapshotv1.Chunk) error {
		n, err := s.PutChunk(ctx, c.Id, func() ([]byte, error) { return Gather(c, f.Size, file) })
		added.Add(n)
		return err
	})
	return added.Load(), err
}

// Gather reads a chunk's pages out of the file that it describes, which has the given size.
func Gather(c *snapshotv1.Chunk, size int64, file io.ReaderAt) ([]byte, error) {
	extents := extentsOf(c, size)
	data := make([]byte, sparse.Total(extents))
	rest := data
	for _, e := range extents {
		if _, err := file.ReadAt(rest[:e.Length], e.Offset); err != nil {
			return nil, err
		}
		rest = rest[e.Length:]
	}
	return data, nil
}

// Download checks the chunks of a file that Describe listed, and writes them where they belong.
func (s *Space) Download(ctx context.Context, f *snapshotv1.File, file io.WriterAt) error {
	return eachChunk(ctx, f.Chunks, func(ctx context.Context, c *snapshotv1.Chunk) error {
		extents := extentsOf(c, f.Size)
		data, err := s.GetChunk(ctx, c.Id, sparse.Total(extents))
		if err != nil {
			return err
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
