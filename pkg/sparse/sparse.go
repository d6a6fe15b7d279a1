// Package sparse reads and copies files that are mostly holes, such as disks
// and guest memory, at a cost that follows their data and not their size.
package sparse

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// Extents lists the parts of f that are not holes.
func Extents(f *os.File) ([]Extent, error) {
	var extents []Extent
	for offset := int64(0); ; {
		start, err := f.Seek(offset, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return extents, nil
		}
		if err != nil {
			return nil, err
		}
		if offset, err = f.Seek(start, unix.SEEK_HOLE); err != nil {
			return nil, err
		}
		extents = append(extents, Extent{start, offset - start})
	}
}

// Create makes a new file that is one hole of the given size.
func Create(path string, size int64) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	if err := f.Truncate(size); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// Copy copies a file to a new one, by reflink if it can, and keeps its holes.
func Copy(to, from string) error {
	if _, err := os.Stat(from); err != nil {
		return err
	}
	dst, err := Create(to, 0)
	if err != nil {
		return err
	}
	return errors.Join(CopyInto(dst, from), dst.Close())
}

// CopyInto is Copy for an empty file that is open.
func CopyInto(dst *os.File, from string) error {
	src, err := os.Open(from)
	if err != nil {
		return err
	}
	defer src.Close()
	if unix.IoctlFileClone(int(dst.Fd()), int(src.Fd())) == nil {
		return nil
	}
	info, err := src.Stat()
	if err != nil {
		return err
	}
	extents, err := Extents(src)
	if err = errors.Join(err, dst.Truncate(info.Size())); err != nil {
		return err
	}
	return CopyExtents(dst, src, extents)
}

// CopyExtents copies the given ranges of src to the same places in dst.
func CopyExtents(dst io.WriterAt, src io.ReaderAt, extents []Extent) error {
	buf := make([]byte, 256<<10)
	for _, e := range extents {
		n, err := io.CopyBuffer(io.NewOffsetWriter(dst, e.Offset), io.NewSectionReader(src, e.Offset, e.Length), buf)
		if err != nil {
			return err
		}
		if n != e.Length {
			return fmt.Errorf("copy %d bytes at %d: %w", e.Length, e.Offset, io.ErrUnexpectedEOF)
		}
	}
	return nil
}

// ExactHoles reports whether files in dir tell written pages from unwritten
// ones exactly. Filesystems with large blocks or compression do not.
func ExactHoles(dir string) (bool, error) {
	f, err := os.CreateTemp(dir, "holes")
	if err != nil {
		return false, err
	}
	defer os.Remove(f.Name())
	defer f.Close()
	if err := f.Truncate(4 << 20); err != nil {
		return false, err
	}
	// A page of zeros is the hard case: it must not turn into a hole.
	if _, err := f.WriteAt(make([]byte, PageSize), PageSize); err != nil {
		return false, err
	}
	if err := f.Sync(); err != nil {
		return false, err
	}
	extents, err := Extents(f)
	return slices.Equal(extents, []Extent{{PageSize, PageSize}}), err
}
