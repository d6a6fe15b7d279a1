// Package changes lists how a sandbox's files differ from its template's. It reads only
// the folders that have been written to, so its time follows the change.
package changes

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/filetree"
	"github.com/airlock/airlock/pkg/limits"
)

// Trees are the open top folders of the parts of an overlay.
type Trees struct {
	// Upper has the writes. Root is what they have made of Template.
	Upper, Template, Root *os.File
	// Hidden has patterns, as path.Match takes them, of the paths to leave out.
	Hidden []string
}

// Change is one difference, with a path that is not encoded.
type Change struct {
	Kind airlockv1.Change_Kind
	Path string
}

// batchSize is how many of a folder's names are held at a time.
const batchSize = 4096

// absent stands for a folder that a tree lacks.
const absent = -1

// folder is one path in all three trees.
type folder struct {
	path                  string
	upper, template, root int
	// whole is set where the upper tree does not name all that differs: in a folder that was replaced or renamed.
	whole bool
}

type walk struct {
	Trees
	ctx   context.Context
	yield func(Change) bool
	// pending are the folders above the present one that are listed only if something in them is.
	pending []Change
}

var errStop = errors.New("enough have been listed")

// Walk gives the changes that come after a path, each folder before what is in it, until yield is false.
func (t Trees) Walk(ctx context.Context, after string, yield func(Change) bool) error {
	w := &walk{Trees: t, ctx: ctx, yield: yield}
	top := folder{upper: int(t.Upper.Fd()), template: int(t.Template.Fd()), root: int(t.Root.Fd())}
	if err := w.visit(top, strings.FieldsFunc(after, func(r rune) bool { return r == '/' })); !errors.Is(err, errStop) {
		return err
	}
	return nil
}

// visit takes in listed the rest of the path up to which the changes have been given.
func (w *walk) visit(f folder, listed []string) error {
	last := ""
	if len(listed) > 0 {
		last = listed[0]
		if err := w.compare(f, last, listed); err != nil {
			return err
		}
	}
	for {
		names, err := f.namesAfter(last)
		if err != nil {
			return err
		}
		for _, last = range names {
			if err := w.compare(f, last, nil); err != nil {
				return err
			}
		}
		if len(names) < batchSize {
			return nil
		}
	}
}

// namesAfter gives the next batch of the names that may differ, in order.
func (f folder) namesAfter(last string) (names []string, err error) {
	sources := []int{f.upper}
	if f.whole {
		sources = []int{f.root, f.template}
	}
	for _, fd := range sources {
		if fd == absent {
			continue
		}
		own, err := unix.Openat(fd, ".", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		if err != nil {
			return nil, err
		}
		dir := os.NewFile(uintptr(own), f.path)
		found, err := filetree.FirstNames(dir, last, batchSize)
		dir.Close()
		// A folder that has just been removed is empty.
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		names = append(names, found...)
	}
	slices.Sort(names)
	names = slices.Compact(names)
	return names[:min(len(names), batchSize)], nil
}

func stat(dir int, name string) *unix.Stat_t {
	st := new(unix.Stat_t)
	if dir == absent || unix.Fstatat(dir, name, st, unix.AT_SYMLINK_NOFOLLOW) != nil {
		return nil
	}
	return st
}

func isFolder(st *unix.Stat_t) bool { return st != nil && st.Mode&unix.S_IFMT == unix.S_IFDIR }

// compare lists one entry and what is below it. If listed is set, it starts with the entry, which has been given.
func (w *walk) compare(in folder, name string, listed []string) error {
	at := in.path + "/" + name
	if err := w.ctx.Err(); err != nil || name == "." || name == ".." || w.hides(at) {
		return err
	}
	now, before := stat(in.root, name), stat(in.template, name)
	change := Change{Kind: airlockv1.Change_CHANGED, Path: at}
	switch {
	case now == nil && before == nil:
		return nil
	case now == nil:
		change.Kind = airlockv1.Change_DELETED
	case before == nil:
		change.Kind = airlockv1.Change_ADDED
	}
	above := len(w.pending)
	defer func() { w.pending = w.pending[:min(above, len(w.pending))] }()
	if listed == nil {
		w.pending = append(w.pending, change)
		if !isFolder(now) || w.differs(at, now, before) {
			if err := w.flush(); err != nil {
				return err
			}
		}
	}
	if !isFolder(now) || len(at) >= limits.PathBytes {
		return nil
	}
	return w.descend(in, name, listed[min(1, len(listed)):])
}

// differs reports whether a folder is listed whatever is in it.
func (w *walk) differs(at string, now, before *unix.Stat_t) bool {
	if before == nil {
		return !slices.ContainsFunc(w.Hidden, func(hidden string) bool { return strings.HasPrefix(hidden, at+"/") })
	}
	return now.Mode != before.Mode || now.Uid != before.Uid || now.Gid != before.Gid
}

func (w *walk) hides(at string) bool {
	return slices.ContainsFunc(w.Hidden, func(pattern string) bool {
		matches, _ := path.Match(pattern, at) // The patterns are our own.
		return matches
	})
}

func (w *walk) flush() error {
	for _, change := range w.pending {
		if !w.yield(change) {
			return errStop
		}
	}
	w.pending = w.pending[:0]
	return nil
}

func (w *walk) descend(in folder, name string, listed []string) error {
	f := folder{
		path:     in.path + "/" + name,
		upper:    open(in.upper, name),
		template: open(in.template, name),
		root:     open(in.root, name),
	}
	for _, fd := range []int{f.upper, f.template, f.root} {
		if fd != absent {
			defer unix.Close(fd)
		}
	}
	f.whole = in.whole || marked(f.upper, "trusted.overlay.opaque") || marked(f.upper, "trusted.overlay.redirect")
	return w.visit(f, listed)
}

func open(dir int, name string) int {
	if dir == absent {
		return absent
	}
	fd, err := unix.Openat(dir, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return absent
	}
	return fd
}

func marked(dir int, attribute string) bool {
	_, err := unix.Fgetxattr(dir, attribute, nil)
	return err == nil
}
