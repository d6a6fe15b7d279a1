package origin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/image"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/sparse"
)

const (
	manifestFile = "manifest"
	modulesDisk  = "modules"
)

// Folder holds all of one origin: a saved machine, its read-only disks or symbolic
// links to them, and the manifest whose digest names it. Nothing in it changes.
type Folder string

// In is the origin inside the folder of a machine or a snapshot. Each has links
// of its own, and so needs no one else to keep it.
func In(dir string) Folder { return Folder(filepath.Join(dir, "origin")) }

// Path is one of its files.
func (f Folder) Path(name string) string { return filepath.Join(string(f), name) }

// Manifest reads its manifest.
func (f Folder) Manifest() (*snapshot.Manifest, error) {
	return snapshot.ReadManifest(f.Path(manifestFile))
}

// Hardware is a machine on its disks.
func (f Folder) Hardware(sh shape.Shape) machine.Hardware {
	hw := machine.Hardware{CPUs: int(sh.CPUs), MemoryMiB: int(sh.MemoryMiB), DiskMiB: int(sh.DiskMiB), Root: f.Path(snapshot.RootDisk), Modules: f.Path(modulesDisk)}
	if _, err := os.Lstat(f.Path(snapshot.LayerDisk)); err == nil {
		hw.Layer = f.Path(snapshot.LayerDisk)
	}
	return hw
}

// holdsAlone reports whether no machine or snapshot shares it.
func (f Folder) holdsAlone() bool {
	var manifest unix.Stat_t
	return unix.Lstat(f.Path(manifestFile), &manifest) == nil && manifest.Nlink == 1
}

// ownBytes is what its memory and writable disk take.
func (f Folder) ownBytes() (bytes int64) {
	for _, name := range []string{machine.MemoryFile, machine.DiskFile} {
		var st unix.Stat_t
		_ = unix.Lstat(f.Path(name), &st) // Then it takes nothing.
		bytes += st.Blocks * 512
	}
	return bytes
}

// LinkTo makes another folder with the same files.
func (f Folder) LinkTo(to Folder) error {
	entries, err := os.ReadDir(string(f))
	if err = errors.Join(err, os.Mkdir(string(to), 0o700)); err != nil {
		return err
	}
	for _, e := range entries {
		if err := os.Link(f.Path(e.Name()), to.Path(e.Name())); err != nil {
			return err
		}
	}
	// It goes first when a folder is removed, so with it nothing else is missing.
	_, err = os.Stat(f.Path(manifestFile))
	return err
}

// remove takes the manifest first, for the sake of LinkTo.
func (f Folder) remove() error {
	_ = os.Remove(f.Path(manifestFile))
	return os.RemoveAll(string(f))
}

func (f Folder) describe(ctx context.Context, name string) (*snapshotv1.File, error) {
	file, err := os.Open(f.Path(name))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := sparse.Extents(file)
	if err != nil {
		return nil, err
	}
	return snapshot.Public(nil, "").Describe(ctx, file, nil, data)
}

// seal writes the manifest, with the named files added to it.
func (f Folder) seal(ctx context.Context, m *snapshotv1.Manifest, files ...string) (err error) {
	m.Files = map[string]*snapshotv1.File{}
	for _, name := range files {
		if m.Files[name], err = f.describe(ctx, name); err != nil {
			return err
		}
	}
	sealed, err := snapshot.NewManifest(m)
	if err != nil {
		return err
	}
	return os.WriteFile(f.Path(manifestFile), sealed.Bytes, 0o400)
}

// disk checks that a link still leads to the image that it was made for.
func (f Folder) disk(name, sum string) (string, error) {
	if target, _ := os.Readlink(f.Path(name)); target != "" {
		if now, err := image.SumOf(target); now != sum {
			return "", errors.Join(fmt.Errorf("%s was removed or rebuilt while the sandbox ran on it", target), err)
		}
	}
	return f.Path(name), nil
}

// Disks names the images that origins on this host link to.
func (s *Store) Disks() string {
	return fmt.Sprint(s.kit.Base, s.kit.Kernel.Modules, s.kit.Kernel.ModulesSum)
}

// Publish puts what the object store lacks of the origin there. It looks for
// every part each time, since any may have been collected.
func (f Folder) Publish(ctx context.Context, public *snapshot.Space) error {
	m, err := f.Manifest()
	if err != nil {
		return err
	}
	group, going := errgroup.WithContext(ctx)
	for name, sum := range m.Disks {
		group.Go(func() error { return public.PutDisk(going, sum, func() (string, error) { return f.disk(name, sum) }) })
	}
	for name, described := range m.Files {
		group.Go(func() error {
			file, err := os.Open(f.Path(name))
			if err != nil {
				return err
			}
			defer file.Close()
			_, err = public.Upload(going, described, file)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return public.PutManifest(ctx, m)
}

func (s *Store) linkDisks(ctx context.Context, public *snapshot.Space, m *snapshotv1.Manifest, into Folder) error {
	for name, sum := range m.Disks {
		if err := s.disks.link(ctx, public, sum, into.Path(name)); err != nil {
			return err
		}
	}
	return nil
}

// Fetch fills an empty folder from the object store. It links the disks that this host has.
func (s *Store) Fetch(ctx context.Context, public *snapshot.Space, digest string, into Folder) error {
	m, err := public.GetManifest(ctx, digest)
	if err != nil {
		return err
	}
	if err := s.linkDisks(ctx, public, m.Manifest, into); err != nil {
		return err
	}
	for name, described := range m.Files {
		file, err := sparse.Create(into.Path(name), described.Size)
		if err != nil {
			return err
		}
		if err := cmp.Or(public.Download(ctx, described, file), file.Chmod(0o444), file.Close()); err != nil {
			return err
		}
	}
	return os.WriteFile(into.Path(manifestFile), m.Bytes, 0o400)
}
