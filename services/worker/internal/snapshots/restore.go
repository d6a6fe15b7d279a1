package snapshots

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/layer"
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
	// SandboxID is that of the sandbox that was captured.
	SandboxID string
	Origin    *snapshot.Manifest

	*cache.Entry
	store  *Store
	source layer.Source
}

func errNoDigest(text string) error {
	return apierr.Damaged.New("%q is not the name of a snapshot", text)
}

// Open gets a snapshot from the cache, or else its manifests and small files from the store.
func (s *Store) Open(ctx context.Context, digest string, source layer.Source) (*Local, error) {
	if !snapshot.IsDigest(digest) {
		return nil, errNoDigest(digest)
	}
	return s.open(ctx, digest, source, func(dir string) error {
		space, err := source(ctx, "")
		if err != nil {
			return err
		}
		return s.download(ctx, space, digest, dir)
	})
}

// OpenShared gets a snapshot that Capture has been told to share.
func (s *Store) OpenShared(ctx context.Context, name string, source layer.Source) (*Local, error) {
	return s.open(ctx, sharedPrefix+name, source, func(string) error {
		return apierr.StartFailed.New("the worker restarted before it had stored the parent's snapshot; fork again")
	})
}

func (s *Store) open(ctx context.Context, name string, source layer.Source, fill func(dir string) error) (*Local, error) {
	entry, err := s.cache.Get(ctx, name, fill)
	if err != nil {
		return nil, explain(err)
	}
	l := &Local{Entry: entry, store: s, source: source}
	id, err := os.ReadFile(filepath.Join(entry.Dir, sandboxFile))
	if err == nil {
		l.Origin, err = origin.In(entry.Dir).Manifest()
	}
	if err != nil {
		l.discard()
		return nil, err
	}
	l.SandboxID = string(id)
	return l, nil
}

// Complete fetches the chunks of its disk and memory that are not here, but for those in spared.
func (l *Local) Complete(ctx context.Context, spared map[layer.ChunkID]bool) error {
	host := l.store.host
	var wanted []layer.Chunk
	for _, pin := range layer.PinsIn(l.Dir) {
		first, rest, err := host.Layers().Lacking(pin)
		if err != nil {
			return err
		}
		wanted = slices.Concat(wanted, first, rest)
	}
	wanted = slices.DeleteFunc(wanted, func(c layer.Chunk) bool { return spared[c.ID] })
	var bytes int64
	for _, c := range wanted {
		bytes += int64(c.Pages) * sparse.PageSize
	}
	if bytes > max(0, host.FreeBytes()) {
		return explain(syscall.ENOSPC)
	}
	return explain(host.Layers().FetchAll(ctx, l.source, wanted, layer.Transfers))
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
	group, going := errgroup.WithContext(ctx)
	group.Go(func() error { return s.linkOrigin(going, space, m.Origin, origin.In(dir)) })
	group.Go(func() error { return s.linkVolumes(going, space, m, dir) })
	for name, file := range m.Files {
		if _, large := layerPins[name]; !large {
			group.Go(func() error { return downloadSmall(going, space, file, filepath.Join(dir, name)) })
		}
	}
	if err := group.Wait(); err != nil {
		return err
	}
	base, err := origin.In(dir).Manifest()
	if err != nil {
		return err
	}
	for name, pin := range layerPins {
		if name == snapshot.MemoryFile && m.Files[name] == nil {
			continue // It is a failed sandbox's disk.
		}
		err := s.host.Layers().FromChunks(filepath.Join(dir, pin),
			&layerv1.Part{KeyId: base.ChunkKeyID(), File: base.Files[name]},
			&layerv1.Part{KeyId: space.KeyID(), File: m.Files[name]})
		if err != nil {
			return err
		}
	}
	if err := os.WriteFile(filepath.Join(dir, sandboxFile), []byte(m.SandboxId), 0o400); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, manifestFile), m.Bytes, 0o400)
}

func downloadSmall(ctx context.Context, space *snapshot.Space, described *snapshotv1.File, path string) error {
	file, err := sparse.Create(path, described.Size)
	if err != nil {
		return err
	}
	if err := space.Download(ctx, described, file); err != nil {
		file.Close()
		return err
	}
	return errors.Join(file.Chmod(0o444), file.Close())
}

func (s *Store) linkOrigin(ctx context.Context, space *snapshot.Space, digest string, to origin.Folder) error {
	if own, ok := s.origins.Find(digest); ok && own.LinkTo(to) == nil {
		return nil
	}
	entry, err := s.cache.Get(ctx, "origin-"+digest, func(dir string) error { return s.origins.Fetch(ctx, space, digest, origin.Folder(dir)) })
	if err != nil {
		return err
	}
	defer entry.Release()
	return cmp.Or(os.RemoveAll(string(to)), origin.Folder(entry.Dir).LinkTo(to))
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
		m, err = s.origins.BootSaved(bounded, sh, l.Dir, l.source)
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
	hw := origin.In(l.Dir).Hardware(sh, l.source)
	var err error
	if hw.Driver, err = l.store.origins.DriverFor(l.Origin.Platform); err != nil {
		return nil, err
	}
	m, err := l.store.host.Restore(ctx, hw, l.Dir, false)
	if err != nil {
		return nil, err
	}
	if err := origin.In(l.Dir).LinkTo(origin.In(m.Spec().Dir)); err != nil {
		return nil, errors.Join(err, m.Destroy())
	}
	return m, nil
}
