package rootfs

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"path"
	"strconv"
	"time"

	"github.com/airlock/airlock/pkg/guest"
)

// Source is a file or folder of a tree. A link at the end of its path is followed.
type Source struct {
	Tree *Tree
	Path string
	// KeepOwners is unset where all is to be root's.
	KeepOwners bool
	Selection
}

// WriteParcel writes sources as a tar archive, in which the nth is in the folder n.
func WriteParcel(ctx context.Context, w io.Writer, sources []Source) error {
	return writeParcel(newPacker(ctx, w), sources, false)
}

// ParcelDigest covers all that WriteParcel would write but the times, which differ
// between checkouts of the same files.
func ParcelDigest(ctx context.Context, sources []Source) (string, error) {
	h := sha256.New()
	err := writeParcel(newPacker(ctx, h), sources, true)
	return fmt.Sprintf("%x", h.Sum(nil)), err
}

func writeParcel(p *packer, sources []Source, timeless bool) error {
	for n, s := range sources {
		i, err := s.Tree.find(s.Path)
		if err != nil {
			return fmt.Errorf("%q: %w", s.Path, err)
		}
		p.adjust = func(h *tar.Header, i *inode) {
			if i.implied {
				h.PAXRecords[guest.ImpliedRecord] = "y"
			}
			if !s.KeepOwners {
				h.Uid, h.Gid = 0, 0
			}
			if timeless {
				h.ModTime = time.Unix(0, 0)
			}
		}
		name := path.Base(path.Clean("/" + s.Path))
		if name == "/" {
			name = "root"
		}
		// Links between sources would be lost anyway.
		clear(p.linked)
		if err := p.addSelected(s, strconv.Itoa(n), name, i); err != nil {
			return err
		}
	}
	return p.out.Close()
}

type packer struct {
	ctx    context.Context
	out    *tar.Writer
	buf    []byte
	adjust func(*tar.Header, *inode)
	linked map[*inode]string
	// choose is nil where all is packed. pending are the folders that are packed only if something in them is.
	choose  chooser
	pending []*tar.Header
	// written bounds what links and patterns can multiply.
	written int64
}

func newPacker(ctx context.Context, w io.Writer) *packer {
	return &packer{ctx: ctx, out: tar.NewWriter(w), buf: make([]byte, copyBytes), linked: map[*inode]string{}}
}

func (p *packer) add(t *Tree, name string, i *inode) error {
	if err := p.ctx.Err(); err != nil {
		return err
	}
	pack, enter := true, true
	if p.choose != nil {
		pack, enter = p.choose(name)
	}
	above := len(p.pending)
	if pack {
		if err := p.write(t, name, i); err != nil {
			return err
		}
	} else if enter && i.isFolder() {
		p.pending = append(p.pending, p.header(name, i))
	}
	if !enter {
		return nil
	}
	for _, child := range i.names() {
		if err := p.add(t, name+"/"+child, i.children[child].inode); err != nil {
			return err
		}
	}
	p.pending = p.pending[:min(above, len(p.pending))]
	return nil
}

func (p *packer) write(t *Tree, name string, i *inode) error {
	for _, folder := range p.pending {
		if err := p.out.WriteHeader(folder); err != nil {
			return fmt.Errorf("%.200q: %w", folder.Name, err)
		}
	}
	p.pending = nil
	if first, seen := p.linked[i]; seen {
		return p.out.WriteHeader(&tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: first})
	}
	if p.written += i.size; p.written > t.maxBytes {
		return t.errTooLarge()
	}
	if i.shared {
		p.linked[i] = name
	}
	if err := p.out.WriteHeader(p.header(name, i)); err != nil {
		return fmt.Errorf("%.200q: %w", name, err)
	}
	_, err := io.CopyBuffer(p.out, t.content(i), p.buf)
	return err
}

func (p *packer) header(name string, i *inode) *tar.Header {
	h := &tar.Header{
		Typeflag: i.kind, Name: name, Linkname: i.target, Size: i.size, Mode: int64(i.mode), Uid: int(i.uid), Gid: int(i.gid),
		ModTime: i.modTime, Devmajor: int64(i.major), Devminor: int64(i.minor), PAXRecords: map[string]string{}, Format: tar.FormatPAX,
	}
	for xattr, value := range i.xattrs {
		h.PAXRecords[XattrRecord+xattr] = value
	}
	p.adjust(h, i)
	return h
}
