package objects

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/atomicfile"
	"github.com/airlock/airlock/pkg/sparse"
)

const (
	markerFile   = "airlock-store.json"
	folderFormat = 1
	// scratchLife is when a half-written file counts as left by a crash.
	scratchLife = 24 * time.Hour
)

// folder is a store on a filesystem. gocloud's syncs nothing, so it could lose
// what it has acknowledged. Root writes here and another user may too, so no
// path is followed out of the folder.
type folder string

// InitFolder makes an empty or missing folder a store.
func InitFolder(dir string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	marker := filepath.Join(dir, markerFile)
	if err := atomicfile.ReadJSON(marker, folderFormat, new(struct{})); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	entries, err := os.ReadDir(dir)
	for _, e := range entries {
		if e.Name() != "lost+found" && !strings.HasPrefix(e.Name(), "."+markerFile) {
			return fmt.Errorf("%s holds files that are not Airlock's; give the object store an empty folder", dir)
		}
	}
	if err != nil {
		return err
	}
	return atomicfile.WriteJSON(marker, map[string]int{"format": folderFormat}, 0o444)
}

// in opens the folder anew for each call, and so notices one that was unmounted.
func (f folder) in(do func(*os.Root) error) error {
	root, err := os.OpenRoot(string(f))
	if err == nil {
		defer root.Close()
		_, err = root.Stat(markerFile)
	}
	if err != nil {
		return fmt.Errorf("the store's folder is not there: %s", err.Error())
	}
	return do(root)
}

// makeDir gives new folders to the store's owner, who must be able to empty them.
func makeDir(root *os.Root, dir string) error {
	top, err := root.Stat(".")
	if err != nil || dir == "." {
		return err
	}
	owner := top.Sys().(*syscall.Stat_t)
	if info, err := root.Stat(dir); err == nil && info.Sys().(*syscall.Stat_t).Uid == owner.Uid {
		return nil
	}
	if err := makeDir(root, path.Dir(dir)); err != nil {
		return err
	}
	if err := root.Mkdir(dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return errors.Join(root.Lchown(dir, int(owner.Uid), int(owner.Gid)), syncDir(root, path.Dir(dir)))
}

func openDir(root *os.Root, dir string) (*os.File, error) {
	return root.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
}

func syncDir(root *os.Root, dir string) error {
	f, err := openDir(root, dir)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}

func write(root *os.Root, key string, fill func(*os.File) error) error {
	dir := path.Dir(key)
	if err := makeDir(root, dir); err != nil {
		return err
	}
	scratch := path.Join(dir, "."+rand.Text())
	file, err := root.OpenFile(scratch, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o444)
	if err != nil {
		return err
	}
	if err = errors.Join(fill(file), file.Sync(), file.Close()); err == nil {
		err = root.Rename(scratch, key)
	}
	if err != nil {
		_ = root.Remove(scratch)
		return err
	}
	return syncDir(root, dir)
}

func (f folder) Put(_ context.Context, key string, data []byte) error {
	return f.in(func(root *os.Root) error {
		return write(root, key, func(file *os.File) error {
			_, err := file.Write(data)
			return err
		})
	})
}

func (f folder) PutStream(_ context.Context, key string, r io.Reader) error {
	return f.in(func(root *os.Root) error {
		return write(root, key, func(file *os.File) error {
			_, err := io.Copy(sparse.WriteBehind(file), r)
			return err
		})
	})
}

// PutFile takes no space and no time where it can link.
func (f folder) PutFile(_ context.Context, key, source string) error {
	return f.in(func(root *os.Root) error {
		if err := makeDir(root, path.Dir(key)); err != nil {
			return err
		}
		dir, err := openDir(root, path.Dir(key))
		if err != nil {
			return err
		}
		defer dir.Close()
		if err := unix.Linkat(unix.AT_FDCWD, source, int(dir.Fd()), path.Base(key), unix.AT_SYMLINK_FOLLOW); err == nil || errors.Is(err, unix.EEXIST) {
			return dir.Sync()
		}
		return write(root, key, func(file *os.File) error { return sparse.CopyInto(file, source) })
	})
}

func (f folder) Open(_ context.Context, key string) (r io.ReadCloser, err error) {
	err = f.in(func(root *os.Root) error {
		r, err = root.OpenFile(key, os.O_RDONLY|unix.O_NONBLOCK, 0) // It could be a pipe.
		return err
	})
	return r, err
}

func (f folder) Has(_ context.Context, key string) (bool, error) {
	err := f.in(func(root *os.Root) error {
		_, err := root.Stat(key)
		return err
	})
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}

func (f folder) Move(_ context.Context, from, to string) error {
	return f.in(func(root *os.Root) error {
		if err := makeDir(root, path.Dir(to)); err != nil {
			return err
		}
		if err := root.Rename(from, to); err != nil {
			return err
		}
		return syncDir(root, path.Dir(to))
	})
}

func (f folder) Delete(_ context.Context, key string) error {
	return f.in(func(root *os.Root) error { return ignoreMissing(root.Remove(key)) })
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// List also removes the scratch files that crashes have left.
func (f folder) List(_ context.Context, prefix string) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		err := f.in(func(root *os.Root) error { return walk(root, path.Clean(prefix), yield) })
		if err != nil && !errors.Is(err, fs.SkipAll) {
			yield("", err)
		}
	}
}

// walk reads a folder a part at a time, where fs.WalkDir would hold all of its names.
func walk(root *os.Root, dir string, yield func(string, error) bool) error {
	const part = 1000
	file, err := openDir(root, dir)
	if err != nil {
		return ignoreMissing(err)
	}
	defer file.Close()
	for {
		entries, err := file.ReadDir(part)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return ignoreMissing(err)
		}
		for _, e := range entries {
			if err := visit(root, path.Join(dir, e.Name()), e, yield); err != nil {
				return err
			}
		}
	}
}

func visit(root *os.Root, key string, e fs.DirEntry, yield func(string, error) bool) error {
	switch {
	case e.IsDir():
		return walk(root, key, yield)
	case strings.HasPrefix(e.Name(), "."):
		if info, err := root.Lstat(key); err == nil && time.Since(info.ModTime()) > scratchLife {
			_ = root.Remove(key)
		}
	case !yield(key, nil):
		return fs.SkipAll
	}
	return nil
}
