package files

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/filetree"
	"github.com/airlock/airlock/pkg/rawtext"
)

const (
	maxWatches = 64
	readBytes  = 16 << 10
)

var eventTypes = []struct {
	mask uint32
	kind airlockv1.FileEvent_Type
}{
	{unix.IN_CREATE | unix.IN_MOVED_TO, airlockv1.FileEvent_CREATED},
	{unix.IN_MODIFY, airlockv1.FileEvent_MODIFIED},
	{unix.IN_DELETE | unix.IN_DELETE_SELF | unix.IN_UNMOUNT, airlockv1.FileEvent_REMOVED},
	{unix.IN_MOVED_FROM | unix.IN_MOVE_SELF, airlockv1.FileEvent_MOVED},
	{unix.IN_ATTRIB, airlockv1.FileEvent_ATTRIBUTES},
}

const watchMask = unix.IN_CREATE | unix.IN_MOVED_TO | unix.IN_MODIFY | unix.IN_DELETE | unix.IN_DELETE_SELF |
	unix.IN_MOVED_FROM | unix.IN_MOVE_SELF | unix.IN_ATTRIB | unix.IN_ONLYDIR | unix.IN_EXCL_UNLINK

// watcher uses inotify directly: fsnotify has no recursion, and keeps the old
// paths of folders below one that is renamed.
type watcher struct {
	// fd is that of inotify.
	fd      int
	inotify *os.File
	// path is what was asked for, and top the folder that is watched for it.
	path, top string
	// only is the one name of interest, when a file is watched through its folder.
	// A watch on the file itself would be lost with its first replacement.
	only      string
	recursive bool
	folders   map[int32]string
	// above watches the top's parent for the top's name. The top's own watch says
	// nothing of its removal while any process is still in it.
	above   int32
	topName string
	emit    func(*airlockv1.FileEvent) error
	// count is that of the sandbox's watches.
	count *atomic.Int32
}

