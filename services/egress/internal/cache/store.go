package cache

import (
	"container/list"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	fileSuffix = ".download"
	blockBytes = 4096
	// maxMemoryBytes bounds the heads and URLs, and so the number of entries.
	maxMemoryBytes = 256 << 20
	// entryBytes is about what an entry takes in memory beyond its head and URL.
	entryBytes  = 1024
	maxVariants = 16
	// largestShare is the part of the cache that one file may take.
	largestShare = 4
	// reserveBytes of the disk are left free, since sandboxes may share it.
	reserveBytes = 2 << 30
)

// Cache holds the answers of all tenants.
type Cache struct {
	dir   string
	limit size
	// stallAfter is how long a download can bring nothing, and still be joined.
	stallAfter time.Duration

	mu      sync.Mutex
	used    size
	entries map[key][]*entry
	tenants map[string]*tenant
	flights map[flightKey]chan struct{}
}

// size is bytes on disk and in memory.
type size struct{ disk, memory int64 }

func (s size) plus(o size) size  { return size{s.disk + o.disk, s.memory + o.memory} }
func (s size) minus(o size) size { return size{s.disk - o.disk, s.memory - o.memory} }

// shareOf is the larger of the two fractions of a limit.
func (s size) shareOf(limit size) float64 {
	return max(float64(s.disk)/float64(limit.disk), float64(s.memory)/float64(limit.memory))
}

type tenant struct {
	// used is all that its entries take, and spare the part of that which the idle ones do.
	used, spare size
	// idle has the entries that no one reads, with the one used longest ago in front.
	idle list.List
}

// mayPin keeps what a tenant is reading, and so cannot lose, within half of the cache.
func (t *tenant) mayPin(more, limit size) bool {
	return t.used.minus(t.spare).plus(more).shareOf(limit) <= 0.5
}

// wake takes an entry out of the idle ones.
func (t *tenant) wake(e *entry) {
	if e.idleAt != nil {
		t.idle.Remove(e.idleAt)
		t.spare = t.spare.minus(e.charged)
		e.idleAt = nil
	}
}

// Open makes an empty cache in dir, whose files take at most diskBytes.
func Open(dir string, diskBytes int64) (*Cache, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("the download cache: %w", err)
	}
	return &Cache{
		dir:        dir,
		limit:      size{diskBytes, maxMemoryBytes},
		stallAfter: 10 * time.Second,
		entries:    map[key][]*entry{},
		tenants:    map[string]*tenant{},
		flights:    map[flightKey]chan struct{}{},
	}, Clear(dir)
}

// Clear removes the files that an earlier cache has left in dir, and no others.
func Clear(dir string) error {
	files, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, f := range files {
		if strings.HasSuffix(f.Name(), fileSuffix) {
			err = errors.Join(err, os.Remove(filepath.Join(dir, f.Name())))
		}
	}
	return err
}

// find returns a reader of the newest answer that matches a request, or nil.
func (c *Cache) find(k key, r *http.Request, next http.RoundTripper) *reader {
	c.mu.Lock()
	var found *reader
	for _, e := range slices.Backward(c.entries[k]) {
		if e.variant == variantOf(r, e.head.vary) {
			if e.idleAt == nil || c.tenants[k.tenant].mayPin(e.charged, c.limit) {
				found = c.hold(e, r, next)
			}
			break
		}
	}
	c.mu.Unlock()
	if found == nil {
		return nil
	}
	var err error
	if found.file, err = os.Open(found.entry.path); err != nil {
		c.remove(found.entry)
		found.Close()
		return nil
	}
	return found
}

// hold needs c.mu.
func (c *Cache) hold(e *entry, r *http.Request, next http.RoundTripper) *reader {
	c.tenants[e.key.tenant].wake(e)
	e.readers++
	return &reader{entry: e, head: e.head, request: r, next: next}
}

// add makes an entry for an answer, and returns its first reader. That is nil if there is no room.
func (c *Cache) add(k key, h *head, resp *http.Response, next http.RoundTripper) *reader {
	if resp.ContentLength > c.limit.disk/largestShare || !c.diskHasRoom(resp.ContentLength) {
		return nil
	}
	file, err := os.CreateTemp(c.dir, "*"+fileSuffix)
	if err != nil {
		return nil
	}
	e := newEntry(c, k, h, file.Name(), resp.ContentLength)
	e.variant = variantOf(resp.Request, h.vary)
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.grow(e, size{blockBytes, entryBytes + h.bytes + int64(len(k.url))}) {
		file.Close()
		os.Remove(e.path)
		return nil
	}
	for _, other := range slices.Clone(c.entries[k]) {
		if other.variant == e.variant || len(c.entries[k]) >= maxVariants {
			c.unlist(other)
		}
	}
	e.listed = true
	c.entries[k] = append(c.entries[k], e)
	first := c.hold(e, resp.Request, next)
	first.file = file
	return first
}

