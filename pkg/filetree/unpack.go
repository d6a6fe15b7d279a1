package filetree

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/limits"
)

// What one archive may hold. The folders are remembered until its end.
const (
	maxEntries     = 10_000_000
	maxBytes       = 1 << 40
	maxFolderBytes = 64 << 20
)

// ErrBadArchive means that an archive is malformed, too large, or would reach
// where it may not.
var ErrBadArchive = errors.New("bad archive")

func bad(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrBadArchive, fmt.Sprintf(format, args...))
}

// Target is where to unpack.
type Target struct {
	// Dir must exist. Its own mode and times are left alone.
	Dir string
	// Only, if set, is the one name in Dir that the archive may touch.
	Only string
	// Owner owns what is unpacked. Nil means ourselves.
	Owner *Owner
	// Trusted keeps setuid and setgid bits, and has a nil Owner mean the archive's.
	Trusted bool
}

// Unpack reads an archive to the end of r, and returns the names of the special
// files that it left out. It follows no link below Dir, whether the archive made
// it or not, and replaces only files and links.
func Unpack(r io.Reader, to Target) (skipped []string, err error) {
	root, err := os.OpenRoot(to.Dir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	u := &unpacker{Target: to, root: root, folders: map[string]*Attributes{".": nil}}
	source := &watchedReader{Reader: r}
	err = u.unpack(tar.NewReader(source))
	if err == nil && source.ended {
		err = io.ErrUnexpectedEOF // Go's reader does without the blocks that end an archive.
	}
	if err == nil {
		// Whether the sender ended in good order only shows at the very end.
		if _, err = io.CopyN(io.Discard, source, 1<<20); errors.Is(err, io.EOF) {
			err = nil
		} else if err == nil {
			err = bad("it goes on after its end")
		}
	}
	switch {
	case source.err != nil:
		err = source.err
	case errors.Is(err, io.ErrUnexpectedEOF):
		err = bad("it is cut short")
	}
	if finishErr := u.finishFolders(); err == nil {
		err = finishErr
	}
	return u.skipped, err
}

// watchedReader tells the sender's failures from the archive's.
type watchedReader struct {
	io.Reader
	err error
	// ended is set once a read has found nothing more.
	ended bool
}

func (r *watchedReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		r.err = err
	}
	r.ended = n == 0 && errors.Is(err, io.EOF)
	return n, err
}

type unpacker struct {
	Target
	root *os.Root
	// folders are known to be real ones. Their attributes are set last, since
	// filling a folder changes its time and may need rights that its mode denies.
	folders     map[string]*Attributes
	folderBytes int
	skipped     []string
}

func (u *unpacker) unpack(archive *tar.Reader) error {
	var bytes int64
	for entries := 1; ; entries++ {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return bad("%v; only plain tar is read, so decompress it first", err)
		}
		if bytes += min(max(h.Size, 0), maxBytes+1); bytes > maxBytes || entries > maxEntries {
			return bad("it holds more than %d entries or %d GiB", maxEntries, maxBytes>>30)
		}
		if h.Typeflag == tar.TypeXGlobalHeader {
			continue
		}
		if err := u.add(h, archive); err != nil {
			return err
		}
	}
}

// place checks a name from the archive, and sees to the folders above it.
func (u *unpacker) place(raw string) (string, error) {
	name := path.Clean(raw)
	top, _, _ := strings.Cut(name, "/")
	if !filepath.IsLocal(name) || len(name) > limits.PathBytes || u.Only != "" && top != u.Only {
		return "", bad("%.200q lies outside the destination", raw)
	}
	return name, u.needFolder(path.Dir(name))
}

func (u *unpacker) needFolder(name string) error {
	if _, known := u.folders[name]; known {
		return nil
	}
	if err := u.needFolder(path.Dir(name)); err != nil {
		return err
	}
	const bookkeeping = 128
	if u.folderBytes += len(name) + bookkeeping; u.folderBytes > maxFolderBytes {
		return bad("it holds too many folders; send it in parts")
	}
	info, err := u.root.Lstat(name)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		if err = u.root.Mkdir(name, 0o755); err == nil && u.Owner != nil {
			err = u.root.Lchown(name, u.Owner.UID, u.Owner.GID)
		} else if errors.Is(err, fs.ErrExist) {
			return u.needFolder(name) // Another copy has just made it.
		}
	case err == nil && !info.IsDir():
		err = bad("%q is a folder in the archive, but a file or link in the destination", name)
	}
	if err == nil {
		u.folders[name] = nil
	}
	return err
}

func (u *unpacker) attributes(h *tar.Header) Attributes {
	a := Attributes{Mode: Mode(uint32(h.Mode & 0o7777)), Owner: u.Owner, ModTime: h.ModTime, sparse: isSparse(h)}
	if !u.Trusted {
		a.Mode &^= fs.ModeSetuid | fs.ModeSetgid
	} else if a.Owner == nil {
		a.Owner = &Owner{h.Uid, h.Gid}
	}
	return a
}

func (u *unpacker) add(h *tar.Header, contents io.Reader) error {
	name, err := u.place(h.Name)
	if err != nil {
		return err
	}
	attrs := u.attributes(h)
	if h.Typeflag == tar.TypeDir {
		if err := u.needFolder(name); err != nil || name == "." {
			return err
		}
		u.folders[name] = &attrs
		// A private folder is so from the start.
		return u.root.Chmod(name, attrs.Mode.Perm()|0o700)
	}
	if info, err := u.root.Lstat(name); err == nil && info.IsDir() {
		return bad("%q is a folder in the destination, but not in the archive", name)
	} else if err == nil && info.Mode().Type()&^fs.ModeSymlink != 0 {
		return bad("%q is a device, socket or named pipe in the destination", name)
	}
	switch h.Typeflag {
	case tar.TypeReg, tar.TypeGNUSparse, tar.TypeCont:
		return ReplaceFile(u.root, name, contents, attrs)
	case tar.TypeSymlink:
		return replace(u.root, name, func(scratch string) error { return u.symlink(h.Linkname, scratch, attrs) })
	case tar.TypeLink:
		first, err := u.place(h.Linkname)
		if err != nil {
			return err
		}
		return replace(u.root, name, func(scratch string) error { return u.root.Link(first, scratch) })
	default:
		u.skipped = note(u.skipped, name)
		return nil
	}
}

func (u *unpacker) symlink(target, name string, attrs Attributes) error {
	if err := u.root.Symlink(target, name); err != nil {
		return err
	}
	if attrs.Owner != nil {
		if err := u.root.Lchown(name, attrs.Owner.UID, attrs.Owner.GID); err != nil {
			return err
		}
	}
	// Root has no call for a link's own times. Not every filesystem keeps them.
	if t, err := unix.TimeToTimespec(attrs.ModTime); err == nil {
		_ = unix.UtimesNanoAt(unix.AT_FDCWD, u.Dir+"/"+name, []unix.Timespec{t, t}, unix.AT_SYMLINK_NOFOLLOW)
	}
	return nil
}

func (u *unpacker) finishFolders() error {
	// Backwards, so that each comes before the one that it is in.
	for _, name := range slices.Backward(slices.Sorted(maps.Keys(u.folders))) {
		attrs := u.folders[name]
		if attrs == nil {
			continue
		}
		f, err := u.root.Open(name)
		if err != nil {
			return err
		}
		if err := errors.Join(u.root.Chtimes(name, time.Time{}, attrs.ModTime), attrs.Apply(f), f.Close()); err != nil {
			return err
		}
	}
	return nil
}
