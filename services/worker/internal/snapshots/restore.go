package snapshots

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/origin"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/sparse"
	"github.com/airlock/airlock/services/worker/internal/cache"
)

const (
	// answerDeadline is how long a guest gets to answer, once its files are at hand.
	answerDeadline = 5 * time.Minute
	longestTurn    = 5 * time.Second
)

// Local is a snapshot that is at hand, until it is released.
type Local struct {
	// Manifest is the snapshot's, and Origin its origin's.
	Manifest, Origin *snapshot.Manifest

	*cache.Entry
	store *Store
}

// Fetch gets a snapshot from the cache, or else from the store, checking every part.
func (s *Store) Fetch(ctx context.Context, digest string, keys Keys) (*Local, error) {
	if !snapshot.IsDigest(digest) {
		return nil, apierr.Damaged.New("%q is not the name of a snapshot", digest)
	}
	entry, err := s.cache.Get(ctx, digest, func(dir string) error {
		space, err := keys(ctx)
		if err != nil {
			return err
		}
		return s.download(ctx, space, digest, dir)
	})
	if err != nil {
		return nil, explain(err)
	}
	l := &Local{Entry: entry, store: s}
	var errs [2]error
	l.Manifest, errs[0] = snapshot.ReadManifest(filepath.Join(entry.Dir, manifestFile))
	l.Origin, errs[1] = origin.In(entry.Dir).Manifest()
	if err := errors.Join(errs[:]...); err != nil {
		l.discard()
		return nil, err
	}
	return l, nil
}

// discard releases a copy that may be damaged, so that the next try reads the store.
func (l *Local) discard() {
	l.Release()
	l.store.cache.Drop(filepath.Base(l.Dir), 0)
}

func (s *Store) download(ctx context.Context, space *snapshot.Space, digest, dir string) error {
	m, err := space.GetManifest(ctx, digest)
	if err != nil {
		return err
	}
	base := origin.In(dir)
	if err := s.linkOrigin(ctx, space.Public(), m.Origin, base); err != nil {
		return err
	}
	for name, described := range m.Files {
		file, err := sparse.Create(filepath.Join(dir, name), described.Size)
		if err != nil {
			return err
		}
		if name == machine.DiskFile {
			err = sparse.CopyInto(file, base.Path(name))
		}
		if err := cmp.Or(err, space.Download(ctx, described, file), file.Chmod(0o444), file.Close()); err != nil {
			return err
		}
	}
	return os.WriteFile(filepath.Join(dir, manifestFile), m.Bytes, 0o400)
}

func (s *Store) linkOrigin(ctx context.Context, public *snapshot.Space, digest string, to origin.Folder) error {
	if own, ok := s.origins.Find(digest); ok && own.LinkTo(to) == nil {
		return nil
	}
	entry, err := s.cache.Get(ctx, "origin-"+digest, func(dir string) error { return s.origins.Fetch(ctx, public, digest, origin.Folder(dir)) })
	if err != nil {
		return err
	}
	defer entry.Release()
	return cmp.Or(os.RemoveAll(string(to)), origin.Folder(entry.Dir).LinkTo(to))
}

// fillMemory makes the one file that all machines from the snapshot map and share.
func (l *Local) fillMemory() error {
	if _, err := os.Stat(filepath.Join(l.Dir, wholeFile)); err == nil {
		return nil
	}
	base, err := os.Open(origin.In(l.Dir).Path(machine.MemoryFile))
	if err != nil {
		return err
	}
	defer base.Close()
	unchanged := sparse.Without(snapshot.Extents(l.Origin.Files[machine.MemoryFile]),
		snapshot.Extents(l.Manifest.Files[machine.MemoryFile]))
	if err := addMemory(l.Dir, base, unchanged); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(l.Dir, wholeFile), nil, 0o400)
}

// Prepare spares a cached snapshot's first restore the filling of its memory. In a
// burst it does nothing.
func (s *Store) Prepare(ctx context.Context, digest string) {
	if !s.preparing.TryLock() {
		return
	}
	defer s.preparing.Unlock()
	local, err := s.Fetch(ctx, digest, func(context.Context) (*snapshot.Space, error) { return nil, fs.ErrNotExist })
	if err == nil {
		_ = local.Change(ctx, local.fillMemory) // The restore tries again.
		local.Release()
	}
}

// Start runs a machine from the snapshot, or only from its disk, and releases this copy.
func (l *Local) Start(ctx context.Context, sh shape.Shape, fromDisk bool) (m *machine.Machine, err error) {
	s := l.store
	if err := s.restores.Acquire(ctx, 1); err != nil {
		l.Release()
		return nil, err
	}
	// Or guests that never answer could hold up everyone else's.
	next := sync.OnceFunc(func() { s.restores.Release(1) })
	defer next()
	defer time.AfterFunc(longestTurn, next).Stop()
	bounded, cancel := context.WithTimeout(ctx, answerDeadline)
	defer cancel()
	if fromDisk {
		m, err = s.origins.BootSaved(bounded, sh, l.Dir)
	} else {
		m, err = l.restore(bounded, sh)
	}
	if !errors.Is(err, machine.ErrNotLoaded) || ctx.Err() != nil {
		l.Release()
		return m, explain(err)
	}
	l.discard()
	return nil, snapshot.CannotRestore(fmt.Sprint("the VMM did not take it, which may not happen on a second try: ", err))
}

func (l *Local) restore(ctx context.Context, sh shape.Shape) (*machine.Machine, error) {
	if err := snapshot.CheckPlatform(l.Manifest.Platform, l.store.origins.Platform()); err != nil {
		return nil, err
	}
	if err := l.Change(ctx, l.fillMemory); err != nil {
		return nil, err
	}
	m, err := l.store.host.Restore(ctx, origin.In(l.Dir).Hardware(sh), l.Dir, false)
	if err != nil {
		return nil, err
	}
	dir := m.Spec().Dir
	if err := errors.Join(origin.In(l.Dir).LinkTo(origin.In(dir)),
		os.Link(filepath.Join(l.Dir, manifestFile), filepath.Join(dir, manifestFile))); err != nil {
		return nil, errors.Join(err, m.Destroy())
	}
	return m, nil
}
