// Package image builds what a guest boots from: the kernel, its initramfs, the
// base template's root and empty disks. What needs the network is built once,
// into a cache that several stacks can share.
package image

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/airlock/airlock/pkg/atomicfile"
)

const (
	manifestFile   = "manifest.json"
	manifestFormat = 1
)

// Cache is a folder of built images. An entry never changes once it is there.
type Cache struct {
	Dir string
	// Mirror is the URL of a Debian archive. Empty means the host's own.
	Mirror string
	// Progress receives a line for each step of a build.
	Progress io.Writer
}

type manifest struct {
	Format int    `json:"format"`
	Digest string `json:"digest"`
	// Sums has the SHA-256 of each file.
	Sums map[string]string `json:"sums"`
}

// Lock keeps other processes from building until the file is closed.
func (c Cache) Lock(ctx context.Context) (*os.File, error) {
	if err := os.MkdirAll(c.Dir, 0o755); err != nil {
		return nil, err
	}
	return atomicfile.Lock(ctx, filepath.Join(c.Dir, "lock"), func() {
		fmt.Fprintf(c.Progress, "Waiting for another process that is filling %s\n", c.Dir)
	})
}

// Filled reports whether the kernel and the base template need no building.
func (c Cache) Filled(kernel KernelSource) bool {
	name, err := kernel.entry()
	for _, entry := range []string{name, Base.entry()} {
		_, missing := os.Stat(filepath.Join(c.Dir, entry, manifestFile))
		err = errors.Join(err, missing)
	}
	return err == nil
}

// ensure returns the folder and manifest of an entry, building it if need be. The
// name must cover all that goes into it.
func (c Cache) ensure(ctx context.Context, name, title string, build func(out, work string) error) (dir string, m manifest, err error) {
	dir = filepath.Join(c.Dir, name)
	read := func() error { return atomicfile.ReadJSON(filepath.Join(dir, manifestFile), manifestFormat, &m) }
	if err := read(); !errors.Is(err, fs.ErrNotExist) {
		return dir, m, err
	}
	lock, err := c.Lock(ctx)
	if err != nil {
		return "", m, err
	}
	defer lock.Close()
	if read() == nil {
		return dir, m, nil
	}

	// The work folder is closed to others, since it holds setuid programs.
	work := filepath.Join(c.Dir, "work")
	if err := errors.Join(os.RemoveAll(dir), os.RemoveAll(work), os.Mkdir(work, 0o700)); err != nil {
		return "", m, err
	}
	defer os.RemoveAll(work)
	fmt.Fprintf(c.Progress, "Preparing %s (once)\n", title)
	start := time.Now()
	err = atomicfile.MakeDir(dir, func(out string) error {
		if err := build(out, work); err != nil {
			return err
		}
		if m, err = sealFiles(out); err != nil {
			return err
		}
		return atomicfile.WriteJSON(filepath.Join(out, manifestFile), m, 0o444)
	})
	if err != nil {
		return "", m, fmt.Errorf("prepare %s: %w", title, err)
	}
	fmt.Fprintf(c.Progress, "  done in %s\n", time.Since(start).Round(time.Second))
	return dir, m, nil
}

// SumOf is the SHA-256 of a file in a cache, as it was built.
func SumOf(path string) (string, error) {
	var m manifest
	err := atomicfile.ReadJSON(filepath.Join(filepath.Dir(path), manifestFile), manifestFormat, &m)
	return m.Sums[filepath.Base(path)], err
}

// sealFiles makes the files in dir read-only for all, and describes them.
func sealFiles(dir string) (manifest, error) {
	m := manifest{Format: manifestFormat, Sums: map[string]string{}}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return m, err
	}
	all := sha256.New()
	for _, e := range entries {
		path := filepath.Join(dir, e.Name())
		sum, err := hashFile(path)
		if err = errors.Join(err, os.Chmod(path, 0o444)); err != nil {
			return m, err
		}
		m.Sums[e.Name()] = sum
		fmt.Fprintf(all, "%s %s\n", sum, e.Name())
	}
	m.Digest = fmt.Sprintf("sha256:%x", all.Sum(nil))
	return m, nil
}

func hashFile(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	h := sha256.New()
	_, err = io.Copy(h, f)
	return fmt.Sprintf("%x", h.Sum(nil)), err
}

// entryName names a cache entry after its inputs.
func entryName(kind string, inputs ...any) string {
	return fmt.Sprintf("%s-%.6x", kind, sha256.Sum256(fmt.Appendf(nil, "%q", inputs)))
}
