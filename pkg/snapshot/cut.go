package snapshot

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"io/fs"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
)

const (
	// A chunk of a template's disk ends after one page in cutOdds, and has at least fewestPages.
	cutOdds     = 64
	fewestPages = 64
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// CutDisk stores a template's disk as chunks, and returns the digest of its public manifest, which names it from then on.
// It fails unless r has size bytes with the SHA-256 sum.
func (s *Space) CutDisk(ctx context.Context, sum string, size int64, r io.Reader) (string, error) {
	file := &snapshotv1.File{Size: (size + page - 1) / page * page}
	uploads, going := errgroup.WithContext(ctx)
	uploads.SetLimit(transfers)
	checked := &verifier{r: r, hash: sha256.New(), sum: sum, left: size}
	unread := cut(going, bufio.NewReaderSize(checked, WindowBytes), func(c *snapshotv1.Chunk, data []byte) {
		file.Chunks = append(file.Chunks, c)
		uploads.Go(func() error {
			c.Id = s.ChunkID(data)
			_, err := s.PutChunk(going, c.Id, func() ([]byte, error) { return data, nil })
			return err
		})
	})
	if err := uploads.Wait(); err != nil {
		return "", err
	}
	if unread != nil {
		return "", unread
	}
	m, err := NewManifest(&snapshotv1.Manifest{KeyId: s.ManifestKeyID(), Files: map[string]*snapshotv1.File{DiskFile: file}})
	if err != nil {
		return "", err
	}
	return m.Digest, s.Public().PutManifest(ctx, m)
}

// cut ends chunks where their content says to. A file that lies elsewhere on the disk of
// another version is then cut in the same places, and so has the same chunks.
func cut(ctx context.Context, r io.Reader, emit func(*snapshotv1.Chunk, []byte)) error {
	var chunk *snapshotv1.Chunk
	var data []byte
	finish := func() {
		if chunk != nil {
			emit(chunk, data)
			chunk = nil
		}
	}
	next, zeros := make([]byte, page), make([]byte, page)
	for n := int64(0); ctx.Err() == nil; n++ {
		clear(next)
		got, err := io.ReadFull(r, next)
		if got == 0 && errors.Is(err, io.EOF) {
			finish()
			return nil
		}
		if err != nil && !errors.Is(err, io.ErrUnexpectedEOF) {
			return err
		}
		if chunk != nil && n-FirstPage(chunk) == WindowPages {
			finish()
		}
		if bytes.Equal(next, zeros) {
			continue
		}
		if chunk == nil {
			chunk = &snapshotv1.Chunk{Window: n / WindowPages, Shift: int32(n % WindowPages), Pages: make([]byte, WindowPages/8)}
			data = make([]byte, 0, WindowBytes)
		}
		i := n - FirstPage(chunk)
		chunk.Pages[i/8] |= 1 << (i % 8)
		data = append(data, next...)
		if i >= fewestPages && crc32.Checksum(next, castagnoli)%cutOdds == 0 {
			finish()
		}
	}
	return ctx.Err()
}

// GetCutDisk describes a disk that CutDisk stored. It gives nil for a disk that is stored whole.
func (s *Space) GetCutDisk(ctx context.Context, name string) (*Manifest, error) {
	m, err := s.Public().GetManifest(ctx, name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	if m.Files[DiskFile] == nil {
		return nil, apierr.Damaged.New("the manifest %s is not that of a disk", name)
	}
	return m, nil
}

// PutFirstReads notes which windows of a disk a boot read first, for the next worker to fetch ahead.
func (s *Space) PutFirstReads(ctx context.Context, disk string, windows []int64) error {
	data, err := proto.MarshalOptions{}.MarshalAppend([]byte{chunkFormat}, &snapshotv1.File{FirstReads: windows})
	if err != nil {
		return err
	}
	return storeFailed(s.store.Put(ctx, s.path(hints, disk), data))
}

// GetFirstReads gives nothing if there is no such note, or none that can be read. It is only a hint.
func (s *Space) GetFirstReads(ctx context.Context, disk string) []int64 {
	r, err := s.store.Open(ctx, s.path(hints, disk))
	if err != nil {
		return nil
	}
	defer r.Close()
	data, err := io.ReadAll(io.LimitReader(r, 1+MaxFirstReads*binary.MaxVarintLen64))
	hint := new(snapshotv1.File)
	if err != nil || len(data) == 0 || data[0] != chunkFormat || proto.Unmarshal(data[1:], hint) != nil {
		return nil
	}
	return hint.FirstReads[:min(len(hint.FirstReads), MaxFirstReads)]
}
