package files

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/filetree"
)

// parentOf leaves ".." to the kernel, which knows about links.
func parentOf(file string) string {
	dir, _ := path.Split(strings.TrimRight(file, "/"))
	return cmp.Or(dir, "/")
}

// makeFolders gives those that it makes to owner.
func makeFolders(dir string, owner *filetree.Owner) error { return makeFolder(dir, owner, 0o755) }

func makeFolder(dir string, owner *filetree.Owner, mode fs.FileMode) error {
	info, err := os.Stat(dir)
	if errors.Is(err, fs.ErrNotExist) {
		if err := makeFolders(parentOf(dir), owner); err != nil {
			return err
		}
		if err = os.Mkdir(dir, mode.Perm()); err == nil {
			return errors.Join(os.Chown(dir, owner.UID, owner.GID), os.Chmod(dir, mode))
		}
		if errors.Is(err, fs.ErrExist) { // Another call has just made it.
			info, err = os.Stat(dir)
		}
	}
	if err == nil && !info.IsDir() {
		return syscall.ENOTDIR
	}
	return err
}

// MakeFolder implements airlockv1.FileServiceServer.
func (s *Service) MakeFolder(_ context.Context, req *airlockv1.MakeFolderRequest) (*airlockv1.FileInfo, error) {
	t, err := resolve(req)
	if err != nil {
		return nil, err
	}
	mode, err := parseMode(req.Mode, 0o755)
	if err == nil {
		err = makeFolder(t.path, t.owner(), mode)
	}
	if err != nil {
		return nil, explain(t.path, err)
	}
	return stat(t.path, true)
}

// entryOf is the folder entry that a path names. "/" and "x/.." name none, and a
// slash at the end must not make a link stand for its target.
func entryOf(file string) (string, error) {
	entry := strings.TrimRight(file, "/")
	if _, name := path.Split(entry); name == "" || name == "." || name == ".." {
		return "", apierr.Invalid.New("%q cannot be moved or removed; name the file or folder itself", file)
	}
	return entry, nil
}

// RemoveFile implements airlockv1.FileServiceServer.
func (s *Service) RemoveFile(_ context.Context, req *airlockv1.RemoveFileRequest) (*emptypb.Empty, error) {
	t, err := resolve(req)
	if err != nil {
		return nil, err
	}
	entry, err := entryOf(t.path)
	if err != nil {
		return nil, err
	}
	switch err = os.Remove(entry); {
	case errors.Is(err, syscall.ENOTEMPTY) && req.Recursive:
		err = apierr.Partly(explain(entry, os.RemoveAll(entry)))
	case errors.Is(err, syscall.ENOTEMPTY):
		err = apierr.FileExists.New("the folder %q is not empty; set recursive to remove all that is in it", entry)
	case errors.Is(err, fs.ErrNotExist) && req.AllowMissing:
		err = nil
	}
	return &emptypb.Empty{}, explain(entry, err)
}

// MoveFile implements airlockv1.FileServiceServer.
func (s *Service) MoveFile(_ context.Context, req *airlockv1.MoveFileRequest) (*airlockv1.FileInfo, error) {
	t, err := resolve(req)
	if err != nil {
		return nil, err
	}
	from, err := entryOf(t.path)
	if err != nil {
		return nil, err
	}
	to, err := t.account.Resolve(req.Destination)
	if err == nil {
		to, err = entryOf(to)
	}
	if err == nil {
		_, err = stat(from, false)
	}
	if err != nil {
		return nil, err
	}
	flags := uint(unix.RENAME_NOREPLACE)
	if req.Overwrite {
		flags = 0
	}
	rename := func(from string) error { return unix.Renameat2(unix.AT_FDCWD, from, unix.AT_FDCWD, to, flags) }
	if err = makeFolders(parentOf(to), t.owner()); err == nil {
		if err = rename(from); errors.Is(err, syscall.EXDEV) {
			err = moveAcross(from, parentOf(to), rename)
		}
	}
	if errors.Is(err, syscall.EEXIST) && !req.Overwrite {
		return nil, apierr.FileExists.New("%q exists; set overwrite to replace it", to)
	}
	if err != nil {
		return nil, explain(to, err)
	}
	return stat(to, false)
}

// moveAcross copies to another filesystem, and removes the source only once the
// copy is whole and in its place.
func moveAcross(from, dir string, rename func(from string) error) error {
	// The kernel does not check this once it has seen two filesystems.
	source, err1 := filepath.EvalSymlinks(parentOf(from))
	target, err2 := filepath.EvalSymlinks(dir)
	if err := cmp.Or(err1, err2); err != nil {
		return err
	}
	if strings.HasPrefix(target+"/", path.Join(source, path.Base(from))+"/") {
		return apierr.Invalid.New("%q cannot be moved into itself", from)
	}
	name := filetree.ScratchName()
	defer os.RemoveAll(dir + name)
	r, w := io.Pipe()
	defer r.Close()
	go func() {
		var err error
		defer func() { w.CloseWithError(err) }()
		defer daemon.Recover(context.Background(), "pack files to move", &err)
		skipped, err := filetree.Pack(w, filetree.Source{Path: from, Name: name})
		if len(skipped) > 0 {
			err = apierr.FileRefused.New("%q holds devices, sockets or named pipes, which cannot move to another filesystem", from)
		}
	}()
	if _, err := filetree.Unpack(r, filetree.Target{Dir: dir, Trusted: true}); err != nil {
		return err
	}
	if err := rename(dir + name); err != nil {
		return err
	}
	return apierr.Partly(explain(from, os.RemoveAll(from)))
}
