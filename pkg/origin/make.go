package origin

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"strings"

	"google.golang.org/grpc/metadata"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/atomicfile"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/shape"
)

// placeholder takes the same paths through the agent as a sandbox's identity.
var placeholder = machine.Identity{Hostname: strings.Repeat("0", 20), Epoch: 1, Env: map[string]string{"LANG": "C.UTF-8"}}

// make boots a guest, has it load what most sandboxes will use, and saves it.
func (s *Store) make(ctx context.Context, dir string, sh shape.Shape, hw machine.Hardware) (err error) {
	m, err := s.host.Boot(ctx, hw, s.kernel)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.Destroy()) }()
	if err := m.Configure(ctx, placeholder); err != nil {
		return err
	}
	// With nothing left to write back, clones do not all write the same blocks.
	if _, err := m.Exec(ctx, &airlockv1.ExecRequest{Command: "/bin/true; python3 -c pass; sync"}); err != nil {
		return fmt.Errorf("warm the guest: %w", err)
	}
	if err := m.VM().Pause(ctx); err != nil {
		return err
	}
	if err := Folder(dir).remove(); err != nil {
		return err
	}
	return atomicfile.MakeDir(dir, func(dir string) error {
		if _, err := m.Save(ctx, dir); err != nil {
			return err
		}
		f, template := Folder(dir), s.templates[sh.Template]
		if err := errors.Join(os.Symlink(hw.Root, f.Path(rootDisk)), os.Symlink(hw.Modules, f.Path(modulesDisk))); err != nil {
			return err
		}
		if err := f.seal(ctx, &snapshotv1.Manifest{
			Platform: s.Platform(), TemplateDigest: template.Digest, TemplateEnv: template.Env,
			Disks: map[string]string{rootDisk: template.image.Sum, modulesDisk: s.kit.Kernel.ModulesSum},
		}, machine.MemoryFile, machine.DiskFile); err != nil {
			return err
		}
		return atomicfile.WriteJSON(f.Path(indexFile), index{Format: indexFormat, Shape: sh}, 0o400)
	})
}

// BootSaved boots this host's kernel and agent on the disks of a saved machine.
// It gets an origin of its own, in which memory is all zeros.
func (s *Store) BootSaved(ctx context.Context, sh shape.Shape, saved string) (*machine.Machine, error) {
	before := In(saved)
	manifest, err := before.Manifest()
	if err != nil {
		return nil, err
	}
	hw := before.Hardware(sh)
	hw.Modules = s.kit.Kernel.Modules
	m, err := s.host.BootSaved(ctx, hw, s.kernel, saved)
	if err != nil {
		return nil, err
	}
	f := In(m.Spec().Dir)
	manifest.Platform, manifest.Disks = s.Platform(), map[string]string{rootDisk: manifest.Disks[rootDisk], modulesDisk: s.kit.Kernel.ModulesSum}
	if err := errors.Join(
		os.Mkdir(string(f), 0o700),
		os.Link(before.Path(rootDisk), f.Path(rootDisk)),
		os.Symlink(hw.Modules, f.Path(modulesDisk)),
		os.Link(before.Path(machine.DiskFile), f.Path(machine.DiskFile)),
		os.WriteFile(f.Path(machine.MemoryFile), nil, 0o444),
		os.Truncate(f.Path(machine.MemoryFile), m.Spec().MemoryBytes()),
		f.seal(ctx, manifest.Manifest, machine.MemoryFile, machine.DiskFile),
	); err != nil {
		return nil, errors.Join(err, m.Destroy())
	}
	return m, nil
}

// Warm takes a fresh clone through a claim and a first command, then pauses it.
// The real ones then fault in no pages, and under emulation translate no code.
func Warm(ctx context.Context, m *machine.Machine) error {
	if err := m.Configure(ctx, placeholder); err != nil {
		return err
	}
	for _, req := range []*airlockv1.ExecRequest{{Command: "echo"}, {Argv: []string{"true"}}} {
		req.SandboxId = placeholder.Hostname
		if _, err := m.Exec(metadata.AppendToOutgoingContext(ctx, rpcmeta.IdempotencyKey, rand.Text()), req); err != nil {
			return fmt.Errorf("warm the guest: %w", err)
		}
	}
	if err := m.Configure(ctx, placeholder); err != nil {
		return err
	}
	return m.VM().Pause(ctx)
}
