package guestkit

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/airlock/airlock/pkg/atomicfile"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/vmm/firecracker"
)

// heldFirecrackers lists those in the cache, newest first.
func (c Config) heldFirecrackers(ctx context.Context) (held []*firecracker.Driver) {
	names, _ := fs.Glob(os.DirFS(c.Cache.Dir), "firecracker-*") // The pattern is well formed.
	for _, name := range names {
		d, err := firecracker.New(ctx, filepath.Join(c.Cache.Dir, name))
		if err == nil && !strings.HasSuffix(name, ".partial") {
			held = append(held, d)
		}
	}
	slices.SortStableFunc(held, func(a, b *firecracker.Driver) int {
		return firecracker.Compare(b.Info().Version, a.Info().Version)
	})
	return held
}

// HoldVersions fills in Others, and moves Driver to a copy in the cache. Memory runs only on
// the minor version that saved it, so that copy is what an upgrade leaves suspended sandboxes.
func (k *Kit) HoldVersions(ctx context.Context) error {
	inUse, ok := k.Driver.(*firecracker.Driver)
	if !ok {
		return nil
	}
	found := k.config.heldFirecrackers(ctx)
	for _, dir := range k.config.firecrackerDirs() {
		if d, err := firecracker.New(ctx, dir); err == nil {
			found = append(found, d)
		}
	}
	seen := map[string]bool{snapshot.Series(inUse.Info().Version): true}
	for _, d := range found {
		if series := snapshot.Series(d.Info().Version); !seen[series] {
			seen[series] = true
			k.Others = append(k.Others, d)
		}
	}
	if filepath.Dir(inUse.Dir()) == k.config.Cache.Dir {
		return nil
	}
	kept, err := k.keep(ctx, inUse)
	if err == nil {
		k.Driver = kept
	}
	return err
}

// keep names a copy by its content too, since two builds may have one version.
func (k *Kit) keep(ctx context.Context, d *firecracker.Driver) (*firecracker.Driver, error) {
	vmm, err1 := os.ReadFile(filepath.Join(d.Dir(), "firecracker"))
	jailer, err2 := os.ReadFile(filepath.Join(d.Dir(), "jailer"))
	if err := errors.Join(err1, err2); err != nil {
		return nil, err
	}
	lock, err := k.config.Cache.Lock(ctx)
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	name := fmt.Sprintf("firecracker-%s-%.6x", d.Info().Version, sha256.Sum256(slices.Concat(vmm, jailer)))
	kept := filepath.Join(k.config.Cache.Dir, name)
	if _, err = os.Stat(kept); err != nil {
		err = atomicfile.MakeDir(kept, func(dir string) error {
			return errors.Join(os.WriteFile(dir+"/firecracker", vmm, 0o755), os.WriteFile(dir+"/jailer", jailer, 0o755))
		})
	}
	if err != nil {
		return nil, err
	}
	return firecracker.New(ctx, kept)
}
