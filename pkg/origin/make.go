package origin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/atomicfile"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/telemetry"
	"github.com/airlock/airlock/pkg/template"
)

// placeholder takes the same paths through the agent as a sandbox's identity.
var placeholder = machine.Identity{Hostname: strings.Repeat("0", 20), Epoch: 1, Env: template.BaseEnv()}

// describe gives the manifest of a template's origin, less its files.
func (s *Store) describe(sh shape.Shape, t *Stored) (*snapshotv1.Manifest, error) {
	m := &snapshotv1.Manifest{Platform: s.Platform(), Disks: map[string]string{modulesDisk: s.kit.Kernel.ModulesSum}}
	own, ok := s.templates[sh.Template]
	switch {
	case t != nil:
		m.TemplateDigest, m.TemplateEnv, m.TemplateUser, m.TemplateWorkdir = t.Digest, t.Env(), t.Config.GetUser(), t.Config.GetWorkdir()
		m.TemplateStart = t.WarmStart
		if m.Disks[snapshot.RootDisk] = t.Root; t.Layer != "" {
			m.Disks[snapshot.LayerDisk] = t.Layer
		}
	case ok:
		m.TemplateDigest, m.TemplateEnv, m.Disks[snapshot.RootDisk] = own.Digest, own.Env, own.image.Sum
	default:
		return nil, fmt.Errorf("this worker has no template %q", sh.Template)
	}
	return m, nil
}

// make boots a guest, has it load what most sandboxes will use, and saves it.
func (s *Store) make(ctx context.Context, dir string, sh shape.Shape, t *Stored) error {
	manifest, err := s.describe(sh, t)
	if err = errors.Join(err, Folder(dir).remove()); err != nil {
		return err
	}
	if t == nil {
		t = &Stored{Version: &template.Version{Template: new(snapshotv1.Template)}}
	}
	space, err := t.space(ctx)
	if err != nil {
		return err
	}
	return atomicfile.MakeDir(dir, func(dir string) (err error) {
		f := Folder(dir)
		if err := telemetry.Timed(ctx, "template.fetch", func(ctx context.Context) error { return s.linkDisks(ctx, t.Public, manifest, f) }); err != nil {
			return err
		}
		m, err := s.boot(ctx, f.Hardware(sh, t.source()), manifest)
		if err != nil {
			return err
		}
		defer func() { err = cmp.Or(err, m.Destroy()) }()
		if err := s.warmStart(ctx, m, t); err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(ctx, bootDeadline)
		defer cancel()
		// With nothing left to write back, clones do not all write the same blocks.
		if err := cmp.Or(m.Sync(ctx), m.Pause(ctx)); err != nil {
			return err
		}
		if _, err := m.Save(ctx, dir); err != nil {
			return err
		}
		f.noteFirstReads(ctx, m, t.Public, manifest.Disks)
		if err := f.seal(ctx, s.host.Layers(), space, manifest); err != nil {
			return err
		}
		return atomicfile.WriteJSON(f.Path(indexFile), index{Format: indexFormat, Shape: sh}, 0o400)
	})
}

func (s *Store) boot(ctx context.Context, hw machine.Hardware, manifest *snapshotv1.Manifest) (*machine.Machine, error) {
	ctx, cancel := context.WithTimeout(ctx, bootDeadline)
	defer cancel()
	m, err := s.host.Boot(ctx, hw, s.kernel)
	if err != nil {
		return nil, err
	}
	identity := placeholder
	identity.Env, identity.User, identity.Workdir = manifest.TemplateEnv, manifest.TemplateUser, manifest.TemplateWorkdir
	if err = cmp.Or(m.Configure(ctx, identity), m.Trust(ctx, s.Roots())); err == nil {
		err = Preload(ctx, m)
	}
	if err != nil {
		if why := m.Fault(); why != nil {
			return nil, cmp.Or(m.Destroy(), why)
		}
		select {
		case <-m.Exited():
			<-m.Done()
			return nil, errors.Join(fmt.Errorf("it ended at once: %s", m.Reason()), m.Destroy())
		default:
		}
		// In words of our own, since the guest chose the error's kind.
		return nil, errors.Join(fmt.Errorf("its first command failed: %s", apierr.Message(err)), m.Destroy())
	}
	return m, nil
}

// BootSaved boots this host's kernel and agent on the disks of a saved machine.
// It gets an origin of its own, in which memory is all zeros.
func (s *Store) BootSaved(ctx context.Context, sh shape.Shape, saved string, source layer.Source) (*machine.Machine, error) {
	hw := In(saved).Hardware(sh, source)
	hw.Modules = s.kit.Kernel.Modules
	m, err := s.host.BootSaved(ctx, hw, s.kernel, saved)
	if err != nil {
		return nil, err
	}
	if err := s.withoutMemory(In(saved), In(m.Spec().Dir), hw); err != nil {
		return nil, errors.Join(err, m.Destroy())
	}
	return m, nil
}

// withoutMemory makes an origin with another's disks, for a machine that has booted on them.
func (s *Store) withoutMemory(from, to Folder, hw machine.Hardware) error {
	manifest, err := from.Manifest()
	if err != nil {
		return err
	}
	manifest.Platform = s.Platform()
	manifest.Disks[modulesDisk] = s.kit.Kernel.ModulesSum
	manifest.Files[snapshot.MemoryFile] = &snapshotv1.File{Size: int64(hw.MemoryMiB) << 20}
	if err := os.Mkdir(string(to), 0o700); err != nil {
		return err
	}
	for _, disk := range []string{hw.Root, hw.Layer} {
		if disk == "" {
			continue
		}
		if err := os.Link(disk, to.Path(filepath.Base(disk))); err != nil {
			return err
		}
	}
	if err := os.Symlink(hw.Modules, to.Path(modulesDisk)); err != nil {
		return err
	}
	if err := to.pinFiles(s.host.Layers(), manifest); err != nil {
		return err
	}
	return to.writeManifest(manifest.Manifest)
}
