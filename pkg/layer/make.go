package layer

import (
	"crypto/rand"
	"errors"
	"io"
	"os"
	"strings"

	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/sparse"
)

// create has fill make a layer's files, and then points pin at it. below is a pin, or "".
// The layer is whole before pin changes, so a crash leaves either the old one or the new.
func (s *Store) create(pin, below string, size int64, fill func(id string) error) (_ *entry, err error) {
	id := strings.ToLower(rand.Text())
	if err := os.Mkdir(s.dir.file(id, ""), 0o711); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			os.RemoveAll(s.dir.file(id, ""))
		}
	}()
	var lower *entry
	if below != "" {
		if err := os.Link(below, s.dir.file(id, belowFile)); err != nil {
			return nil, err
		}
		if lower, err = s.find(s.dir.file(id, belowFile)); err != nil {
			return nil, err
		}
	}
	if err := os.WriteFile(s.dir.file(id, pinFile), pinContent(id), 0o444); err != nil {
		return nil, err
	}
	if err := fill(id); err != nil {
		return nil, err
	}
	if err := Repin(pin, s.dir.file(id, pinFile)); err != nil {
		return nil, err
	}
	return s.register(id, size, lower), nil
}

// Write makes a layer over the pin below, or over zeros if that is "", and points pin at it.
// write is given an empty file of the size, and says which parts of it count.
// The layer may serve as a top until another is put over it.
func (s *Store) Write(pin, below string, size int64, write func(*os.File) ([]sparse.Extent, error)) error {
	_, err := s.create(pin, below, size, func(id string) error {
		data, err := s.createFile(id, dataFile, size)
		if err != nil {
			return err
		}
		defer data.Close()
		marks, err := s.createFile(id, mapFile, (size/snapshot.WindowBytes+1)*bitmapBytes)
		if err != nil {
			return err
		}
		defer marks.Close()
		written, err := write(data)
		if err != nil {
			return err
		}
		return markAll(marks, written)
	})
	return err
}

func (s *Store) createFile(id, name string, size int64) (*os.File, error) {
	file, err := sparse.Create(s.dir.file(id, name), size)
	if err != nil {
		return nil, err
	}
	if err := file.Chown(s.owner, -1); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

// markAll writes each window's bitmap once, since a paused guest may be waiting.
func markAll(file *os.File, extents []sparse.Extent) error {
	windows := map[int64]bitmap{}
	for _, e := range sparse.Pages(extents) {
		for n := e.Offset / page; n < e.End()/page; n++ {
			b := windows[n/windowPages]
			b.set(int(n % windowPages))
			windows[n/windowPages] = b
		}
	}
	for n, b := range windows {
		if _, err := file.WriteAt(b[:], n*bitmapBytes); err != nil {
			return err
		}
	}
	return nil
}

// Cover puts an empty top over the pin below, and points pin at it. It has the size of that layer, or more if size says so.
func (s *Store) Cover(pin, below string, size int64) error {
	if below != "" {
		lower, err := s.find(below)
		if err != nil {
			return err
		}
		size = max(size, lower.size)
	}
	return s.Write(pin, below, size, func(*os.File) ([]sparse.Extent, error) { return nil, nil })
}

// FromChunks makes a merged layer, and points pin at it. Its chunks need not be here yet.
func (s *Store) FromChunks(pin string, parts ...*layerv1.Part) error {
	table := &layerv1.Table{Size: parts[len(parts)-1].File.GetSize(), Parts: parts}
	if err := checkTable(table); err != nil {
		return apierr.Damaged.New("a manifest does not describe a disk or a memory: %v", err)
	}
	e, err := s.create(pin, "", table.Size, func(id string) error { return s.writeTable(id, table) })
	if err != nil {
		return err
	}
	s.settle(e, table)
	return nil
}

func (s *Store) writeTable(id string, table *layerv1.Table) error {
	data, err := encodeTable(table)
	if err != nil {
		return err
	}
	path := s.dir.file(id, tableFile)
	if err := os.WriteFile(path+".new", data, 0o644); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

// Seed fills in a merged layer's chunks from a plain file with the same content.
func (s *Store) Seed(pin string, file io.ReaderAt) error {
	table, err := s.Table(pin)
	if err != nil {
		return err
	}
	for _, part := range table.Parts {
		for _, c := range part.File.Chunks {
			data, err := snapshot.Gather(c, table.Size, file)
			if err != nil {
				return err
			}
			if err := s.chunks.put(chunkOf(part.KeyId, c), data); err != nil {
				return err
			}
		}
	}
	return nil
}

// Export copies the layer that a pin keeps, which must be merged and wholly here, to a new plain file.
func (s *Store) Export(pin, path string) error {
	table, err := s.Table(pin)
	if err != nil {
		return err
	}
	from, err := s.Read(pin)
	if err != nil {
		return err
	}
	defer from.Close()
	var data []sparse.Extent
	for _, part := range table.Parts {
		data = append(data, snapshot.Extents(part.File)...)
	}
	to, err := sparse.Create(path, table.Size)
	if err != nil {
		return err
	}
	return errors.Join(sparse.CopyExtents(to, from, sparse.Pages(data)), to.Chmod(0o444), to.Close())
}

// Table describes a merged layer.
func (s *Store) Table(pin string) (*layerv1.Table, error) {
	id, err := ID(pin)
	if err != nil {
		return nil, err
	}
	return s.dir.readTable(id)
}
