// Package rootfs builds filesystems from tar archives that it does not trust. Names
// and links exist only in memory, and contents in one nameless file, so nothing in
// an archive can reach the host's own files.
package rootfs

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/airlock/airlock/pkg/limits"
)

const (
	// MaxEntries bounds the entries of all the archives of one tree.
	MaxEntries = 2_000_000
	// maxNameBytes bounds their names, links and attributes together, which are held in memory.
	maxNameBytes = 256 << 20
	maxLinks     = 40
	copyBytes    = 1 << 20
)

// Tree is a filesystem in the making.
type Tree struct {
	root  *node
	spool *os.File
	out   *bufio.Writer
	// layer counts the archives so far.
	layer int32

	maxBytes, spooled, unpacked, entries, nameBytes int64
}

// node is a name in a folder. Hard links share their inode.
type node struct {
	*inode
	// layer is the last that made it, or anything below it.
	layer int32
}

type inode struct {
	kind byte
	// shared is set once it has a second name.
	shared bool
	// implied is a folder that no entry has described.
	implied                bool
	mode                   uint16
	uid, gid, major, minor uint32
	modTime                time.Time
	offset, size           int64
	target                 string
	xattrs                 map[string]string
	children               map[string]*node
}

// Scratch makes a file in dir that is gone once it is closed.
func Scratch(dir string) (*os.File, error) {
	f, err := os.CreateTemp(dir, "scratch-")
	if err == nil {
		err = os.Remove(f.Name())
	}
	return f, err
}

// New makes an empty tree that takes up to maxBytes of unpacked archives, in dir.
func New(dir string, maxBytes int64) (*Tree, error) {
	spool, err := Scratch(dir)
	return &Tree{root: &node{inode: newFolder()}, spool: spool, out: bufio.NewWriterSize(spool, copyBytes), maxBytes: maxBytes}, err
}

// Cost is how much of its limit it has used. Each entry counts for its share of MaxEntries,
// so that trees which share one limit are bounded in memory too.
func (t *Tree) Cost() int64 {
	return max(t.unpacked, t.spooled, t.maxBytes/MaxEntries*t.entries, t.maxBytes/maxNameBytes*t.nameBytes)
}

// Close frees its space.
func (t *Tree) Close() error { return t.spool.Close() }

func newFolder() *inode {
	return &inode{kind: tar.TypeDir, implied: true, mode: 0o755, modTime: time.Unix(0, 0), children: map[string]*node{}}
}

func (i *inode) isFolder() bool { return i.kind == tar.TypeDir }

func (i *inode) names() []string { return slices.Sorted(maps.Keys(i.children)) }

func (t *Tree) content(i *inode) *io.SectionReader {
	return io.NewSectionReader(t.spool, i.offset, i.size)
}

// count bounds the memory that a tree takes.
func (t *Tree) count(nameBytes int) error {
	if t.entries++; t.entries > MaxEntries {
		return fmt.Errorf("it has over %d files", MaxEntries)
	}
	if t.nameBytes += int64(nameBytes); t.nameBytes > maxNameBytes {
		return fmt.Errorf("its files' names and attributes take over %d MiB", maxNameBytes>>20)
	}
	return nil
}

var errNotFolder = errors.New("it lies below something that is not a folder")

// walk follows a path and its links as a chroot would, and returns the nodes from the
// root to its end. With create, it makes the folders that are missing.
func (t *Tree) walk(name string, create bool) (trail []*node, pathBytes int, err error) {
	trail, lengths := []*node{t.root}, []int{0}
	for links, rest := 0, name; rest != ""; {
		var part string
		part, rest, _ = strings.Cut(rest, "/")
		here := trail[len(trail)-1]
		if !here.isFolder() {
			return nil, 0, errNotFolder
		}
		if part == ".." && len(trail) > 1 {
			trail, lengths = trail[:len(trail)-1], lengths[:len(lengths)-1]
		}
		if part == "" || part == "." || part == ".." {
			continue
		}
		next, length := here.children[part], lengths[len(lengths)-1]+1+len(part)
		if next == nil && !create {
			return nil, 0, fs.ErrNotExist
		}
		if next == nil {
			if err := errors.Join(checkName(part, length), t.count(len(part))); err != nil {
				return nil, 0, err
			}
			next = &node{newFolder(), t.layer}
			here.children[strings.Clone(part)] = next
		}
		if next.kind != tar.TypeSymlink {
			trail, lengths = append(trail, next), append(lengths, length)
			continue
		}
		if links++; links > maxLinks {
			return nil, 0, errors.New("its path has too many links")
		}
		if rest = strings.TrimSuffix(next.target+"/"+rest, "/"); path.IsAbs(next.target) {
			trail, lengths = trail[:1], lengths[:1]
		}
	}
	return trail, lengths[len(lengths)-1], nil
}

func checkName(name string, pathBytes int) error {
	if len(name) > 255 || pathBytes > limits.PathBytes {
		return errors.New("its name is longer than Linux allows")
	}
	return nil
}

// find follows a link at the end of the path too.
func (t *Tree) find(name string) (*inode, error) {
	trail, _, err := t.walk(name, false)
	if err != nil {
		return nil, err
	}
	return trail[len(trail)-1].inode, nil
}

// Open reads a regular file.
func (t *Tree) Open(name string) (*io.SectionReader, error) {
	i, err := t.find(name)
	if err == nil && i.kind != tar.TypeReg {
		err = errors.New("it is not a file")
	}
	if err != nil {
		return nil, fmt.Errorf("%q: %w", name, err)
	}
	return t.content(i), nil
}

// Glob lists the paths that match a pattern of path.Match, in order. They may take up to maxBytes.
func (t *Tree) Glob(ctx context.Context, pattern string, maxBytes int) ([]string, error) {
	matches := []string{"/"}
	for part := range strings.SplitSeq(path.Clean("/" + pattern)[1:], "/") {
		if _, err := path.Match(part, ""); err != nil {
			return nil, fmt.Errorf("%q: %w", pattern, err)
		}
		var next []string
		size := 0
		for _, dir := range matches {
			if err := ctx.Err(); err != nil {
				return nil, err
			}
			i, err := t.find(dir)
			if err != nil {
				continue
			}
			names := []string{part}
			if part != "" && i.children[part] == nil {
				names = slices.DeleteFunc(i.names(), func(name string) bool { ok, _ := path.Match(part, name); return !ok })
			}
			for _, name := range names {
				next = append(next, path.Join(dir, name))
				if size += len(next[len(next)-1]); size > maxBytes {
					return nil, fmt.Errorf("%q matches too many files; name their folder instead", pattern)
				}
			}
		}
		matches = next
	}
	return matches, nil
}
