package rootfs

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"path"
	"strings"

	"github.com/docker/go-units"

	"github.com/airlock/airlock/pkg/limits"
)

// Dialect is how an archive says that something has been removed.
type Dialect int

const (
	// Plain archives only add.
	Plain Dialect = iota
	// Image layers have ".wh." entries, which take effect and are gone.
	Image
	// Overlay archives are upper folders of overlayfs. Their whiteouts stay, to hide
	// what is on another disk.
	Overlay
)

const (
	whiteoutPrefix = ".wh."
	opaqueEntry    = ".wh..wh..opq"

	// XattrRecord is followed by an attribute's name, among an entry's PAX records.
	XattrRecord = "SCHILY.xattr."
	// OverlayXattrs begins the names of overlayfs's own attributes.
	OverlayXattrs = "trusted.overlay."
	// OpaqueXattr marks a folder that hides those below it.
	OpaqueXattr = OverlayXattrs + "opaque"

	// Past these, the disk's writer cannot store a file's attributes faithfully.
	maxXattrs     = 12
	maxXattrBytes = 3500
)

// Apply lays an archive, which may be compressed, over the tree. It reads all of r.
func (t *Tree) Apply(ctx context.Context, r io.Reader, dialect Dialect) error {
	plain, err := decompress(r)
	if err != nil {
		return err
	}
	defer plain.Close()
	t.layer++
	counted := &meter{ctx: ctx, r: plain, tree: t}
	for archive := tar.NewReader(counted); ; {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if errors.Is(err, tar.ErrHeader) {
			err = errors.New("it is not a tar archive, or is damaged")
		}
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return err
		}
		if err := t.add(ctx, h, archive, dialect); err != nil {
			return fmt.Errorf("%.200q: %w", h.Name, err)
		}
	}
	// Checksums come at the very end.
	if _, err := io.Copy(io.Discard, counted); err != nil {
		return err
	}
	return t.out.Flush()
}

// meter stops a decompression bomb, wherever in the archive its bytes are.
type meter struct {
	ctx  context.Context
	r    io.Reader
	tree *Tree
}

func (m *meter) Read(p []byte) (int, error) {
	if err := m.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := m.r.Read(p)
	if m.tree.unpacked += int64(n); m.tree.unpacked > m.tree.maxBytes {
		return 0, m.tree.errTooLarge()
	}
	return n, err
}

func (t *Tree) errTooLarge() error {
	return fmt.Errorf("it unpacks to over %s, which is the operator's AIRLOCK_TEMPLATE_MAX_SIZE", units.BytesSize(float64(t.maxBytes)))
}

func (t *Tree) add(ctx context.Context, h *tar.Header, data io.Reader, dialect Dialect) error {
	if h.Typeflag == tar.TypeXGlobalHeader {
		return nil
	}
	if len(h.Name) > limits.PathBytes+2 || len(h.Linkname) > limits.PathBytes {
		return errors.New("its name or link is longer than Linux allows")
	}
	dir, name := path.Split(path.Clean("/" + h.Name))
	if err := t.count(len(name) + len(h.Linkname)); err != nil {
		return err
	}
	if dialect == Image && strings.Contains(dir, "/"+whiteoutPrefix) {
		return nil // AUFS kept its own books there.
	}
	if dialect == Image && strings.HasPrefix(name, whiteoutPrefix) {
		t.whiteOut(dir, name)
		return nil
	}
	i, err := t.inodeOf(ctx, h, data, dialect)
	if i == nil {
		return err
	}
	if name == "" {
		if !i.isFolder() {
			return errors.New("the root must be a folder")
		}
		i.children, t.root.inode = t.root.children, i
		return nil
	}
	trail, dirBytes, err := t.walk(dir, true)
	if err != nil {
		return err
	}
	parent := trail[len(trail)-1]
	if !parent.isFolder() {
		return errNotFolder
	}
	for _, n := range trail {
		n.layer = t.layer
	}
	if old := parent.children[name]; old != nil && i.isFolder() {
		merge(i, old.inode, dialect)
	}
	parent.children[strings.Clone(name)] = &node{i, t.layer}
	return checkName(name, dirBytes+1+len(name))
}

// merge lets a folder take the place of what had its name.
func merge(folder, old *inode, dialect Dialect) {
	if old.isFolder() && folder.xattrs[OpaqueXattr] == "" {
		folder.children = old.children
	}
	if dialect == Overlay && (!old.isFolder() || old.xattrs[OpaqueXattr] != "") {
		folder.setXattr(OpaqueXattr, "y")
	}
}

func (i *inode) setXattr(name, value string) {
	if i.xattrs == nil {
		i.xattrs = map[string]string{}
	}
	i.xattrs[strings.Clone(name)] = strings.Clone(value)
}

