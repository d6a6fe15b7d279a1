package step

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"

	filemode "github.com/tonistiigi/dchapes-mode"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/filetree"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/services/agent/internal/account"
)

const xattrRecord = "SCHILY.xattr."

// unpacker puts a parcel's sources in place by the rules of COPY: a folder's contents
// go into the destination, and a file goes there or into it.
type unpacker struct {
	destination string
	// exact puts a lone source at the destination, whatever it is.
	exact    bool
	owner    *account.Account
	mode     *uint32
	symbolic *filemode.Set

	// places says where each source has gone.
	places map[string]string
	// folders get their times last.
	folders []placed
	buf     []byte
}

type placed struct {
	path   string
	header *tar.Header
}

func (u *unpacker) unpack(r io.Reader) error {
	for archive := tar.NewReader(bufio.NewReaderSize(r, bufferBytes)); ; {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err == nil {
			err = u.add(h, archive)
		}
		if err != nil {
			return err
		}
	}
	for _, folder := range slices.Backward(u.folders) {
		if err := setTime(folder.path, folder.header); err != nil {
			return err
		}
	}
	return nil
}

// split parts an entry's name into its source's number, that source's name, and the rest.
func split(name string) (source, base, rest string) {
	source, name, _ = strings.Cut(path.Clean(name), "/")
	base, rest, _ = strings.Cut(name, "/")
	return source, base, rest
}

func (u *unpacker) add(h *tar.Header, data io.Reader) error {
	source, base, rest := split(h.Name)
	if u.places == nil {
		u.places, u.buf = map[string]string{}, make([]byte, bufferBytes)
	}
	if rest != "" {
		return u.write(path.Join(u.places[source], rest), h, data)
	}
	place := path.Clean(u.destination)
	info, missing := os.Stat(place)
	if !u.exact && h.Typeflag != tar.TypeDir && (strings.HasSuffix(u.destination, "/") || missing == nil && info.IsDir()) {
		place = path.Join(place, base)
	}
	if u.places[source] = place; h.Typeflag == tar.TypeDir && !u.exact {
		return makeFolders(place, u.owner)
	}
	if err := makeFolders(path.Dir(place), u.owner); err != nil {
		return err
	}
	return u.write(place, h, data)
}

func (u *unpacker) write(at string, h *tar.Header, data io.Reader) (err error) {
	info, missing := os.Stat(at)
	isFolder := missing == nil && info.IsDir()
	if isFolder && h.PAXRecords[guest.ImpliedRecord] != "" {
		return nil
	}
	if h.Typeflag != tar.TypeDir || !isFolder {
		if err := unix.Unlink(at); errors.Is(err, unix.EISDIR) {
			return fmt.Errorf("%s is a folder, and a file cannot replace it", at)
		}
	}
	switch h.Typeflag {
	case tar.TypeDir:
		if u.folders = append(u.folders, placed{at + "/", h}); !isFolder {
			err = os.Mkdir(at, 0o755)
		}
		at += "/" // Through a link to it.
	case tar.TypeLink:
		source, _, rest := split(h.Linkname)
		return os.Link(path.Join(u.places[source], rest), at)
	case tar.TypeSymlink:
		err = os.Symlink(h.Linkname, at)
	case tar.TypeReg:
		var f *os.File
		if f, err = os.OpenFile(at, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err == nil {
			_, err = io.CopyBuffer(struct{ io.Writer }{f}, struct{ io.Reader }{data}, u.buf)
			err = errors.Join(err, f.Close())
		}
	default:
		kind := map[byte]uint32{tar.TypeChar: unix.S_IFCHR, tar.TypeBlock: unix.S_IFBLK, tar.TypeFifo: unix.S_IFIFO}[h.Typeflag]
		err = unix.Mknod(at, kind, int(unix.Mkdev(uint32(h.Devmajor), uint32(h.Devminor))))
	}
	if err != nil {
		return err
	}
	return u.describe(at, h)
}

// describe sets the owner first, since that clears setuid bits and capabilities.
func (u *unpacker) describe(at string, h *tar.Header) error {
	uid, gid, mode := h.Uid, h.Gid, uint32(h.Mode)&0o7777
	if u.owner != nil {
		uid, gid = int(u.owner.UID), int(u.owner.GID)
	}
	if u.mode != nil {
		mode = *u.mode
	}
	if u.symbolic != nil {
		mode = filetree.Bits(u.symbolic.Apply(h.FileInfo().Mode()))
	}
	err := os.Lchown(at, uid, gid)
	if h.Typeflag != tar.TypeSymlink {
		err = errors.Join(err, unix.Chmod(at, mode))
	}
	for key, value := range h.PAXRecords {
		if name, ok := strings.CutPrefix(key, xattrRecord); ok {
			_ = unix.Lsetxattr(at, name, []byte(value), 0) // Not every kind of file takes every kind.
		}
	}
	if err = errors.Join(err, setTime(at, h)); err != nil {
		return fmt.Errorf("%s: %w", at, err)
	}
	return nil
}

func setTime(at string, h *tar.Header) error {
	t := unix.Timespec{Sec: h.ModTime.Unix(), Nsec: int64(h.ModTime.Nanosecond())}
	return unix.UtimesNanoAt(unix.AT_FDCWD, at, []unix.Timespec{t, t}, unix.AT_SYMLINK_NOFOLLOW)
}
