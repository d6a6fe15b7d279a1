// Package cache keeps folders that can be fetched again, within a size. They are
// not synced, so none is trusted after the host has restarted.
package cache

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"
)

const (
	// maxEntries keeps a worker's report small.
	maxEntries = 256
	// layout changes with what a folder holds.
	layout = "2"
)

// Cache is a folder of entries.
type Cache struct {
	dir    string
	limit  int64
	beyond Beyond

	mu      sync.Mutex
	entries map[string]*Entry
}

// Beyond says how many bytes the entries in dirs keep elsewhere. If those are not over enough, it may say any number that is not.
type Beyond func(dirs []string, enough int64) int64

// Entry is a folder that stays until it is released.
type Entry struct {
	Dir string

	cache *Cache
	name  string
	// turn is held while the folder is changed.
	turn chan struct{}
	// The rest is guarded by cache.mu. files is nil until the folder is there.
	files    map[uint64]int64
	users    int
	lastUsed time.Time
}

// Open takes over dir, with what it holds from this boot of the host. basis
// names what entries rely on outside the cache; they are dropped when it changes.
func Open(dir, basis string, limit int64, beyond Beyond) (*Cache, error) {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return nil, err
	}
	c := &Cache{dir: filepath.Join(dir, fmt.Sprintf("%s-%.8x", layout, sha256.Sum256(append(boot, basis...)))), limit: limit, beyond: beyond, entries: map[string]*Entry{}}
	if err := os.MkdirAll(c.dir, 0o700); err != nil {
		return nil, err
	}
	boots, err1 := os.ReadDir(dir)
	found, err2 := os.ReadDir(c.dir)
	err = errors.Join(err1, err2)
	for _, b := range boots {
		if b.Name() != filepath.Base(c.dir) {
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, b.Name())))
		}
	}
	for _, f := range found {
		if strings.HasPrefix(f.Name(), ".") {
			err = errors.Join(err, os.RemoveAll(filepath.Join(c.dir, f.Name())))
			continue
		}
		e := c.hold(f.Name())
		e.measure()
		e.Release()
	}
	return c, err
}

// Scratch makes a folder that can be renamed into an entry. Its caller removes it.
func (c *Cache) Scratch() (string, error) { return os.MkdirTemp(c.dir, ".") }

// Path is where an entry is, if it is there. It may go at any time.
func (c *Cache) Path(name string) string { return filepath.Join(c.dir, name) }

func (c *Cache) hold(name string) *Entry {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.entries[name]
	if e == nil {
		e = &Entry{Dir: filepath.Join(c.dir, name), cache: c, name: name, turn: make(chan struct{}, 1)}
		c.entries[name] = e
	}
	e.users++
	return e
}

// Get returns an entry. If there is none, fill makes it in an empty folder, once
// however many ask.
func (c *Cache) Get(ctx context.Context, name string, fill func(dir string) error) (*Entry, error) {
	e := c.hold(name)
	err := e.change(ctx, func() error {
		if _, err := os.Stat(e.Dir); err == nil {
			return nil
		}
		scratch, err := c.Scratch()
		if err != nil {
			return err
		}
		defer os.RemoveAll(scratch)
		if err := fill(scratch); err != nil {
			return err
		}
		return os.Rename(scratch, e.Dir)
	})
	if err != nil {
		e.Release()
		return nil, err
	}
	return e, nil
}

// change runs a change of the folder, while no other runs.
func (e *Entry) change(ctx context.Context, change func() error) error {
	select {
	case e.turn <- struct{}{}:
		defer func() { <-e.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	defer e.measure()
	return change()
}

func (e *Entry) measure() {
	files := map[uint64]int64{}
	if filepath.WalkDir(e.Dir, func(_ string, d fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if info, err := d.Info(); err == nil {
			st := info.Sys().(*syscall.Stat_t)
			files[st.Ino] = st.Blocks * 512
		}
		return nil
	}) != nil {
		files = nil
	}
	e.cache.mu.Lock()
	defer e.cache.mu.Unlock()
	e.files = files
}

// Release lets the entry be dropped. Those used longest ago go first.
func (e *Entry) Release() {
	c := e.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.users, e.lastUsed = e.users-1, time.Now(); e.users == 0 && e.files == nil {
		delete(c.entries, e.name)
	}
	c.trim()
}

// Trim is for when what entries keep elsewhere has grown.
func (c *Cache) Trim() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.trim()
}

func (c *Cache) trim() {
	for len(c.entries) > maxEntries || c.size() > c.limit {
		var oldest *Entry
		for _, other := range c.entries {
			if other.users == 0 && (oldest == nil || other.lastUsed.Before(oldest.lastUsed)) {
				oldest = other
			}
		}
		if oldest == nil || !c.drop(oldest) {
			return
		}
	}
}

// size counts once the files that entries share.
func (c *Cache) size() (bytes int64) {
	seen := map[uint64]bool{}
	var dirs []string
	for _, e := range c.entries {
		dirs = append(dirs, e.Dir)
		for inode, size := range e.files {
			if !seen[inode] {
				seen[inode], bytes = true, bytes+size
			}
		}
	}
	return bytes + c.beyond(dirs, c.limit-bytes)
}

// drop renames first, so that no crash leaves half an entry.
func (c *Cache) drop(e *Entry) bool {
	gone := filepath.Join(c.dir, "."+e.name+"-"+time.Now().Format(time.RFC3339Nano))
	if err := os.Rename(e.Dir, gone); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return false
	}
	delete(c.entries, e.name)
	go os.RemoveAll(gone)
	return true
}

// Drop removes an entry, unless it has been used within the given time.
func (c *Cache) Drop(name string, unusedFor time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e := c.entries[name]; e != nil && e.users == 0 && time.Since(e.lastUsed) >= unusedFor {
		c.drop(e)
	}
}

// Names lists the entries that are there.
func (c *Cache) Names() (names []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for name, e := range c.entries {
		if e.files != nil {
			names = append(names, name)
		}
	}
	return names
}
