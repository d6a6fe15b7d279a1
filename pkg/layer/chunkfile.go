package layer

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"hash/crc32"
	"os"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/snapshot"
)

// A chunk's file has its pages as they are, and then a checksum for each. So any read can be
// checked cheaply, and the files need no sync: what a crash has torn is fetched again.
const sumBytes = 4

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// ChunkID is the name that a chunk has in its space.
type ChunkID [sha256.Size]byte

// Chunk is all that it takes to fetch a chunk.
type Chunk struct {
	ID    ChunkID
	KeyID string
	Pages int
}

func chunkOf(keyID string, c *snapshotv1.Chunk) Chunk {
	return Chunk{ID: ChunkID(c.Id), KeyID: keyID, Pages: snapshot.PagesIn(c)}
}

func (c Chunk) bytes() int64 { return int64(c.Pages) * page }

// MissingError says that a chunk is not on this host, or is damaged here.
type MissingError struct{ Chunk }

func (e *MissingError) Error() string {
	return fmt.Sprintf("the worker has no sound copy of chunk %x", e.ID)
}

func (d Dir) chunkFile(id ChunkID) string { return d.chunks() + "/" + hex.EncodeToString(id[:]) }

// pageSum depends on where the page belongs, so that no page passes for another.
func pageSum(id ChunkID, index int, data []byte) uint32 {
	return crc32.Update(binary.LittleEndian.Uint32(id[:])+uint32(index), castagnoli, data)
}

// readChunk fills p with a chunk's pages, from the one at index on.
func (d Dir) readChunk(c Chunk, index int, p []byte) error {
	// Not os.Open, whose attempt to poll the file would cost as much as the read.
	fd, err := unix.Open(d.chunkFile(c.ID), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return &MissingError{c}
	}
	defer unix.Close(fd)
	var room [windowPages * sumBytes]byte
	sums := room[:len(p)/page*sumBytes]
	if n, _ := unix.Pread(fd, p, int64(index)*page); n != len(p) {
		return &MissingError{c}
	}
	if n, _ := unix.Pread(fd, sums, c.bytes()+int64(index)*sumBytes); n != len(sums) {
		return &MissingError{c}
	}
	for i := range len(p) / page {
		if pageSum(c.ID, index+i, p[i*page:][:page]) != binary.LittleEndian.Uint32(sums[i*sumBytes:]) {
			return &MissingError{c}
		}
	}
	return nil
}

// preloadChunk does not wait for the host's disk. It is only a hint, so it does not fail.
func (d Dir) preloadChunk(id ChunkID) {
	if fd, err := unix.Open(d.chunkFile(id), unix.O_RDONLY|unix.O_CLOEXEC, 0); err == nil {
		_ = unix.Fadvise(fd, 0, 0, unix.FADV_WILLNEED)
		unix.Close(fd)
	}
}

func (d Dir) readWholeChunk(c Chunk) ([]byte, error) {
	data := make([]byte, c.bytes())
	return data, d.readChunk(c, 0, data)
}

// writeChunk writes in place. A reader who comes meanwhile finds the chunk missing, and asks for it.
func (d Dir) writeChunk(id ChunkID, data []byte) error {
	sums := make([]byte, 0, windowPages*sumBytes)
	for i := range len(data) / page {
		sums = binary.LittleEndian.AppendUint32(sums, pageSum(id, i, data[i*page:][:page]))
	}
	file, err := os.OpenFile(d.chunkFile(id), os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	if err == nil {
		_, err = file.Write(sums)
	}
	return errors.Join(err, file.Close())
}
