package step

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	bufferBytes = 256 << 10

	overlayXattrs = "trusted.overlay."
	opaqueXattr   = overlayXattrs + "opaque"
	redirectXattr = overlayXattrs + "redirect"
)

// archive is a tar archive with all that an image keeps of a file.
type archive struct {
	buffered *bufio.Writer
	out      *tar.Writer
	buf      []byte
	linked   map[[2]uint64]string
}

func newArchive(w io.Writer) *archive {
	buffered := bufio.NewWriterSize(w, bufferBytes)
	return &archive{buffered: buffered, out: tar.NewWriter(buffered), buf: make([]byte, bufferBytes), linked: map[[2]uint64]string{}}
}

func (a *archive) close() error { return errors.Join(a.out.Close(), a.buffered.Flush()) }

// addMatches writes a parcel. Only a pattern with wildcards may match nothing.
func (a *archive) addMatches(patterns []string) error {
	n := 0
	for _, pattern := range patterns {
		pattern = path.Clean("/" + pattern)
		matches, err := filepath.Glob(pattern)
		if _, missing := os.Lstat(pattern); missing == nil {
			matches, err = []string{pattern}, nil
		} else if err == nil && !strings.ContainsAny(pattern, "*?[") {
			err = fmt.Errorf("that stage has no file %s", pattern)
		}
		if err != nil {
			return err
		}
		for _, match := range matches {
			real, err := filepath.EvalSymlinks(match)
			if clear(a.linked); err == nil {
				err = a.addTree(real, fmt.Sprint(n, "/", strings.Replace(path.Base(match), "/", "root", 1)))
			}
			if n++; err != nil {
				return err
			}
		}
	}
	return nil
}

func (a *archive) addTree(file, name string) error { return a.add(file, name, nil, "") }

// addUpper writes an upper folder of overlayfs. Folders that were renamed have their
// contents elsewhere, so those are taken from merged.
func (a *archive) addUpper(dir, merged string) error { return a.add(dir, ".", nil, merged) }

func (a *archive) add(file, name string, records map[string]string, merged string) error {
	var st unix.Stat_t
	if err := unix.Lstat(file, &st); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	h := &tar.Header{
		Name: name, Mode: int64(st.Mode & 0o7777), Uid: int(st.Uid), Gid: int(st.Gid), ModTime: time.Unix(st.Mtim.Unix()),
		Devmajor: int64(unix.Major(st.Rdev)), Devminor: int64(unix.Minor(st.Rdev)), PAXRecords: records, Format: tar.FormatPAX,
	}
	if renamed := a.readXattrs(file, h); renamed && merged != "" {
		return a.add(path.Join(merged, name), name, map[string]string{xattrRecord + opaqueXattr: "y"}, "")
	}
	var err error
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFDIR:
		return a.addFolder(file, h, merged)
	case unix.S_IFREG:
		return a.addFile(file, h, &st)
	case unix.S_IFLNK:
		h.Typeflag = tar.TypeSymlink
		h.Linkname, err = os.Readlink(file)
	case unix.S_IFCHR:
		h.Typeflag = tar.TypeChar
	case unix.S_IFBLK:
		h.Typeflag = tar.TypeBlock
	case unix.S_IFIFO:
		h.Typeflag = tar.TypeFifo
	default:
		return nil // A socket.
	}
	return errors.Join(err, a.out.WriteHeader(h))
}

func (a *archive) readXattrs(file string, h *tar.Header) (renamed bool) {
	n, _ := unix.Llistxattr(file, a.buf[:64<<10])
	for name := range strings.SplitSeq(string(a.buf[:max(0, n)]), "\x00") {
		renamed = renamed || name == redirectXattr
		if name == "" || strings.HasPrefix(name, overlayXattrs) && name != opaqueXattr {
			continue
		}
		if h.PAXRecords == nil {
			h.PAXRecords = map[string]string{}
		}
		if n, err := unix.Lgetxattr(file, name, a.buf[:64<<10]); err == nil {
			h.PAXRecords[xattrRecord+name] = string(a.buf[:n])
		}
	}
	return renamed
}

func (a *archive) addFolder(dir string, h *tar.Header, merged string) error {
	h.Typeflag = tar.TypeDir
	entries, err := os.ReadDir(dir)
	if err = errors.Join(err, a.out.WriteHeader(h)); err != nil {
		return err
	}
	for _, e := range entries {
		if err := a.add(path.Join(dir, e.Name()), path.Join(h.Name, e.Name()), nil, merged); err != nil {
			return err
		}
	}
	return nil
}

func (a *archive) addFile(file string, h *tar.Header, st *unix.Stat_t) error {
	id := [2]uint64{st.Dev, st.Ino}
	if first, seen := a.linked[id]; seen {
		h.Typeflag, h.Linkname = tar.TypeLink, first
		return a.out.WriteHeader(h)
	}
	if st.Nlink > 1 {
		a.linked[id] = h.Name
	}
	f, err := os.Open(file)
	if err != nil {
		return err
	}
	defer f.Close()
	h.Typeflag, h.Size = tar.TypeReg, st.Size
	if err := a.out.WriteHeader(h); err != nil {
		return err
	}
	_, err = io.CopyBuffer(a.out, io.LimitReader(f, st.Size), a.buf)
	return err
}
