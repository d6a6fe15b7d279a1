package layer

import (
	"encoding/hex"
	"os"
	"path/filepath"
	"sync"

	"github.com/airlock/airlock/pkg/api/layerv1"
)

// chunkSet counts the users of each chunk, and removes its file with the last.
type chunkSet struct {
	dir Dir

	mu  sync.Mutex
	all map[ChunkID]*cached
	// bytes is in those that are here.
	bytes int64
	// counts numbers the calls of bytesOf.
	counts uint64
}

// cached is a chunk that some layer has. It need not be here.
type cached struct {
	Chunk
	// The rest is guarded by chunkSet.mu.
	users int
	here  bool
	// counted is the last count that has had it.
	counted uint64
}

func newChunkSet(dir Dir) *chunkSet { return &chunkSet{dir: dir, all: map[ChunkID]*cached{}} }

func (s *chunkSet) hold(c Chunk) *cached {
	s.mu.Lock()
	defer s.mu.Unlock()
	held := s.all[c.ID]
	if held == nil {
		held = &cached{Chunk: c}
		s.all[c.ID] = held
	}
	held.users++
	return held
}

func (s *chunkSet) holdAll(table *layerv1.Table) (held []*cached) {
	for _, part := range table.Parts {
		for _, c := range part.File.Chunks {
			held = append(held, s.hold(chunkOf(part.KeyId, c)))
		}
	}
	return held
}

func (s *chunkSet) release(held ...*cached) {
	for _, c := range held {
		s.mu.Lock()
		if c.users--; c.users == 0 {
			s.note(c, false)
			delete(s.all, c.ID)
			os.Remove(s.dir.chunkFile(c.ID))
		}
		s.mu.Unlock()
	}
}

// note needs s.mu.
func (s *chunkSet) note(c *cached, here bool) {
	if c.here {
		s.bytes -= c.bytes()
	}
	if c.here = here; here {
		s.bytes += c.bytes()
	}
}

// scan finds out which chunks are here, and removes the files that no layer has.
func (s *chunkSet) scan() error {
	found, err := os.ReadDir(s.dir.chunks())
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, f := range found {
		id, _ := hex.DecodeString(f.Name())
		if len(id) == len(ChunkID{}) && s.all[ChunkID(id)] != nil {
			s.note(s.all[ChunkID(id)], true)
		} else if err := os.Remove(filepath.Join(s.dir.chunks(), f.Name())); err != nil {
			return err
		}
	}
	return nil
}

// get reads a chunk. One that proves damaged no longer counts as here.
func (s *chunkSet) get(c Chunk) ([]byte, error) {
	held := s.hold(c)
	defer s.release(held)
	data, err := s.dir.readWholeChunk(c)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.note(held, err == nil)
	return data, err
}

// put writes a chunk, unless a sound copy is here. It stays only while a layer or the caller holds it.
func (s *chunkSet) put(c Chunk, data []byte) error {
	held := s.hold(c)
	defer s.release(held)
	if s.isHere(c.ID) {
		if _, err := s.get(c); err == nil {
			return nil
		}
	}
	if err := s.dir.writeChunk(c.ID, data); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.note(held, true)
	return nil
}

func (s *chunkSet) isHere(id ChunkID) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.all[id] != nil && s.all[id].here
}

// bytesOf adds up the chunks that are here, each once.
func (s *chunkSet) bytesOf(lists [][]*cached) (total int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counts++
	for _, list := range lists {
		for _, c := range list {
			if c.here && c.counted != s.counts {
				c.counted = s.counts
				total += c.bytes()
			}
		}
	}
	return total
}
