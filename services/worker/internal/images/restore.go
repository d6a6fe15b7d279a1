package images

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

// Image is a snapshot that is at hand, until it is released.
type Image struct {
	// Manifest is the snapshot's, and Origin its origin's.
	Manifest, Origin *snapshot.Manifest

	*cache.Entry
	shelf *Shelf
}

// Fetch gets a snapshot from the cache, or else from the store, checking every part.
func (s *Shelf) Fetch(ctx context.Context, digest string, keys Keys) (*Image, error) {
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
	i := &Image{Entry: entry, shelf: s}
	var errs [2]error
	i.Manifest, errs[0] = snapshot.ReadManifest(filepath.Join(entry.Dir, manifestFile))
	i.Origin, errs[1] = origin.In(entry.Dir).Manifest()
	if err := errors.Join(errs[:]...); err != nil {
		i.discard()
		return nil, err
	}
	return i, nil
}

// discard releases a copy that may be damaged, so that the next try reads the store.
func (i *Image) discard() {
	i.Release()
	i.shelf.cache.Drop(filepath.Base(i.Dir), 0)
}

func (s *Shelf) download(ctx context.Context, space *snapshot.Space, digest, dir string) error {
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

func (s *Shelf) linkOrigin(ctx context.Context, public *snapshot.Space, digest string, to origin.Folder) error {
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
func (i *Image) fillMemory() error {
	if _, err := os.Stat(filepath.Join(i.Dir, wholeFile)); err == nil {
		return nil
	}
	base, err := os.Open(origin.In(i.Dir).Path(machine.MemoryFile))
	if err != nil {
		return err
	}
	defer base.Close()
	unchanged := sparse.Without(snapshot.Extents(i.Origin.Files[machine.MemoryFile]), snapshot.Extents(i.Manifest.Files[machine.MemoryFile]))
	if err := addMemory(i.Dir, base, unchanged); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(i.Dir, wholeFile), nil, 0o400)
}

// Prepare spares a cached snapshot's first restore the filling of its memory. In a
// burst it does nothing.
func (s *Shelf) Prepare(ctx context.Context, digest string) {
	if !s.preparing.TryLock() {
		return
	}
	defer s.preparing.Unlock()
	image, err := s.Fetch(ctx, digest, func(context.Context) (*snapshot.Space, error) { return nil, fs.ErrNotExist })
	if err == nil {
		_ = image.Change(ctx, image.fillMemory) // The restore tries again.
		image.Release()
	}
}

// Start runs a machine from the snapshot, or only from its disk, and releases the image.
func (i *Image) Start(ctx context.Context, sh shape.Shape, fromDisk bool) (m *machine.Machine, err error) {
	s := i.shelf
	if err := s.restores.Acquire(ctx, 1); err != nil {
		i.Release()
		return nil, err
	}
	// Or guests that never answer could hold up everyone else's.
	next := sync.OnceFunc(func() { s.restores.Release(1) })
	defer next()
	defer time.AfterFunc(longestTurn, next).Stop()
	bounded, cancel := context.WithTimeout(ctx, answerDeadline)
	defer cancel()
	if fromDisk {
		m, err = s.origins.BootSaved(bounded, sh, i.Dir)
	} else {
		m, err = i.restore(bounded, sh)
	}
	if !errors.Is(err, machine.ErrNotLoaded) || ctx.Err() != nil {
		i.Release()
		return m, explain(err)
	}
	i.discard()
	return nil, snapshot.CannotRestore(fmt.Sprint("the VMM did not take it, which may not happen on a second try: ", err))
}

func (i *Image) restore(ctx context.Context, sh shape.Shape) (*machine.Machine, error) {
	if err := snapshot.CheckPlatform(i.Manifest.Platform, i.shelf.origins.Platform()); err != nil {
		return nil, err
	}
	if err := i.Change(ctx, i.fillMemory); err != nil {
		return nil, err
	}
	m, err := i.shelf.host.Restore(ctx, origin.In(i.Dir).Hardware(sh), i.Dir, false)
	if err != nil {
		return nil, err
	}
	dir := m.Spec().Dir
	if err := errors.Join(origin.In(i.Dir).LinkTo(origin.In(dir)), os.Link(filepath.Join(i.Dir, manifestFile), filepath.Join(dir, manifestFile))); err != nil {
		return nil, errors.Join(err, m.Destroy())
	}
	return m, nil
}
