package image

import (
	"context"
	_ "embed"
	"os"
	"path/filepath"
	"strings"
)

// Root is a read-only root filesystem.
type Root struct {
	Path, Digest string
	// Sum is the SHA-256 of the file.
	Sum string
}

// Recipe describes a Debian 13 root.
type Recipe struct {
	Name     string
	Packages []string
	// Script is shell text, run inside the root once the packages are in.
	Script string
}

func (r Recipe) entry() string { return entryName(r.Name, suite, r.Packages, r.Script) }

//go:embed base.sh
var baseScript string

// Base is the recipe of the template "base".
var Base = Recipe{
	Name: "base",
	Packages: []string{
		"bash", "ca-certificates", "curl", "git", "sudo", "kmod", "procps", "iproute2", "nftables", "fuse3", "netbase",
		"less", "nano", "unzip", "xz-utils", "openssh-client",
		"patch", "file", "wget", "jq", "ripgrep", "rsync", "tmux", "sqlite3", "zstd",
		"python3", "python3-venv", "python3-pip", "python3-dev", "python-is-python3",
		"nodejs", "npm", "gcc", "libc6-dev", "make",
	},
	Script: baseScript,
}

// Root returns the root that a recipe describes, building it the first time.
func (c Cache) Root(ctx context.Context, r Recipe) (Root, error) {
	const file = "root.img"
	dir, m, err := c.ensure(ctx, r.entry(), "the "+r.Name+" image", func(out, work string) error {
		tree, script := filepath.Join(work, "root"), filepath.Join(work, "script")
		if err := os.WriteFile(script, []byte(r.Script), 0o600); err != nil {
			return err
		}
		if err := c.bootstrap(ctx, work, tree, "--variant=minbase", "--include="+strings.Join(r.Packages, ","),
			"--dpkgopt=path-exclude=/usr/share/doc/*", "--dpkgopt=path-include=/usr/share/doc/*/copyright",
			"--dpkgopt=path-exclude=/usr/share/man/*/*", "--dpkgopt=path-exclude=/usr/share/locale/*",
			"--dpkgopt=force-unsafe-io",
			`--customize-hook=chroot "$1" env -i PATH=/usr/sbin:/usr/bin sh -eu < "$1/../script"`,
		); err != nil {
			return err
		}
		if err := forgetHost(tree); err != nil {
			return err
		}
		return PackTree(ctx, filepath.Join(out, file), "", tree)
	})
	return Root{Path: filepath.Join(dir, file), Digest: m.Digest, Sum: m.Sums[file]}, err
}

// forgetHost removes what the build copied from the host, proxy passwords among it.
func forgetHost(tree string) error {
	for _, path := range []string{"etc/apt/apt.conf.d/99mmdebstrap", "etc/dpkg/dpkg.cfg.d/99mmdebstrap", "etc/resolv.conf", "etc/hostname", "etc/machine-id"} {
		if err := os.RemoveAll(filepath.Join(tree, path)); err != nil {
			return err
		}
	}
	sources := "deb " + publicMirror + " " + suite + " main\ndeb " + publicMirror + "-security " + suite + "-security main\n"
	return os.WriteFile(filepath.Join(tree, "etc/apt/sources.list"), []byte(sources), 0o644)
}