// WatchFiles implements airlockv1.FileServiceServer.
func (s *Service) WatchFiles(req *airlockv1.WatchFilesRequest, stream grpc.ServerStreamingServer[airlockv1.FileEvent]) error {
	w, err := s.startWatch(req, req.Recursive, stream.Send)
	if err != nil {
		return err
	}
	defer w.close()
	defer context.AfterFunc(stream.Context(), func() { _ = w.inotify.SetReadDeadline(time.Now()) })()

	err = stream.Send(w.started())
	for buf := make([]byte, readBytes); err == nil; {
		var n int
		if n, err = w.inotify.Read(buf); err == nil {
			err = w.handleAll(buf[:n])
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return explain(w.path, err)
}

// startWatch calls emit only from handleAll.
func (s *Service) startWatch(req request, recursive bool, emit func(*airlockv1.FileEvent) error) (*watcher, error) {
	t, err := resolve(req)
	if err != nil {
		return nil, err
	}
	info, err := os.Stat(t.path)
	if err != nil {
		return nil, explain(t.path, err)
	}
	w := &watcher{path: t.path, top: t.path, recursive: recursive, folders: map[int32]string{}, emit: emit}
	if !info.IsDir() {
		file, err := followLinks(t.path)
		if err != nil {
			return nil, explain(t.path, err)
		}
		w.top, w.only, w.recursive = parentOf(file), path.Base(file), false
	}
	if w.fd, err = unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK); err != nil {
		return nil, explain(t.path, err)
	}
	w.inotify, w.count = os.NewFile(uintptr(w.fd), "inotify"), &s.watches
	if s.watches.Add(1) > maxWatches {
		w.close()
		return nil, apierr.LimitReached.New(
			"the sandbox has %d watches; end one, or watch a folder above them recursively", maxWatches)
	}
	if err := cmp.Or(w.add(w.top, false), w.addAbove()); err != nil {
		w.close()
		return nil, explain(t.path, err)
	}
	return w, nil
}

func (w *watcher) close() {
	w.inotify.Close()
	w.count.Add(-1)
}

func (w *watcher) started() *airlockv1.FileEvent {
	return &airlockv1.FileEvent{Type: airlockv1.FileEvent_STARTED, Path: rawtext.Encode(w.path), Folder: w.only == ""}
}

// add watches a folder. Of a new one it announces the contents, which may have
// come before the watch did.
func (w *watcher) add(dir string, announce bool) error {
	mask := uint32(watchMask)
	if dir != w.top {
		mask |= unix.IN_DONT_FOLLOW
	}
	id, err := unix.InotifyAddWatch(w.fd, dir, mask)
	switch {
	case errors.Is(err, unix.ENOSPC):
		return apierr.LimitReached.New("too many folders are watched; watch a smaller tree, or raise the guest's fs.inotify.max_user_watches")
	case dir != w.top && (errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR)):
		return nil // It is gone already.
	case err != nil:
		return err
	}
	if w.folders[int32(id)] = dir; !w.recursive {
		return nil
	}
	entries, _ := os.ReadDir(dir) // Likewise.
	for _, e := range entries {
		if announce && !filetree.IsScratch(e.Name()) {
			err = w.emit(&airlockv1.FileEvent{
				Type: airlockv1.FileEvent_CREATED, Path: rawtext.Encode(join(dir, e.Name())),
				Folder: e.IsDir(), Whole: true,
			})
		}
		if err == nil && e.IsDir() {
			err = w.add(join(dir, e.Name()), announce)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (w *watcher) addAbove() error {
	top, err := filepath.EvalSymlinks(w.top)
	if err != nil || top == "/" {
		return err
	}
	id, err := unix.InotifyAddWatch(w.fd, path.Dir(top), unix.IN_DELETE)
	w.above, w.topName = int32(id), path.Base(top)
	return err
}

func (w *watcher) drop(dir string) {
	for id, folder := range w.folders {
		if folder == dir || strings.HasPrefix(folder, dir+"/") {
			_, _ = unix.InotifyRmWatch(w.fd, uint32(id))
			delete(w.folders, id)
		}
	}
}

// handleAll takes whole events, as the kernel gives them.
func (w *watcher) handleAll(data []byte) error {
	for len(data) > 0 {
		var e unix.InotifyEvent
		head, err := binary.Decode(data, binary.NativeEndian, &e)
		if err != nil {
			return err
		}
		end := head + int(e.Len)
		if err := w.handle(e.Wd, e.Mask, string(bytes.TrimRight(data[head:end], "\x00"))); err != nil {
			return err
		}
		data = data[end:]
	}
	return nil
}

// handle returns io.EOF when the watch is over.
func (w *watcher) handle(id int32, mask uint32, name string) error {
	if mask&unix.IN_Q_OVERFLOW != 0 {
		// Folders may have come unseen.
		return errors.Join(w.add(w.top, false), w.send(airlockv1.FileEvent_OVERFLOW, w.top, true))
	}
	if id == w.above && name == w.topName {
		return cmp.Or(w.send(airlockv1.FileEvent_REMOVED, w.top, true), io.EOF)
	}
	dir, known := w.folders[id]
	if mask&unix.IN_IGNORED != 0 {
		delete(w.folders, id)
	}
	// What happens to a folder below the top is also told by the one above it.
	if !known || name == "" && dir != w.top || filetree.IsScratch(name) || name != "" && w.only != "" && name != w.only {
		return nil
	}
	file, isFolder := dir, true
	if name != "" {
		file, isFolder = join(dir, name), mask&unix.IN_ISDIR != 0
	}
	for _, t := range eventTypes {
		if mask&t.mask != 0 {
			event := &airlockv1.FileEvent{Type: t.kind, Path: rawtext.Encode(file), Folder: isFolder}
			event.Whole = mask&unix.IN_MOVED_TO != 0
			if err := w.emit(event); err != nil {
				return err
			}
		}
	}
	switch {
	case mask&(unix.IN_DELETE_SELF|unix.IN_MOVE_SELF|unix.IN_UNMOUNT) != 0:
		return io.EOF
	case w.recursive && isFolder && mask&unix.IN_MOVED_FROM != 0:
		w.drop(file)
	case w.recursive && isFolder && mask&(unix.IN_CREATE|unix.IN_MOVED_TO) != 0:
		return w.add(file, true)
	}
	return nil
}

func (w *watcher) send(kind airlockv1.FileEvent_Type, file string, isFolder bool) error {
	return w.emit(&airlockv1.FileEvent{Type: kind, Path: rawtext.Encode(file), Folder: isFolder})
}
