package view

import (
	"errors"
	"os"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/sparse"
)

// attributesLife is long, since a view's owner never changes, and the kernel is told when its size does.
const attributesLife = 24 * time.Hour

// fileSystem is a folder that lists nothing, in which each view can be found by its name.
type fileSystem struct {
	fuse.RawFileSystem
	server *server
}

func (v *view) attributes() fuse.Attr {
	attr := fuse.Attr{Ino: v.node, Size: uint64(v.size.Load()), Mode: unix.S_IFREG | 0o444, Nlink: 1, Blksize: sparse.PageSize}
	if v.owner != 0 {
		attr.Mode = unix.S_IFREG | 0o600
		attr.Owner = fuse.Owner{Uid: v.owner, Gid: v.owner}
	}
	return attr
}

// Lookup lets the kernel keep no name, so that it drops a view's pages with its last user.
func (f *fileSystem) Lookup(_ <-chan struct{}, _ *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	v := f.server.named(name)
	if v == nil {
		return fuse.ENOENT
	}
	out.NodeId = v.node
	out.Attr = v.attributes()
	out.SetAttrTimeout(attributesLife)
	return fuse.OK
}

func (f *fileSystem) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	out.SetTimeout(attributesLife)
	if in.NodeId == fuse.FUSE_ROOT_ID {
		out.Attr = fuse.Attr{Ino: in.NodeId, Mode: unix.S_IFDIR | 0o500, Nlink: 2}
		return fuse.OK
	}
	v := f.server.numbered(in.NodeId)
	if v == nil {
		return fuse.ENOENT
	}
	out.Attr = v.attributes()
	return fuse.OK
}

// SetAttr only takes the size that a view has, which QEMU sets when it is told that a disk has grown.
func (f *fileSystem) SetAttr(_ <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	v := f.server.numbered(in.NodeId)
	if v == nil {
		return fuse.ENOENT
	}
	out.Attr = v.attributes()
	out.SetTimeout(attributesLife)
	if size, sized := in.GetSize(); !sized || size != out.Size {
		return fuse.EPERM
	}
	return fuse.OK
}

func (f *fileSystem) OpenDir(<-chan struct{}, *fuse.OpenIn, *fuse.OpenOut) fuse.Status {
	return fuse.OK
}

func (f *fileSystem) ReadDir(<-chan struct{}, *fuse.ReadIn, *fuse.DirEntryList) fuse.Status {
	return fuse.OK
}

func (f *fileSystem) ReadDirPlus(<-chan struct{}, *fuse.ReadIn, *fuse.DirEntryList) fuse.Status {
	return fuse.OK
}

func (f *fileSystem) StatFs(<-chan struct{}, *fuse.InHeader, *fuse.StatfsOut) fuse.Status {
	return fuse.OK
}

// Open has the kernel cache a shared view, so that clones share its pages. A disk's
// pages are in its guest's memory and in the cache of the layer's files already.
func (f *fileSystem) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	v := f.server.numbered(in.NodeId)
	if v == nil {
		return fuse.ENOENT
	}
	out.OpenFlags = fuse.FOPEN_KEEP_CACHE | fuse.FOPEN_NOFLUSH
	if v.owner != 0 {
		out.OpenFlags = fuse.FOPEN_DIRECT_IO | fuse.FOPEN_NOFLUSH
	}
	return fuse.OK
}

// Read, like the others, ignores interrupts: VMMs signal their threads all the time.
func (f *fileSystem) Read(_ <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	v := f.server.numbered(in.NodeId)
	if v == nil {
		return nil, fuse.EIO
	}
	offset := int64(min(in.Offset, uint64(v.size.Load())))
	buf = buf[:min(int64(in.Size), int64(len(buf)), v.size.Load()-offset)]
	v.reads.note(offset)
	status := f.server.do(v, in.Uid, func(l content) error {
		_, err := l.ReadAt(buf, offset)
		return err
	})
	if !status.Ok() {
		// Given a result too, the library would drop the error, and send what an earlier request left in buf.
		return nil, status
	}
	return fuse.ReadResultData(buf), fuse.OK
}

func (f *fileSystem) Write(_ <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	return uint32(len(data)), f.change(&in.InHeader, func(l content) error {
		_, err := l.WriteAt(data, int64(in.Offset))
		return err
	})
}

func (f *fileSystem) Fallocate(_ <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	if in.Mode != unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE {
		return fuse.ENOTSUP
	}
	return f.change(&in.InHeader, func(l content) error { return l.Discard(int64(in.Offset), int64(in.Length)) })
}

func (f *fileSystem) change(in *fuse.InHeader, request func(content) error) fuse.Status {
	v := f.server.numbered(in.NodeId)
	if v == nil {
		return fuse.EIO
	}
	if v.owner == 0 {
		return fuse.EROFS
	}
	return f.server.do(v, in.Uid, request)
}

// Fsync waits for the host's disk only on a drive. Each write is with the host's kernel before it
// is answered, which outlasts any process, and Firecracker syncs while the guest stands still.
func (f *fileSystem) Fsync(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	v := f.server.numbered(in.NodeId)
	if v == nil {
		return fuse.OK
	}
	// Not under the view's lock, for which all views may come to wait.
	for _, file := range v.filesToSync() {
		if err := file.Sync(); err != nil && !errors.Is(err, os.ErrClosed) {
			return statusOf(err)
		}
	}
	return fuse.OK
}