func inBlocks(n int64) int64 { return (n + blockBytes - 1) / blockBytes * blockBytes }

func (c *Cache) diskHasRoom(n int64) bool {
	var st unix.Statfs_t
	return unix.Statfs(c.dir, &st) == nil && int64(st.Bavail)*st.Bsize-n > reserveBytes
}

// reserve makes room for an entry's file to reach a length. A stated length counts for nothing until it has come.
func (c *Cache) reserve(e *entry, length int64) bool {
	if length > c.limit.disk/largestShare || !c.diskHasRoom(0) {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return e.readers > 0 && c.grow(e, size{disk: max(0, inBlocks(length)-e.charged.disk)})
}

// grow needs c.mu. The tenant that holds the most gives way first, so none can push out one that holds less.
func (c *Cache) grow(e *entry, by size) bool {
	if owner := c.tenants[e.key.tenant]; owner != nil && !owner.mayPin(by, c.limit) {
		return false
	}
	for c.used.plus(by).shareOf(c.limit) > 1 {
		victim := c.victimFor(e.key.tenant)
		if victim == nil {
			return false
		}
		c.unlist(victim)
	}
	owner := c.tenants[e.key.tenant]
	if owner == nil {
		owner = new(tenant)
		c.tenants[e.key.tenant] = owner
	}
	e.charged = e.charged.plus(by)
	owner.used = owner.used.plus(by)
	c.used = c.used.plus(by)
	return true
}

// victimFor needs c.mu.
func (c *Cache) victimFor(name string) (victim *entry) {
	var most float64
	if asker := c.tenants[name]; asker != nil {
		most = asker.used.shareOf(c.limit)
	}
	for _, t := range c.tenants {
		if share := t.used.shareOf(c.limit); share >= most && t.idle.Len() > 0 {
			most = share
			victim = t.idle.Front().Value.(*entry)
		}
	}
	return victim
}

// refresh gives a reader, and its entry, the fields that a 304 has brought.
func (c *Cache) refresh(r *reader, notModified http.Header, asked time.Time) {
	h, storable := newHead(r.head.updatedBy(notModified), asked, time.Now())
	c.mu.Lock()
	defer c.mu.Unlock()
	e := r.entry
	if !storable || !slices.Equal(h.vary, e.head.vary) || !c.grow(e, size{memory: h.bytes - e.head.bytes}) {
		c.unlist(e)
		return
	}
	e.head = h
	r.head = h
}

func (c *Cache) remove(e *entry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unlist(e)
}

func (c *Cache) removeAll(k key) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, e := range slices.Clone(c.entries[k]) {
		c.unlist(e)
	}
}

// unlist needs c.mu. An entry that is being read keeps its room until that ends.
func (c *Cache) unlist(e *entry) {
	if !e.listed {
		return
	}
	e.listed = false
	c.entries[e.key] = slices.DeleteFunc(c.entries[e.key], func(other *entry) bool { return other == e })
	if len(c.entries[e.key]) == 0 {
		delete(c.entries, e.key)
	}
	if e.readers == 0 {
		c.free(e)
	}
}

// release ends a reader's hold. A download that no one reads any more is given up.
func (c *Cache) release(e *entry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.readers > 1 {
		e.readers--
		return
	}
	if !e.whole() {
		c.unlist(e)
	}
	e.readers = 0
	if e.listed {
		owner := c.tenants[e.key.tenant]
		owner.spare = owner.spare.plus(e.charged)
		e.idleAt = owner.idle.PushBack(e)
	} else {
		c.free(e)
	}
}

// free needs c.mu.
func (c *Cache) free(e *entry) {
	owner := c.tenants[e.key.tenant]
	owner.wake(e)
	c.used = c.used.minus(e.charged)
	owner.used = owner.used.minus(e.charged)
	if owner.used == (size{}) {
		delete(c.tenants, e.key.tenant)
	}
	e.abandon()
	// While it is open, removing a file is quick. Freeing its blocks then happens outside the lock.
	if file, err := os.Open(e.path); err == nil {
		defer func() { go file.Close() }()
	}
	os.Remove(e.path)
}
