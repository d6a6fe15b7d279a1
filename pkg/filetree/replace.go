package filetree

import (
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"time"
)

const (
	scratchPrefix = ".airlock-partial-"
	copyBytes     = 128 << 10
)

// ScratchName is a fresh name for what will be renamed into place.
func ScratchName() string { return scratchPrefix + rand.Text()[:12] }

// IsScratch reports whether a name came from ScratchName.
func IsScratch(name string) bool { return strings.HasPrefix(name, scratchPrefix) }

// Owner is a user and a group.
type Owner struct{ UID, GID int }

// Attributes are what a file has besides its contents.
type Attributes struct {
	Mode fs.FileMode
	// A nil Owner is ourselves, and a zero ModTime is now.
	Owner   *Owner
	ModTime time.Time

	// sparse leaves holes for the zeros.
	sparse bool
}

// ReplaceFile makes name hold all of r. If that fails, what was there stays. It
// never writes into an existing file, nor through a link.
func ReplaceFile(root *os.Root, name string, r io.Reader, attrs Attributes) error {
	return replace(root, name, func(scratch string) error {
		f, err := root.OpenFile(scratch, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		if attrs.sparse {
			err = copyWithHoles(f, r)
		} else {
			_, err = io.Copy(f, r)
		}
		if err == nil {
			err = attrs.Apply(f)
		}
		if err = errors.Join(err, f.Close()); err != nil || attrs.ModTime.IsZero() {
			return err
		}
		return root.Chtimes(scratch, time.Time{}, attrs.ModTime)
	})
}

// Apply sets owner and mode, in that order, since the first clears setuid.
func (a Attributes) Apply(f *os.File) error {
	if a.Owner != nil {
		if err := f.Chown(a.Owner.UID, a.Owner.GID); err != nil {
			return err
		}
	}
	return f.Chmod(a.Mode)
}

func replace(root *os.Root, name string, create func(scratch string) error) error {
	scratch := path.Join(path.Dir(name), ScratchName())
	// Also after success: renaming one link of a file onto another leaves both.
	defer root.Remove(scratch) //nolint:errcheck // It is usually gone.
	if err := create(scratch); err != nil {
		return err
	}
	return root.Rename(scratch, name)
}
