// Package files serves the sandbox's files.
package files

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/filetree"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/services/agent/internal/account"
	"github.com/airlock/airlock/services/agent/internal/changes"
)

// Service implements airlockv1.FileServiceServer.
type Service struct {
	airlockv1.UnimplementedFileServiceServer
	Trees   changes.Trees
	watches atomic.Int32
	// watchers has a *polledWatch for each id, and heldBytes is the size of their events.
	watchers  sync.Map
	heldBytes atomic.Int64
}

type request interface {
	GetPath() string
	GetUser() string
}

// target is a request's path made absolute, and its user.
type target struct {
	path    string
	account account.Account
}

func resolve(req request) (t target, err error) {
	if req.GetPath() == "" {
		return t, apierr.Invalid.New("path: value is required")
	}
	if t.account, err = account.Lookup(req.GetUser()); err == nil {
		t.path, err = t.account.Resolve(req.GetPath())
	}
	return t, err
}

func (t target) owner() *filetree.Owner {
	return &filetree.Owner{UID: int(t.account.UID), GID: int(t.account.GID)}
}

func parseMode(text string, unset fs.FileMode) (fs.FileMode, error) {
	if text == "" {
		return unset, nil
	}
	bits, err := strconv.ParseUint(strings.TrimPrefix(text, "0o"), 8, 12)
	if err != nil {
		return 0, apierr.Invalid.New("mode: %q is not an octal mode such as 0644", text)
	}
	return filetree.Mode(uint32(bits)), nil
}

func describe(file string, info fs.FileInfo) *airlockv1.FileInfo {
	st := info.Sys().(*syscall.Stat_t)
	d := &airlockv1.FileInfo{
		Name: rawtext.Encode(path.Base(file)), Path: rawtext.Encode(file), Type: airlockv1.FileInfo_SPECIAL,
		SizeBytes: info.Size(), Mode: fmt.Sprintf("%04o", filetree.Bits(info.Mode())), Uid: st.Uid, Gid: st.Gid,
	}
	// Some filesystems hold times that a Timestamp cannot.
	if t := timestamppb.New(info.ModTime()); t.IsValid() {
		d.ModifyTime = t
	}
	switch info.Mode().Type() {
	case 0:
		d.Type = airlockv1.FileInfo_FILE
	case fs.ModeDir:
		d.Type = airlockv1.FileInfo_FOLDER
	case fs.ModeSymlink:
		to, _ := os.Readlink(file) // It may be gone already.
		d.Type, d.LinkTarget = airlockv1.FileInfo_LINK, rawtext.Encode(to)
	}
	return d
}

func stat(file string, followLink bool) (*airlockv1.FileInfo, error) {
	look := os.Lstat
	if followLink {
		look = os.Stat
	}
	info, err := look(file)
	if err != nil {
		return nil, explain(file, err)
	}
	return describe(file, info), nil
}

// StatFile implements airlockv1.FileServiceServer.
func (s *Service) StatFile(_ context.Context, req *airlockv1.StatFileRequest) (*airlockv1.FileInfo, error) {
	t, err := resolve(req)
	if err != nil {
		return nil, err
	}
	info, err := stat(t.path, req.FollowLink)
	if err == nil && req.Detailed {
		detailer{}.add(t.path, info)
	}
	return info, err
}

var errnoKinds = map[syscall.Errno]apierr.Kind{
	syscall.ENOENT: apierr.NoFile, syscall.EEXIST: apierr.FileExists, syscall.ENOTEMPTY: apierr.FileExists,
	syscall.ENOSPC: apierr.DiskFull, syscall.EDQUOT: apierr.DiskFull, syscall.EFBIG: apierr.TooLarge,
	syscall.EACCES: apierr.FileRefused, syscall.EPERM: apierr.FileRefused, syscall.EROFS: apierr.FileRefused,
	syscall.EBUSY: apierr.FileRefused, syscall.ETXTBSY: apierr.FileRefused,
	syscall.EISDIR: apierr.Invalid, syscall.ENOTDIR: apierr.Invalid, syscall.ELOOP: apierr.Invalid,
	syscall.ENAMETOOLONG: apierr.Invalid, syscall.EINVAL: apierr.Invalid, syscall.ENXIO: apierr.Invalid,
	syscall.EMFILE: apierr.LimitReached, syscall.ENOMEM: apierr.LimitReached,
}

// explain turns a failure on a file into the API's words.
func explain(file string, err error) error {
	if carried, ok := errors.AsType[interface {
		error
		GRPCStatus() *status.Status
	}](err); ok {
		return carried
	}
	errno, _ := errors.AsType[syscall.Errno](err)
	kind, known := errnoKinds[errno]
	switch {
	case err == nil:
		return nil
	case kind == apierr.DiskFull:
		return kind.New("%q: its disk is full; remove files, or grow it with `airlock resize` or `airlock volume resize`",
			file)
	case known:
		return kind.New("%q: %v", file, errno)
	case errors.Is(err, filetree.ErrChanged):
		return apierr.WrongState.New("%v; try again", err)
	case errors.Is(err, filetree.ErrBadArchive):
		return apierr.Invalid.New("%v", err)
	default:
		return apierr.Internal.New("%q: %v", file, err)
	}
}
