// Package origin boots each template once per size, and keeps the result for
// sandboxes to be restored from.
package origin

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/atomicfile"
	"github.com/airlock/airlock/pkg/guestkit"
	"github.com/airlock/airlock/pkg/image"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/vmm"
)

const (
	indexFile   = "origin.json"
	indexFormat = 1
	// maxOrigins bounds the disk that callers can take by asking for odd sizes.
	// The one used longest ago gives way.
	maxOrigins = 32
)

// Template is what a sandbox's root and variables come from.
type Template struct {
	Digest string
	Env    map[string]string
	image  image.Root
}

// index says what a local origin is for.
type index struct {
	Format int         `json:"format"`
	Shape  shape.Shape `json:"shape"`
}

// Store keeps the origins of one host.
type Store struct {
	dir       string
	host      *machine.Host
	kit       *guestkit.Kit
	kernel    vmm.Kernel
	templates map[string]Template
	// basis is all that an origin depends on besides its shape and template.
	basis string

	mu      sync.Mutex
	origins map[shape.Shape]*origin
}

type origin struct {
	dir string
	// turn is held while it is being made.
	turn chan struct{}
	// The rest is guarded by Store.mu.
	ready    bool
	users    int
	lastUsed time.Time
}

// Open loads the origins in dir, and removes those that this host would no
// longer make, as after an upgrade. VMs that run from them are not affected.
func Open(dir string, host *machine.Host, kit *guestkit.Kit) (*Store, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	s := &Store{
		dir: dir, host: host, kit: kit, origins: map[shape.Shape]*origin{},
		templates: map[string]Template{"base": {Digest: kit.Base.Digest, Env: map[string]string{"LANG": "C.UTF-8"}, image: kit.Base}},
		basis:     fmt.Sprint(kit.BootDigest, kit.Base.Path, host.Driver().Info(), hostKernel(), cpuField("model"), cpuField("flags")),
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	for _, e := range entries {
		var m index
		path := filepath.Join(dir, e.Name())
		if atomicfile.ReadJSON(filepath.Join(path, indexFile), indexFormat, &m) == nil && s.newOrigin(m.Shape).dir == path {
			s.origins[m.Shape] = s.newOrigin(m.Shape)
			s.origins[m.Shape].ready = true
		} else if err := os.RemoveAll(path); err != nil {
			return nil, err
		}
	}
	s.kernel, err = kit.Boot(dir)
	return s, err
}

func (s *Store) newOrigin(sh shape.Shape) *origin {
	key := sha256.Sum256(fmt.Append(nil, s.basis, sh, s.templates[sh.Template].Digest))
	return &origin{dir: filepath.Join(s.dir, fmt.Sprintf("%.8x", key)), turn: make(chan struct{}, 1)}
}

// Templates returns the templates by name. The map must not be changed.
func (s *Store) Templates() map[string]Template { return s.templates }

// Ready lists the shapes that can be restored without a boot.
func (s *Store) Ready() []shape.Shape {
	s.mu.Lock()
	defer s.mu.Unlock()
	var shapes []shape.Shape
	for sh, o := range s.origins {
		if o.ready {
			shapes = append(shapes, sh)
		}
	}
	return shapes
}

// Clone restores a running machine from a shape's origin. If there is none yet
// it is made first, once however many ask.
func (s *Store) Clone(ctx context.Context, sh shape.Shape, background bool) (*machine.Machine, error) {
	template, ok := s.templates[sh.Template]
	if !ok {
		return nil, fmt.Errorf("this worker has no template %q", sh.Template)
	}
	hw := s.kit.Hardware(int(sh.CPUs), int(sh.MemoryMiB), int(sh.DiskMiB))
	hw.Root = template.image.Path

	o := s.acquire(sh)
	defer s.release(sh, o)
	if err := s.ensure(ctx, o, sh, hw); err != nil {
		return nil, fmt.Errorf("boot the template %q: %w", sh.Template, err)
	}
	m, err := s.host.Restore(ctx, hw, o.dir, background)
	if errors.Is(err, machine.ErrNotLoaded) && ctx.Err() == nil {
		// It may be damaged, and would then fail every create of this size.
		_ = os.Remove(filepath.Join(o.dir, indexFile))
	}
	if err != nil {
		return nil, err
	}
	own := In(m.Spec().Dir)
	linked := Folder(o.dir).LinkTo(own)
	mapped, err1 := os.Stat(m.BaseMemory())
	named, err2 := os.Stat(own.Path(machine.MemoryFile))
	if err = errors.Join(linked, err1, err2); err == nil && !os.SameFile(mapped, named) {
		err = errors.New("the template was booted anew meanwhile")
	}
	if err != nil {
		return nil, errors.Join(err, m.Destroy())
	}
	return m, nil
}

// Find returns the origin with a digest, if this host made it and still has it.
func (s *Store) Find(digest string) (Folder, bool) {
	for _, sh := range s.Ready() {
		f := Folder(s.newOrigin(sh).dir)
		if m, err := f.Manifest(); err == nil && m.Digest == digest {
			return f, true
		}
	}
	return "", false
}

func (s *Store) acquire(sh shape.Shape) *origin {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.origins[sh] == nil {
		s.origins[sh] = s.newOrigin(sh)
	}
	o := s.origins[sh]
	o.users++
	o.lastUsed = time.Now()
	return o
}

func (s *Store) release(sh shape.Shape, o *origin) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if o.users--; o.users == 0 && !o.ready {
		delete(s.origins, sh)
	}
	if len(s.origins) <= maxOrigins {
		return
	}
	idle := slices.DeleteFunc(slices.Collect(maps.Keys(s.origins)), func(sh shape.Shape) bool { return s.origins[sh].users > 0 })
	if len(idle) > 0 {
		oldest := slices.MinFunc(idle, func(a, b shape.Shape) int { return s.origins[a].lastUsed.Compare(s.origins[b].lastUsed) })
		_ = Folder(s.origins[oldest].dir).remove() // The next Open tries again.
		delete(s.origins, oldest)
	}
}

func (s *Store) ensure(ctx context.Context, o *origin, sh shape.Shape, hw machine.Hardware) error {
	select {
	case o.turn <- struct{}{}:
		defer func() { <-o.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	_, err := os.Stat(filepath.Join(o.dir, indexFile))
	if errors.Is(err, fs.ErrNotExist) {
		err = s.make(ctx, o.dir, sh, hw)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	o.ready = err == nil
	return err
}
