package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/airlock/airlock/pkg/guest"
)

// Kernel is a guest kernel with its modules.
type Kernel struct {
	// Path is the kernel as ELF.
	Path string
	// Modules is a disk with the contents of /lib/modules, and ModulesSum its SHA-256.
	Modules, ModulesSum string
	Digest              string
	dir                 string
}

// KernelSource names an operator's own kernel. The zero value means Debian's.
type KernelSource struct {
	// Path is an ELF kernel or a bzImage.
	Path string
	// Modules is its folder under /lib/modules. Empty if all is built in.
	Modules string
}

const debianKernel = "linux-image-cloud-amd64"

func (src KernelSource) entry() (string, error) {
	if src.Path == "" {
		return entryName("kernel", suite, debianKernel, bootModules), nil
	}
	sum, err := hashFile(src.Path)
	if err != nil {
		return "", fmt.Errorf("AIRLOCK_KERNEL: %w", err)
	}
	return entryName("kernel", sum, filepath.Base(src.Modules), bootModules), nil
}

// Kernel returns a kernel ready to boot, preparing it the first time.
func (c Cache) Kernel(ctx context.Context, src KernelSource) (Kernel, error) {
	name, err := src.entry()
	if err != nil {
		return Kernel{}, err
	}
	dir, m, err := c.ensure(ctx, name, "the kernel "+cmp.Or(src.Path, debianKernel), func(out, work string) (err error) {
		if src.Path == "" {
			if src, err = c.fetchKernel(ctx, work); err != nil {
				return err
			}
		}
		return prepareKernel(ctx, src, out, work)
	})
	return Kernel{Path: filepath.Join(dir, "vmlinux"), Modules: filepath.Join(dir, "modules.img"), ModulesSum: m.Sums["modules.img"], Digest: m.Digest, dir: dir}, err
}

func (c Cache) fetchKernel(ctx context.Context, work string) (KernelSource, error) {
	tree := filepath.Join(work, "packages")
	if err := c.bootstrap(ctx, work, tree, "--variant=extract", "--include="+debianKernel); err != nil {
		return KernelSource{}, err
	}
	entries, err := os.ReadDir(filepath.Join(tree, "usr/lib/modules"))
	if err != nil || len(entries) != 1 {
		return KernelSource{}, errors.Join(fmt.Errorf("%s does not hold exactly one kernel", debianKernel), err)
	}
	version := entries[0].Name()
	return KernelSource{Path: filepath.Join(tree, "boot/vmlinuz-"+version), Modules: filepath.Join(tree, "usr/lib/modules", version)}, nil
}

func prepareKernel(ctx context.Context, src KernelSource, out, work string) error {
	packed, err := os.ReadFile(src.Path)
	if err != nil {
		return err
	}
	elf, err := unpackKernel(packed)
	if err != nil {
		return fmt.Errorf("%s: %w", src.Path, err)
	}
	if err := os.WriteFile(filepath.Join(out, "vmlinux"), elf, 0o644); err != nil {
		return err
	}
	tree := filepath.Join(work, "lib/modules")
	if err := os.MkdirAll(tree, 0o755); err != nil {
		return err
	}
	if src.Modules != "" {
		version := filepath.Base(src.Modules)
		if err := run(ctx, "cp", "-a", "--", src.Modules+"/.", filepath.Join(tree, version)); err != nil {
			return err
		}
		if err := run(ctx, "depmod", "-b", work, version); err != nil {
			return err
		}
		if err := extractBootModules(filepath.Join(tree, version), out); err != nil {
			return err
		}
	}
	return PackTree(ctx, filepath.Join(out, "modules.img"), guest.ModulesLabel, tree)
}
