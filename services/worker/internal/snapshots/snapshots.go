// Package snapshots turns machines into snapshots in the object store, and snapshots
// back into machines, through the worker's cache.
//
// A cached snapshot is a saved machine with its manifest and its origin. Its memory
// holds only the manifest's pages until it is prepared or first restored.
package snapshots

import (
	"context"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/origin"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/services/worker/internal/cache"
)

const (
	// manifestFile is in a cached snapshot, and in each machine restored from it.
	manifestFile = "manifest"
	// wholeFile marks a snapshot whose memory has been filled in from its origin.
	wholeFile = "whole"
	// freshFor covers the time between a capture and the record's learning of it.
	freshFor = 10 * time.Second
)

// Store is a worker's snapshots.
type Store struct {
	host    *machine.Host
	origins *origin.Store
	cache   *cache.Cache
	// So that a burst takes turns: captures need disk, and restores have a deadline.
	uploads, restores *semaphore.Weighted
	preparing         sync.Mutex
}

// Open keeps up to limit bytes in dir.
func Open(dir string, limit int64, host *machine.Host, origins *origin.Store) (*Store, error) {
	c, err := cache.Open(dir, origins.Disks(), limit)
	cores := int64(runtime.NumCPU())
	return &Store{host: host, origins: origins, cache: c, uploads: semaphore.NewWeighted(2 * cores),
		restores: semaphore.NewWeighted(8 * cores)}, err
}

// Cached lists the digests of the snapshots at hand.
func (s *Store) Cached() []string {
	return slices.DeleteFunc(s.cache.Names(), func(name string) bool { return !snapshot.IsDigest(name) })
}

// Drop removes the copy of a snapshot that nothing needs.
func (s *Store) Drop(digest string) { s.cache.Drop(digest, freshFor) }

// Keys gets a tenant's space. It is only called if the store is needed.
type Keys func(context.Context) (*snapshot.Space, error)

// explain gives a kind to the failures that a caller can do something about.
func explain(err error) error {
	// By its words, since that is all that a VMM passes on.
	if _, known := apierr.KindOf(err); !known && err != nil && strings.Contains(strings.ToLower(err.Error()), syscall.ENOSPC.Error()) {
		return apierr.DiskFull.New("the worker's disk has no room for the snapshot; delete a sandbox, or ask the operator to free space")
	}
	return err
}
