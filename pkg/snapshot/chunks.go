package snapshot

import (
	"bytes"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"math/bits"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/sparse"
)

const (
	page = sparse.PageSize
	// WindowBytes is the most of a file that one chunk spans.
	WindowBytes = 1 << 20
	// WindowPages is the same in pages.
	WindowPages = WindowBytes / page
)

// FirstPage is the page of its file that a chunk's first bit stands for.
func FirstPage(c *snapshotv1.Chunk) int64 { return c.Window*WindowPages + int64(c.Shift) }

// PagesIn counts a chunk's pages.
func PagesIn(c *snapshotv1.Chunk) (count int) {
	for _, b := range c.Pages {
		count += bits.OnesCount8(b)
	}
	return count
}

// ChunkID names data in this space. It is keyed, so that the store cannot tell what a tenant's chunks hold.
func (s *Space) ChunkID(data []byte) []byte {
	h := sha256.New()
	if s.naming != nil {
		h = hmac.New(sha256.New, s.naming)
	}
	h.Write(data)
	return h.Sum(nil)
}

func (s *Space) chunkPath(id []byte) string { return s.path(chunks, hex.EncodeToString(id)) }

// PutChunk stores a chunk and says how many bytes that added. load is only called if the store lacks it.
func (s *Space) PutChunk(ctx context.Context, id []byte, load func() ([]byte, error)) (added int64, err error) {
	err = s.ensure(ctx, s.chunkPath(id), func() error {
		data, err := load()
		if err != nil {
			return err
		}
		// Wrong bytes under this name would spoil every snapshot that has the chunk.
		if !bytes.Equal(s.ChunkID(data), id) {
			return fmt.Errorf("the worker's copy of chunk %x has changed", id)
		}
		object := s.seal(id, data)
		added = int64(len(object))
		return storeFailed(s.store.Put(ctx, s.chunkPath(id), object))
	})
	return added, err
}

// GetChunk reads and checks a chunk, which must have the given size.
func (s *Space) GetChunk(ctx context.Context, id []byte, size int64) ([]byte, error) {
	object, err := s.read(ctx, s.chunkPath(id), 2*WindowBytes)
	if err != nil {
		return nil, err
	}
	data, err := s.unseal(id, object)
	if err != nil {
		return nil, damaged(s.chunkPath(id), err)
	}
	if int64(len(data)) != size {
		return nil, damaged(s.chunkPath(id), errors.New("its size is not what the manifest says"))
	}
	return data, nil
}
