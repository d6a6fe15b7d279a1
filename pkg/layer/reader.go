package layer

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"sync"
)

// Reader opens the layers of one folder, each once however many use it. It changes nothing but tops' pages.
type Reader struct {
	dir Dir

	mu   sync.Mutex
	open map[string]*Layer
}

// NewReader reads the layers in dir.
func NewReader(dir Dir) *Reader { return &Reader{dir: dir, open: map[string]*Layer{}} }

// Open gives a layer, which is to be closed. Only a top may be opened as writable.
func (r *Reader) Open(id string, writable bool) (*Layer, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.acquire(id, writable)
}

// acquire needs r.mu.
func (r *Reader) acquire(id string, writable bool) (*Layer, error) {
	if !idForm.MatchString(id) {
		return nil, fmt.Errorf("%q is not the id of a layer", id)
	}
	l := r.open[id]
	if l == nil {
		l = &Layer{reader: r, id: id}
		unmerged := l.openUnmerged(writable)
		// Looked for last, since the files above go only after the table has come.
		table, err := r.dir.readTable(id)
		if errors.Is(err, fs.ErrNotExist) {
			err = unmerged
		}
		if err != nil || table != nil {
			l.closeUnmerged()
		}
		if err != nil {
			return nil, err
		}
		if table != nil {
			l.size = table.Size
			l.index = indexOf(table)
		}
		r.open[id] = l
	}
	l.users++
	return l, nil
}

// release needs r.mu.
func (r *Reader) release(l *Layer) {
	if l.users--; l.users == 0 {
		delete(r.open, l.id)
		l.closeUnmerged()
	}
}

// Refresh takes up the tables of the layers that have been merged since they were opened, and lets go of their files.
// It reports whether there were any.
func (r *Reader) Refresh() (changed bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for id, l := range r.open {
		if l.index != nil {
			continue
		}
		table, err := r.dir.readTable(id)
		if err != nil {
			continue
		}
		x := indexOf(table)
		l.form.Lock()
		l.index = x
		l.closeUnmerged()
		l.form.Unlock()
		changed = true
	}
	return changed
}

// openUnmerged needs the reader's lock.
func (l *Layer) openUnmerged(writable bool) error {
	dir := l.reader.dir
	flag := os.O_RDONLY
	if writable {
		flag = os.O_RDWR
	}
	data, err := os.OpenFile(dir.file(l.id, dataFile), flag, 0)
	if err != nil {
		return err
	}
	l.data = data
	if l.size, err = data.Seek(0, io.SeekEnd); err != nil {
		return err
	}
	marks, err := os.OpenFile(dir.file(l.id, mapFile), flag, 0)
	if err != nil {
		return err
	}
	if l.marks, err = readPageMap(marks); err != nil {
		marks.Close()
		return err
	}
	below, err := dir.below(l.id)
	if err != nil || below == "" {
		return err
	}
	l.below, err = l.reader.acquire(below, false)
	return err
}

// closeUnmerged needs the reader's lock.
func (l *Layer) closeUnmerged() {
	if l.data != nil {
		go l.data.Close() // The last close of a removed file frees its blocks, which takes long.
	}
	if l.marks != nil {
		l.marks.file.Close()
	}
	if l.below != nil {
		l.reader.release(l.below)
	}
	l.data, l.marks, l.below = nil, nil, nil
}