func (t *Tree) whiteOut(dir, name string) {
	trail, _, err := t.walk(dir, name == opaqueEntry)
	if err != nil {
		return // There is nothing to remove.
	}
	folder := trail[len(trail)-1].inode
	if name != opaqueEntry {
		t.removeLower(folder, strings.TrimPrefix(name, whiteoutPrefix))
		return
	}
	for child := range folder.children {
		t.removeLower(folder, child)
	}
}

// removeLower spares what the present layer has put there, in whatever order.
func (t *Tree) removeLower(folder *inode, name string) {
	n := folder.children[name]
	if n == nil || n.layer < t.layer {
		delete(folder.children, name)
		return
	}
	for child := range n.children {
		t.removeLower(n.inode, child)
	}
}

// inodeOf returns nil for an entry that is to be left out.
func (t *Tree) inodeOf(ctx context.Context, h *tar.Header, data io.Reader, dialect Dialect) (*inode, error) {
	if h.Typeflag == tar.TypeLink {
		return t.linkTarget(h.Linkname)
	}
	if uint64(h.Uid) >= math.MaxUint32 || uint64(h.Gid) >= math.MaxUint32 {
		return nil, errors.New("its owner is out of range")
	}
	i := &inode{kind: h.Typeflag, mode: uint16(h.Mode & 0o7777), uid: uint32(h.Uid), gid: uint32(h.Gid), modTime: h.ModTime}
	if err := t.takeXattrs(i, h, dialect); err != nil {
		return nil, err
	}
	switch h.Typeflag {
	case tar.TypeDir:
		i.children = map[string]*node{}
	case tar.TypeSymlink:
		if i.target = strings.Clone(h.Linkname); i.target == "" {
			return nil, errors.New("it is a link to nothing")
		}
	case tar.TypeChar, tar.TypeBlock:
		if i.major, i.minor = uint32(h.Devmajor&0xfff), uint32(h.Devminor&0xfffff); i.isWhiteout() && dialect != Overlay {
			return nil, nil
		}
	case tar.TypeFifo:
	case tar.TypeReg, tar.TypeCont, tar.TypeGNUSparse:
		i.kind, i.offset, i.size = tar.TypeReg, t.spooled, h.Size
		// Holes take no room in an archive.
		if h.Size > t.maxBytes-t.spooled {
			return nil, t.errTooLarge()
		}
		t.spooled += h.Size
		for left := h.Size; left > 0; left -= copyBytes {
			if _, err := io.CopyN(spooler{t}, data, min(left, copyBytes)); err != nil || ctx.Err() != nil {
				return nil, errors.Join(err, ctx.Err())
			}
		}
	default:
		return nil, fmt.Errorf("its type %q is unknown", h.Typeflag)
	}
	return i, nil
}

// spooler reads straight into the buffer, so that small files cost no allocation.
type spooler struct{ *Tree }

func (w spooler) Write(p []byte) (int, error) { return w.out.Write(p) }

func (w spooler) ReadFrom(r io.Reader) (total int64, err error) {
	for err == nil {
		if w.out.Available() == 0 {
			if err := w.out.Flush(); err != nil {
				return total, err
			}
		}
		var n int
		free := w.out.AvailableBuffer()
		n, err = r.Read(free[:cap(free)])
		_, _ = w.out.Write(free[:n]) // It fits, and Flush reports an earlier failure.
		total += int64(n)
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return total, err
}

func (i *inode) isWhiteout() bool { return i.kind == tar.TypeChar && i.major == 0 && i.minor == 0 }

func (t *Tree) linkTarget(target string) (*inode, error) {
	dir, name := path.Split(path.Clean("/" + target))
	folder, err := t.find(dir)
	if err == nil && folder.children[name] == nil {
		err = fs.ErrNotExist
	}
	if err != nil || folder.children[name].isFolder() {
		return nil, fmt.Errorf("it is a hard link to %.200q, which is not a file of the image", target)
	}
	folder.children[name].shared = true
	return folder.children[name].inode, nil
}

func (t *Tree) takeXattrs(i *inode, h *tar.Header, dialect Dialect) error {
	size := 0
	for key, value := range h.PAXRecords {
		name, ok := strings.CutPrefix(key, XattrRecord)
		space, _, _ := strings.Cut(name, ".")
		switch {
		case !ok, space != "user" && space != "trusted" && space != "security" && !isACL(name): // Those of other systems.
		case strings.HasPrefix(name, OverlayXattrs) && (dialect != Overlay || name != OpaqueXattr):
		case len(name) > 255:
			return errors.New("an extended attribute's name is longer than Linux allows")
		default:
			size += len(name) + len(value)
			i.setXattr(name, value)
		}
	}
	if t.nameBytes += int64(size + 128*len(i.xattrs)); len(i.xattrs) > maxXattrs || size > maxXattrBytes {
		return fmt.Errorf("it has over %d extended attributes, or over %d bytes of them", maxXattrs, maxXattrBytes)
	}
	return nil
}
