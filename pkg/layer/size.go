package layer

import "golang.org/x/sys/unix"

// Size is what some layers take of the host's disk, in bytes.
type Size struct {
	// Chunks can be fetched again, once they are stored. Written is in tops and sealed layers.
	Chunks, Written int64
}

// Total adds the two.
func (s Size) Total() int64 { return s.Chunks + s.Written }

// SizeOf counts once what the layers under some pins share. A pin that has gone counts for nothing.
func (s *Store) SizeOf(pins ...string) (size Size) {
	layers := map[*entry]bool{}
	for _, pin := range pins {
		if e, err := s.find(pin); err == nil {
			for _, each := range s.stack(e) {
				layers[each] = true
			}
		}
	}
	var lists [][]*cached
	for e := range layers {
		s.mu.Lock()
		merged, held := e.merged, e.chunks
		s.mu.Unlock()
		lists = append(lists, held)
		if !merged {
			size.Written += s.dataBytes(e.id)
		}
	}
	size.Chunks = s.chunks.bytesOf(lists)
	return size
}

func (s *Store) dataBytes(id string) int64 {
	var data unix.Stat_t
	_ = unix.Stat(s.dir.file(id, dataFile), &data) // Then it has just been merged.
	return data.Blocks * 512
}

// ChunkBytes is what all the chunks that are here take.
func (s *Store) ChunkBytes() int64 {
	s.chunks.mu.Lock()
	defer s.chunks.mu.Unlock()
	return s.chunks.bytes
}
