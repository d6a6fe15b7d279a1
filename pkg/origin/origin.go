// Package origin boots each template once per size, and keeps the result for
// sandboxes to be restored from.
package origin

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/atomicfile"
	"github.com/airlock/airlock/pkg/guestkit"
	"github.com/airlock/airlock/pkg/image"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/pkg/vmm"
)

const (
	indexFile   = "origin.json"
	indexFormat = 2
	// bootDeadline covers a boot or a restore on a busy, emulating host.
	bootDeadline = 5 * time.Minute
)

// Template is what a sandbox's root and variables come from.
type Template struct {
	Digest string
	Env    map[string]string
	image  image.Root
}

// Stored is a version of a template that the object store has the disks of. Its
// shapes have its digest for a template.
type Stored struct {
	*template.Version
	Public *snapshot.Space
	// Keys gets the space of its tenant's templates.
	Keys layer.Keys
	// EgressCap is its tenant's, if that has one.
	EgressCap *airlockv1.EgressPolicy
}

// source is nil for the host's own templates.
func (t *Stored) source() layer.Source {
	if t == nil || t.Public == nil {
		return nil
	}
	sealed := t.Keys.Source()
	return func(ctx context.Context, keyID string) (*snapshot.Space, error) {
		if snapshot.IsTemplateKey(keyID) {
			return sealed(ctx, keyID)
		}
		return t.Public, nil
	}
}

// space is where its origins' chunks belong.
func (t *Stored) space(ctx context.Context) (*snapshot.Space, error) {
	if t.Public == nil {
		return snapshot.Public(nil, ""), nil
	}
	return t.Keys(ctx)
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
	basis   string
	disks   *disks
	roots   atomic.Pointer[[][]byte]
	network Network

	mu      sync.Mutex
	origins map[shape.Shape]*origin
}

type origin struct {
	dir string
	// turn is held while it is being made.
	turn chan struct{}
	// failure is the last, and is guarded by turn.
	failure  error
	failTime time.Time
	// The rest is guarded by Store.mu.
	ready    bool
	users    int
	lastUsed time.Time
	// bytes is what a start command may have filled. It stays zero for "base".
	bytes int64
}

// Open loads the origins in dir, and removes those that this host would no
// longer make, as after an upgrade. VMs that run from them are not affected.
func Open(dir string, host *machine.Host, kit *guestkit.Kit) (*Store, error) {
	if err := os.MkdirAll(filepath.Join(dir, disksDir), 0o700); err != nil {
		return nil, err
	}
	s := &Store{
		dir: dir, host: host, kit: kit, origins: map[shape.Shape]*origin{},
		templates: map[string]Template{template.Base: {Digest: kit.Base.Digest, Env: template.BaseEnv(), image: kit.Base}},
		basis:     fmt.Sprint(kit.BootDigest, kit.Base.Path, host.Driver().Info(), hostKernel(), cpuField("model"), cpuField("flags")),
		disks: &disks{
			dir: filepath.Join(dir, disksDir), layers: host.Layers(), fetching: map[string]chan struct{}{},
			own: map[string]string{kit.Base.Sum: kit.Base.Path, kit.Kernel.ModulesSum: kit.Kernel.Modules},
		},
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	for _, e := range entries {
		if e.Name() == disksDir {
			continue
		}
		var m index
		path := filepath.Join(dir, e.Name())
		wanted := atomicfile.ReadJSON(filepath.Join(path, indexFile), indexFormat, &m) == nil && s.newOrigin(m.Shape).dir == path
		if wanted && Folder(path).verify(host.Layers()) == nil {
			s.origins[m.Shape] = s.newOrigin(m.Shape)
			s.origins[m.Shape].ready = true
		} else if err := os.RemoveAll(path); err != nil {
			return nil, err
		}
	}
	for _, pin := range layer.PinsIn(s.disks.dir) {
		if _, err := host.Layers().Table(pin); err != nil {
			os.Remove(pin) // A crash of the host has torn it.
		}
	}
	s.kernel, err = kit.Boot(dir)
	return s, err
}

func (s *Store) newOrigin(sh shape.Shape) *origin {
	key := sha256.Sum256(fmt.Append(nil, s.basis, sh, s.templates[sh.Template].Digest))
	return &origin{dir: filepath.Join(s.dir, fmt.Sprintf("%.8x", key)), turn: make(chan struct{}, 1)}
}

// SetRoots names the interception CA's roots, for origins to be made with.
func (s *Store) SetRoots(roots [][]byte) { s.roots.Store(&roots) }

// Roots is what SetRoots was last given.
func (s *Store) Roots() [][]byte {
	if roots := s.roots.Load(); roots != nil {
		return *roots
	}
	return nil
}

// Base is the image of the template "base".
func (s *Store) Base() image.Root { return s.kit.Base }

// Templates returns this host's own templates by name. The map must not be changed.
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
	return s.CloneStored(ctx, sh, nil, background)
}

// Prepare makes a shape's origin, if there is none. t is nil for this host's own templates.
func (s *Store) Prepare(ctx context.Context, sh shape.Shape, t *Stored) error {
	o := s.acquire(sh)
	defer s.release(sh, o)
	return s.ensure(ctx, o, sh, t)
}

// Prepared reports whether Prepare would have nothing to do.
func (s *Store) Prepared(sh shape.Shape, t *Stored) bool { return s.current(s.newOrigin(sh), t) }

// current holds only while a started program has the roots that it will need.
func (s *Store) current(o *origin, t *Stored) bool {
	_, err := os.Stat(filepath.Join(o.dir, indexFile))
	return err == nil && Folder(o.dir).whole(s.host.Layers()) && (t == nil || !Starts(t.WarmStart) || machine.Trusts(o.dir, s.Roots()))
}

// CloneStored is Clone for any template, as in Prepare.
func (s *Store) CloneStored(ctx context.Context, sh shape.Shape, t *Stored, background bool) (*machine.Machine, error) {
	o := s.acquire(sh)
	defer s.release(sh, o)
	if err := s.ensure(ctx, o, sh, t); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, bootDeadline)
	defer cancel()
	m, err := s.host.Restore(ctx, Folder(o.dir).Hardware(sh, t.source()), o.dir, background)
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
	if len(s.origins) > maxOrigins {
		s.evictOldest(func(*origin) bool { return true })
	}
}

func (s *Store) ensure(ctx context.Context, o *origin, sh shape.Shape, t *Stored) (err error) {
	asked := time.Now()
	select {
	case o.turn <- struct{}{}:
		defer func() { <-o.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if o.failTime.After(asked) {
		return o.failure // Or each of those who waited would wait for a try of its own.
	}
	if !s.current(o, t) {
		err = s.make(ctx, o.dir, sh, t)
	}
	if _, explained := apierr.KindOf(err); err != nil && !explained {
		err = fmt.Errorf("boot the template: %w", err)
	}
	if err != nil && ctx.Err() == nil {
		o.failure, o.failTime = err, time.Now()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	o.ready = err == nil
	return err
}
