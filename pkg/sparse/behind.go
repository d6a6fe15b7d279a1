package sparse

import (
	"io"
	"os"

	"golang.org/x/sys/unix"
)

const behindBytes = 8 << 20

// WriteBehind sends a new file on its way to the disk while it is being written, so
// that a sync at its end has little left to wait for.
func WriteBehind(f *os.File) io.Writer { return &behind{f: f} }

type behind struct {
	f             *os.File
	written, sent int64
}

func (b *behind) Write(p []byte) (int, error) {
	n, err := b.f.Write(p)
	if b.written += int64(n); b.written-b.sent >= behindBytes {
		_ = unix.SyncFileRange(int(b.f.Fd()), b.sent, b.written-b.sent, unix.SYNC_FILE_RANGE_WRITE) // It is only a head start.
		b.sent = b.written
	}
	return n, err
}
