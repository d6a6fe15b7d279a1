package layer

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"sync"

	"golang.org/x/sync/singleflight"
	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/layerv1"
)

// Store makes, merges and removes the layers in one folder. Only one may be open on it.
type Store struct {
	dir Dir
	// owner is the user who may write to tops.
	owner    int
	chunks   *chunkSet
	fetching singleflight.Group

	mu     sync.Mutex
	layers map[string]*entry
}

// entry is what the store remembers of a layer.
type entry struct {
	id   string
	size int64
	// turn is held while the layer is merged or removed.
	turn chan struct{}
	// The rest is guarded by Store.mu.
	merged bool
	below  *entry
	chunks []*cached
}

// Open takes over dir, and removes what a crash has left half made. owner is the view server's user and group.
func Open(dir Dir, owner int) (*Store, error) {
	s := &Store{dir: dir, owner: owner, chunks: newChunkSet(dir), layers: map[string]*entry{}}
	// The view server opens what it is told to, but cannot list, add or remove anything.
	for _, path := range []string{dir.layers(), dir.chunks()} {
		if err := os.MkdirAll(path, 0o711); err != nil {
			return nil, err
		}
	}
	if err := errors.Join(os.Chown(string(dir), -1, owner), os.Chmod(string(dir), 0o710)); err != nil {
		return nil, err
	}
	found, err := os.ReadDir(dir.layers())
	if err != nil {
		return nil, err
	}
	for _, f := range found {
		if err := s.load(f.Name()); err != nil {
			return nil, err
		}
	}
	for _, e := range s.layers {
		if below, err := dir.below(e.id); err == nil {
			e.below = s.layers[below]
		}
	}
	if err := s.chunks.scan(); err != nil {
		return nil, err
	}
	s.Sweep()
	return s, nil
}

// load leaves a layer that is damaged for its holders to find so.
func (s *Store) load(id string) error {
	table, err := s.dir.readTable(id)
	if err == nil {
		s.settle(s.register(id, table.Size, nil), table)
		return nil
	}
	var data unix.Stat_t
	_ = unix.Stat(s.dir.file(id, dataFile), &data)
	s.register(id, data.Size, nil)
	if _, unread := errors.AsType[*fs.PathError](err); unread && !errors.Is(err, fs.ErrNotExist) {
		return err // Its chunks would otherwise be taken for no one's.
	}
	return nil
}

// Dir is the store's folder.
func (s *Store) Dir() Dir { return s.dir }

func (s *Store) register(id string, size int64, below *entry) *entry {
	e := &entry{id: id, size: size, turn: make(chan struct{}, 1), below: below}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.layers[id] = e
	return e
}

// settle has a merged layer hold its chunks, and removes its earlier form.
func (s *Store) settle(e *entry, table *layerv1.Table) {
	held := s.chunks.holdAll(table)
	s.mu.Lock()
	e.merged, e.below, e.chunks = true, nil, held
	s.mu.Unlock()
	for _, name := range []string{dataFile, mapFile, belowFile} {
		os.Remove(s.dir.file(e.id, name))
	}
}

// find gives the layer that a pin keeps.
func (s *Store) find(pin string) (*entry, error) {
	id, err := ID(pin)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.layers[id] == nil {
		return nil, fmt.Errorf("the layer of %s: %w", pin, fs.ErrNotExist)
	}
	return s.layers[id], nil
}

// stack lists a layer and those below it.
func (s *Store) stack(e *entry) (stack []*entry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for ; e != nil; e = e.below {
		stack = append(stack, e)
	}
	return stack
}

// Capacity is the size of the disk or memory that a pin keeps.
func (s *Store) Capacity(pin string) (int64, error) {
	e, err := s.find(pin)
	if err != nil {
		return 0, err
	}
	return e.size, nil
}

// Depth counts the layers that a read of a pin may pass through.
func (s *Store) Depth(pin string) int {
	e, _ := s.find(pin) // Then it has none.
	return len(s.stack(e))
}

// Read opens the layer that a pin keeps.
func (s *Store) Read(pin string) (*Layer, error) {
	id, err := ID(pin)
	if err != nil {
		return nil, err
	}
	// With a reader of its own, since a top's map changes behind our back.
	return NewReader(s.dir).Open(id, false)
}

// Sweep removes the layers that no pin keeps, and the chunks that only they had.
func (s *Store) Sweep() {
	for again := true; again; {
		s.mu.Lock()
		all := slices.Collect(maps.Values(s.layers))
		s.mu.Unlock()
		again = false
		for _, e := range all {
			again = s.removeUnpinned(e) || again
		}
	}
}

func (s *Store) removeUnpinned(e *entry) bool {
	var pin unix.Stat_t
	err := unix.Stat(s.dir.file(e.id, pinFile), &pin)
	if pin.Nlink > 1 || err != nil && !errors.Is(err, fs.ErrNotExist) {
		return false
	}
	select {
	case e.turn <- struct{}{}:
		defer func() { <-e.turn }()
	default:
		return false
	}
	s.mu.Lock()
	held := e.chunks
	e.chunks = nil
	s.mu.Unlock()
	s.chunks.release(held...)
	if os.RemoveAll(s.dir.file(e.id, "")) != nil {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.layers, e.id)
	return true
}
