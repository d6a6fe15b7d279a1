// Package filetree moves trees of files as tar archives, with their modes, times
// and links. Unpacking trusts nothing in the archive.
package filetree

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"syscall"
)

// maxSkipped bounds the names that are reported as left out.
const maxSkipped = 100

// ErrChanged means that a file shrank, or was swapped, while it was being read.
var ErrChanged = errors.New("changed while it was being read")

// Source is a file, folder or link to pack.
type Source struct {
	Path string
	// Name is what it is called in the archive. "." packs a folder's contents.
	Name string
	// FollowLink takes what Path points to. Links below it stay links.
	FollowLink bool
}

// NameOf is what a copy of the path is called in the folder that it is copied
// into. It is "." where the path has no name of its own, and so stands for its
// contents.
func NameOf(file string) string {
	if name := path.Base(file); name != "/" && name != ".." && file != "~" && file != "~/" {
		return name
	}
	return "."
}

// Pack writes an archive, and returns the names of the special files that it left out.
func Pack(w io.Writer, src Source) (skipped []string, err error) { return PackSome(w, src, nil) }

// Filter says whether to pack the entry of a name, and for a folder, whether to look into it.
type Filter func(name string) (pack, enter bool)

// PackSome is Pack for what a filter lets through below the top.
func PackSome(w io.Writer, src Source, filter Filter) (skipped []string, err error) {
	stat := os.Lstat
	if src.FollowLink {
		stat = os.Stat
	}
	info, err := stat(src.Path)
	if err != nil {
		return nil, err
	}
	p := &packer{filter: filter, raw: w, out: tar.NewWriter(w), buf: make([]byte, copyBytes), linked: map[inode]string{}}
	if err := p.add(src.Path, src.Name, info); err != nil {
		return nil, err
	}
	return p.skipped, p.out.Close()
}

type inode struct{ device, number uint64 }

type packer struct {
	filter Filter
	// raw is what out writes to.
	raw     io.Writer
	out     *tar.Writer
	buf     []byte
	linked  map[inode]string
	skipped []string
}

func (p *packer) add(file, name string, info fs.FileInfo) (err error) {
	h := &tar.Header{Name: name, Mode: int64(Bits(info.Mode())), ModTime: info.ModTime(), Format: tar.FormatPAX}
	st := info.Sys().(*syscall.Stat_t)
	h.Uid, h.Gid = int(st.Uid), int(st.Gid)
	switch info.Mode().Type() {
	case fs.ModeDir:
		h.Typeflag, h.Name = tar.TypeDir, name+"/"
		if err := p.out.WriteHeader(h); err != nil {
			return err
		}
		return p.addContents(file, name)
	case fs.ModeSymlink:
		h.Typeflag = tar.TypeSymlink
		if h.Linkname, err = os.Readlink(file); err != nil {
			return err
		}
		return p.out.WriteHeader(h)
	case 0:
		id := inode{uint64(st.Dev), st.Ino} //nolint:unconvert // Dev is an int32 on macOS.
		if first, seen := p.linked[id]; seen {
			h.Typeflag, h.Linkname = tar.TypeLink, first
			return p.out.WriteHeader(h)
		}
		if st.Nlink > 1 {
			p.linked[id] = name
		}
		return p.addFile(file, h)
	default:
		p.skipped = note(p.skipped, name)
		return nil
	}
}

func note(skipped []string, name string) []string {
	if len(skipped) == maxSkipped {
		return skipped
	}
	return append(skipped, name)
}

func (p *packer) addContents(dir, name string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, e := range entries {
		file, name := dir+"/"+e.Name(), path.Join(name, e.Name())
		pack, enter := true, true
		if p.filter != nil {
			pack, enter = p.filter(name)
		}
		info, err := e.Info()
		if err == nil && pack {
			err = p.add(file, name, info)
		} else if err == nil && enter && e.IsDir() {
			err = p.addContents(file, name)
		}
		// One that has been removed meanwhile is simply not in the tree.
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

func (p *packer) addFile(file string, h *tar.Header) error {
	// Without blocking, in case it has just become a named pipe.
	f, err := os.OpenFile(file, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return fmt.Errorf("%s %w", file, ErrChanged)
	}
	if runs := runsOf(f, info); runs != nil {
		h.Size = info.Size()
		return p.addSparse(f, h, runs)
	}
	// Files in /proc and /sys misstate their size, so a small file is read first.
	head := p.buf[:0]
	if h.Size = info.Size(); h.Size < copyBytes {
		n, err := io.ReadFull(f, p.buf)
		if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
			return err
		}
		if err == nil {
			return fmt.Errorf("%s %w", file, ErrChanged)
		}
		head, h.Size = p.buf[:n], int64(n)
	}
	h.Typeflag = tar.TypeReg
	if err := p.out.WriteHeader(h); err != nil {
		return err
	}
	if _, err := p.out.Write(head); err != nil {
		return err
	}
	rest := h.Size - int64(len(head))
	n, err := io.CopyBuffer(p.out, io.LimitReader(f, rest), p.buf)
	if err == nil && n < rest {
		err = fmt.Errorf("%s %w", file, ErrChanged)
	}
	return err
}
