// Package snapshots turns machines into snapshots in the object store, and snapshots
// back into machines, through the worker's cache.
//
// A cached snapshot is a saved machine with its manifest and its origin. The chunks
// of its disk and memory need not be here: they come when they are read.
package snapshots

import (
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/origin"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/services/worker/internal/cache"
)

const (
	// manifestFile is in a cached snapshot that has been stored. It is
	// also in a machine that a release without layers has restored.
	manifestFile = "manifest"
	// sandboxFile has the id of the sandbox that was captured.
	sandboxFile = "sandbox"
	// sharedPrefix starts the cache's name for a snapshot that may not be stored yet.
	sharedPrefix = "shared-"
	// freshFor covers the time between a capture and the record's learning of it.
	freshFor = 10 * time.Second
)

// layerPins has the pin for each file of a manifest that is a layer.
var layerPins = map[string]string{snapshot.MemoryFile: machine.MemoryPin, snapshot.DiskFile: machine.DiskPin}

// Store is a worker's snapshots.
type Store struct {
	host    *machine.Host
	origins *origin.Store
	cache   *cache.Cache
	// So that a burst takes turns: captures need disk, and restores have a deadline.
	uploads, restores *semaphore.Weighted
	// converting is held while a plain disk is given layers.
	converting sync.Mutex
}

// Open keeps up to limit bytes in dir.
func Open(dir string, limit int64, host *machine.Host, origins *origin.Store) (*Store, error) {
	cores := int64(runtime.NumCPU())
	s := &Store{
		host: host, origins: origins,
		uploads: semaphore.NewWeighted(2 * cores), restores: semaphore.NewWeighted(8 * cores),
	}
	var err error
	if s.cache, err = cache.Open(dir, origins.Disks(), limit, s.chunkBytes); err != nil {
		return nil, err
	}
	for _, name := range s.cache.Names() {
		if strings.HasPrefix(name, sharedPrefix) {
			s.cache.Drop(name, 0)
		}
	}
	return s, nil
}

// chunkBytes is what cached folders hold in layers, less what machines hold anyway.
// Any figure up to enough will do, if the true one is below that.
func (s *Store) chunkBytes(dirs []string, enough int64) int64 {
	layers := s.host.Layers()
	if all := layers.ChunkBytes(); all <= enough {
		return all
	}
	running := s.host.Pins()
	pins := slices.Clone(running)
	for _, dir := range dirs {
		pins = append(pins, layer.PinsIn(dir)...)
	}
	return layers.SizeOf(pins...).Chunks - layers.SizeOf(running...).Chunks
}

// Trim brings the cache within its limit, which machines that have gone may have left it over.
// Once the host's disk is nearly full it drops all that is not in use.
func (s *Store) Trim() {
	s.cache.Trim()
	if s.host.FreeBytes() > 0 {
		return
	}
	for _, name := range s.cache.Names() {
		s.cache.Drop(name, freshFor)
	}
}

// Cached lists the digests of the snapshots at hand.
func (s *Store) Cached() []string {
	return slices.DeleteFunc(s.cache.Names(), func(name string) bool { return !snapshot.IsDigest(name) })
}

// Drop removes the copy of a snapshot that nothing needs.
func (s *Store) Drop(digest string) { s.cache.Drop(digest, freshFor) }

// Keys gets a tenant's space.
type Keys = layer.Keys

// explain gives a kind to the failures that a caller can do something about.
func explain(err error) error {
	// By its words, since that is all that a VMM passes on.
	if _, known := apierr.KindOf(err); !known && err != nil && strings.Contains(strings.ToLower(err.Error()), syscall.ENOSPC.Error()) {
		return apierr.DiskFull.New("the worker's disk has no room for the snapshot; delete a sandbox, or ask the operator to free space")
	}
	return err
}
