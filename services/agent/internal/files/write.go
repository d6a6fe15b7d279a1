package files

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/chunks"
	"github.com/airlock/airlock/pkg/filetree"
)

// WriteFile implements airlockv1.FileServiceServer.
func (s *Service) WriteFile(stream grpc.ClientStreamingServer[airlockv1.WriteFileRequest, airlockv1.FileInfo]) error {
	req, err := stream.Recv()
	if err != nil {
		return err
	}
	t, err := resolve(req)
	if err != nil {
		return err
	}
	file, err := followLinks(t.path)
	if err != nil {
		return explain(t.path, err)
	}
	attrs, err := attributesFor(file, t, req)
	if err != nil {
		return explain(t.path, err)
	}
	extended, err := parseAttributes(req.Attributes)
	if err != nil {
		return err
	}
	dir, name := path.Split(file)
	if err := makeFolders(dir, t.owner()); err != nil {
		return explain(dir, err)
	}
	contents := chunks.NewReader(req, stream.Recv)
	if req.Offset != nil {
		err = writeAt(file, req, contents, attrs)
	} else {
		err = replace(dir, name, contents, attrs)
	}
	if err == nil {
		err = setAttributes(file, extended)
	}
	if err != nil {
		return explain(t.path, err)
	}
	info, err := stat(t.path, true)
	if err != nil {
		return err
	}
	return stream.SendAndClose(info)
}

// followLinks finds the file that a write to path is meant for, which need not
// exist. Renaming onto the path itself would replace a link.
func followLinks(file string) (string, error) {
	const most = 40 // As the kernel.
	for range most {
		to, err := os.Readlink(file)
		if err != nil {
			return file, nil //nolint:nilerr // It is not a link.
		}
		if dir, _ := path.Split(file); !path.IsAbs(to) {
			to = dir + to
		}
		file = to
	}
	return "", syscall.ELOOP
}

// attributesFor keeps what the request does not change of a file that is there.
func attributesFor(file string, t target, req *airlockv1.WriteFileRequest) (attrs filetree.Attributes, err error) {
	if _, name := path.Split(file); name == "" || name == "." || name == ".." {
		return attrs, apierr.Invalid.New("%q names a folder; add the file's name", t.path)
	}
	attrs = filetree.Attributes{Mode: 0o644, Owner: t.owner()}
	old, err := os.Stat(file)
	if err == nil {
		err = wantRegular(t.path, old)
		attrs.Mode = old.Mode()
		if st := old.Sys().(*syscall.Stat_t); req.User == "" {
			attrs.Owner = &filetree.Owner{UID: int(st.Uid), GID: int(st.Gid)}
		}
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return attrs, err
	}
	attrs.Mode, err = parseMode(req.Mode, attrs.Mode)
	return attrs, err
}

func replace(dir, name string, contents io.Reader, attrs filetree.Attributes) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	err = filetree.ReplaceFile(root, name, contents, attrs)
	if errors.Is(err, fs.ErrNotExist) && strings.HasPrefix(dir, "/proc/") {
		return apierr.FileRefused.New("files in /proc cannot be replaced; write in place, with offset 0")
	}
	return err
}

func writeAt(file string, req *airlockv1.WriteFileRequest, contents io.Reader, attrs filetree.Attributes) error {
	f, _, err := openRegular(file, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
	created := err == nil
	if errors.Is(err, fs.ErrExist) {
		f, _, err = openRegular(file, os.O_WRONLY)
	}
	if err != nil {
		return err
	}
	defer f.Close()
	if created || req.Mode != "" || req.User != "" {
		if err := attrs.Apply(f); err != nil {
			return err
		}
	}
	n, err := io.Copy(io.NewOffsetWriter(f, *req.Offset), contents)
	if err != nil && n > 0 {
		return apierr.Partly(explain(file, err))
	}
	return err
}
