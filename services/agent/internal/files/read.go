package files

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"syscall"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/filetree"
	"github.com/airlock/airlock/pkg/limits"
)

func wantRegular(file string, info os.FileInfo) error {
	switch {
	case info.IsDir():
		return apierr.Invalid.New("%q is a folder; list it, or copy it as an archive", file)
	case !info.Mode().IsRegular():
		return apierr.Invalid.New("%q is a device, socket or named pipe; use a command on it", file)
	}
	return nil
}

// openRegular looks before it opens, since opening a device can have effects.
func openRegular(file string, flags int) (*os.File, os.FileInfo, error) {
	if info, err := os.Stat(file); err == nil && wantRegular(file, info) != nil {
		return nil, nil, wantRegular(file, info)
	}
	f, err := os.OpenFile(file, flags|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0o644)
	if err != nil {
		return nil, nil, err
	}
	info, err := f.Stat()
	if err == nil {
		err = wantRegular(file, info)
	}
	if err != nil {
		f.Close()
		return nil, nil, err
	}
	return f, info, nil
}

// ReadFile implements airlockv1.FileServiceServer.
func (s *Service) ReadFile(req *airlockv1.ReadFileRequest, stream grpc.ServerStreamingServer[airlockv1.ReadFileResponse]) error {
	t, err := resolve(req)
	if err != nil {
		return err
	}
	f, info, err := openRegular(t.path, os.O_RDONLY)
	if err != nil {
		return explain(t.path, err)
	}
	defer f.Close()
	// A few files, such as /proc/kmsg, wait for more.
	defer context.AfterFunc(stream.Context(), func() { f.Close() })()

	msg := &airlockv1.ReadFileResponse{Info: describe(t.path, info)}
	contents, size, err := measure(f, info.Size())
	if err != nil {
		return explain(t.path, err)
	}
	left := int64(math.MaxInt64)
	if req.Length != nil {
		left = *req.Length
	}
	if msg.Offset = req.Offset; size >= 0 {
		if msg.Offset < 0 {
			msg.Offset = max(0, size+msg.Offset)
		}
		left = min(left, size-msg.Offset)
		msg.Info.SizeBytes, msg.Length = size, new(left)
	}
	if left < 0 || msg.Offset < 0 {
		return apierr.OutOfRange.New("%q has %d bytes, so offset %d is not in it", t.path, msg.Info.SizeBytes, req.Offset)
	}
	return explain(t.path, sendRange(stream, msg, io.NewSectionReader(contents, msg.Offset, left), t.path))
}

// measure finds a file's true size, or -1. Those in /proc and /sys misstate
// theirs and change between reads, so a small file is read at once.
func measure(f *os.File, stated int64) (io.ReaderAt, int64, error) {
	const onePage = 4096
	if stated > onePage {
		return f, stated, nil
	}
	head, err := io.ReadAll(io.LimitReader(f, limits.ChunkBytes))
	if len(head) < limits.ChunkBytes {
		return bytes.NewReader(head), int64(len(head)), err
	}
	return f, -1, err
}

func sendRange(stream grpc.ServerStreamingServer[airlockv1.ReadFileResponse], first *airlockv1.ReadFileResponse, r *io.SectionReader, file string) error {
	for msg, left := first, r.Size(); ; msg = new(airlockv1.ReadFileResponse) {
		buf := make([]byte, min(left, limits.ChunkBytes))
		n, err := io.ReadFull(r, buf)
		ended := errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
		if ended && first.Length != nil {
			return fmt.Errorf("%q %w", file, filetree.ErrChanged)
		}
		if err != nil && !ended {
			return err
		}
		msg.Data, left = buf[:n], left-int64(n)
		if err := stream.Send(msg); err != nil || ended || left == 0 {
			return err
		}
	}
}
