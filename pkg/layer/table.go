package layer

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/snapshot"
)

// encodeTable ends it with a checksum, since it is not synced.
func encodeTable(t *layerv1.Table) ([]byte, error) {
	data, err := proto.Marshal(t)
	if err != nil {
		return nil, err
	}
	return binary.LittleEndian.AppendUint32(data, crc32.Checksum(data, castagnoli)), nil
}

func parseTable(data []byte) (*layerv1.Table, error) {
	end := len(data) - sumBytes
	if end < 0 || crc32.Checksum(data[:end], castagnoli) != binary.LittleEndian.Uint32(data[end:]) {
		return nil, errors.New("its checksum is wrong")
	}
	t := new(layerv1.Table)
	if err := proto.Unmarshal(data[:end], t); err != nil {
		return nil, err
	}
	return t, checkTable(t)
}

func checkTable(t *layerv1.Table) error {
	if t.Size <= 0 || t.Size%page != 0 {
		return fmt.Errorf("its size, %d, is not of whole pages", t.Size)
	}
	for _, part := range t.Parts {
		if !snapshot.ValidFile(part.File) || part.File.Size > t.Size {
			return errors.New("its chunks are malformed")
		}
	}
	return nil
}

// readTable fails with fs.ErrNotExist for a layer that is not merged.
func (d Dir) readTable(id string) (*layerv1.Table, error) {
	data, err := os.ReadFile(d.file(id, tableFile))
	if err != nil {
		return nil, err
	}
	t, err := parseTable(data)
	if err != nil {
		return nil, fmt.Errorf("%s is damaged: %w", d.file(id, tableFile), err)
	}
	return t, nil
}

// piece is a chunk at its place in a layer.
type piece struct {
	Chunk
	first int64
	has   bitmap
}

// index lists for each window the pieces that reach into it. Later ones lie over earlier ones.
type index map[int64][]*piece

func indexOf(t *layerv1.Table) index {
	x := index{}
	for _, part := range t.Parts {
		for _, c := range part.File.Chunks {
			p := &piece{Chunk: chunkOf(part.KeyId, c), first: snapshot.FirstPage(c), has: bitmap(c.Pages)}
			x[c.Window] = append(x[c.Window], p)
			if c.Shift > 0 {
				x[c.Window+1] = append(x[c.Window+1], p)
			}
		}
	}
	return x
}

// find gives nil for a page of zeros.
func (x index) find(n int64) *piece {
	for _, p := range slices.Backward(x[n/windowPages]) {
		if i := n - p.first; i >= 0 && i < windowPages && p.has.has(int(i)) {
			return p
		}
	}
	return nil
}

// read fills p with whole pages.
func (x index) read(d Dir, p []byte, first int64) error {
	x.readAhead(d, first, len(p)/page)
	for len(p) > 0 {
		from := x.find(first)
		pages := 1
		for pages*page < len(p) && x.find(first+int64(pages)) == from {
			pages++
		}
		if from == nil {
			clear(p[:pages*page])
		} else if err := d.readChunk(from.Chunk, from.has.before(int(first-from.first)), p[:pages*page]); err != nil {
			return err
		}
		p = p[pages*page:]
		first += int64(pages)
	}
	return nil
}

// readAhead takes a long read that enters a window for part of a scan, and has the host load a later window.
// The host's kernel would not, since each chunk is a file of its own.
func (x index) readAhead(d Dir, first int64, pages int) {
	const (
		longReadPages = 64
		windowsAhead  = 4
	)
	last := (first + int64(pages) - 1) / windowPages
	if pages < longReadPages || last*windowPages < first {
		return
	}
	for _, p := range x[last+windowsAhead] {
		d.preloadChunk(p.ID)
	}
}
