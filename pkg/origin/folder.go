package origin

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/image"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/snapshot"
)

const (
	manifestFile = "manifest"
	// templateFile has in the clear what the manifest has sealed.
	templateFile = "template"
	modulesDisk  = "modules"
)

// Folder holds all of one origin: a saved machine, its read-only disks (as pins,
// files or symbolic links), and the manifest whose digest names it. Nothing in it changes.
type Folder string

// In is the origin inside the folder of a machine or a snapshot. Each has links
// of its own, and so needs no one else to keep it.
func In(dir string) Folder { return Folder(filepath.Join(dir, machine.OriginDir)) }

// Path is one of its files.
func (f Folder) Path(name string) string { return filepath.Join(string(f), name) }

// Manifest reads its manifest, with the sealed fields opened.
func (f Folder) Manifest() (*snapshot.Manifest, error) {
	m, err := snapshot.ReadManifest(f.Path(manifestFile))
	if err != nil || m.KeyId == "" {
		return m, err
	}
	opened, err := snapshot.ReadManifest(f.Path(templateFile))
	if err != nil {
		return nil, err
	}
	proto.Merge(m.Manifest, opened.Manifest)
	return m, nil
}

// savedFiles has the pin for each file in an origin's manifest.
var savedFiles = map[string]string{snapshot.MemoryFile: machine.MemoryPin, snapshot.DiskFile: machine.DiskPin}

// disk finds a read-only disk, in whichever form. It gives "" if there is none.
func (f Folder) disk(name string) string {
	for _, path := range []string{f.Path(name + layer.PinSuffix), f.Path(name)} {
		if _, err := os.Lstat(path); err == nil {
			return path
		}
	}
	return ""
}

// Hardware is a machine on its disks.
func (f Folder) Hardware(sh shape.Shape, source layer.Source) machine.Hardware {
	return machine.Hardware{
		CPUs: int(sh.CPUs), MemoryMiB: int(sh.MemoryMiB), DiskMiB: int(sh.DiskMiB), Source: source,
		Root: f.disk(snapshot.RootDisk), Modules: f.disk(modulesDisk), Layer: f.disk(snapshot.LayerDisk),
	}
}

// holdsAlone reports whether no machine or snapshot shares it.
func (f Folder) holdsAlone() bool {
	var manifest unix.Stat_t
	return unix.Lstat(f.Path(manifestFile), &manifest) == nil && manifest.Nlink == 1
}

// ownBytes is what its memory and writable disk take.
func (f Folder) ownBytes(layers *layer.Store) int64 {
	var plain unix.Stat_t
	_ = unix.Lstat(f.Path(machine.MemoryFile), &plain) // Then it takes nothing.
	return plain.Blocks*512 + layers.SizeOf(f.Path(machine.MemoryPin), f.Path(machine.DiskPin)).Total()
}

// whole reports whether the chunks of its memory and writable disk are all here.
// Those of an origin that was made here may be nowhere else.
func (f Folder) whole(layers *layer.Store) bool {
	for _, pin := range savedFiles {
		if _, lacking, err := layers.Lacking(f.Path(pin)); err != nil || len(lacking) > 0 {
			return false
		}
	}
	return true
}

// verify finds what a crash of the host has torn, since layers are not synced.
func (f Folder) verify(layers *layer.Store) error {
	for _, pin := range layer.PinsIn(string(f)) {
		if _, err := layers.Table(pin); err != nil {
			return err
		}
	}
	return errors.Join(layers.Verify(f.Path(machine.MemoryPin)), layers.Verify(f.Path(machine.DiskPin)))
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

// seal merges the layers of a machine that has been saved here, and writes the manifest with them.
func (f Folder) seal(ctx context.Context, layers *layer.Store, space *snapshot.Space, m *snapshotv1.Manifest) error {
	if err := space.SealTemplate(m); err != nil {
		return err
	}
	m.Files = map[string]*snapshotv1.File{}
	for name, pin := range savedFiles {
		if err := layers.Merge(ctx, f.Path(pin), space); err != nil {
			return err
		}
		table, err := layers.Table(f.Path(pin))
		if err != nil {
			return err
		}
		m.Files[name] = table.Parts[0].File
	}
	// Pools then map a plain file, and no fault of theirs waits for the view server.
	if err := layers.Export(f.Path(machine.MemoryPin), f.Path(machine.MemoryFile)); err != nil {
		return err
	}
	return f.writeManifest(m)
}

func (f Folder) writeManifest(m *snapshotv1.Manifest) error {
	if m.KeyId == "" {
		return f.write(manifestFile, m)
	}
	return errors.Join(f.write(templateFile, snapshot.TemplateOf(m)), f.write(manifestFile, snapshot.WithoutTemplate(m)))
}

func (f Folder) write(name string, m *snapshotv1.Manifest) error {
	encoded, err := snapshot.NewManifest(m)
	if err != nil {
		return err
	}
	return os.WriteFile(f.Path(name), encoded.Bytes, 0o400)
}

// pinFiles makes the layers that a manifest describes.
func (f Folder) pinFiles(layers *layer.Store, m *snapshot.Manifest) error {
	for name, pin := range savedFiles {
		if err := layers.FromChunks(f.Path(pin), partOf(m, name)); err != nil {
			return err
		}
	}
	return nil
}

// GiveLayers adds pins to an origin of a release without layers, which has plain files in their place.
func (f Folder) GiveLayers(layers *layer.Store) error {
	m, err := f.Manifest()
	if err != nil {
		return err
	}
	if err := f.pinFiles(layers, m); err != nil {
		return err
	}
	for name, pin := range savedFiles {
		plain, err := os.Open(f.Path(name))
		if err != nil {
			return err
		}
		err = layers.Seed(f.Path(pin), plain)
		plain.Close()
		if err != nil {
			return err
		}
	}
	return nil
}

// wholeDisk checks that a link still leads to the image that it was made for.
func (f Folder) wholeDisk(name, sum string) (string, error) {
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
