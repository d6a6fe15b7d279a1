package process

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/services/agent/internal/output"
)

// buffers are shared, so that a silent process holds none.
var buffers = sync.Pool{New: func() any { return new([64 << 10]byte) }}

// pumps move a process's output into its log.
type pumps struct {
	files []*os.File
	log   *output.Log
	left  atomic.Int32
	// done is closed once they will write no more to the log.
	done chan struct{}
}

func startPumps(files []*os.File, log *output.Log) *pumps {
	p := &pumps{files: files, log: log, done: make(chan struct{})}
	p.left.Store(int32(len(files)))
	for stream, f := range files {
		go p.run(f, output.Stream(stream))
	}
	return p
}

// finish logs what is in the pipes now, and waits for that.
func (p *pumps) finish() {
	for _, f := range p.files {
		_ = f.SetReadDeadline(time.Unix(1, 0)) // Fails if it has ended already.
	}
	p.log.Unblock()
	<-p.done
}

func (p *pumps) run(f *os.File, stream output.Stream) {
	defer f.Close()
	keep := func(data []byte) { p.log.Write(stream, data) }
	err := pump(f, keep)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		drain(f, keep)
	}
	if p.left.Add(-1) == 0 {
		close(p.done)
	}
	// Children that outlive the command may go on writing, and must meet neither
	// a full pipe nor a broken one.
	for errors.Is(err, os.ErrDeadlineExceeded) {
		_ = f.SetReadDeadline(time.Time{})
		err = pump(f, func([]byte) {})
	}
}

// pump reads until the end or the deadline.
func pump(f *os.File, use func([]byte)) (err error) {
	defer daemon.Recover(context.Background(), "read a command's output", &err)
	raw, err := f.SyscallConn()
	for err == nil {
		if waitErr := raw.Read(func(fd uintptr) bool {
			_, err = readOnce(int(fd), use)
			return !errors.Is(err, unix.EAGAIN)
		}); waitErr != nil {
			return waitErr
		}
	}
	return err
}

// drain reads what is waiting, but no more than can have been, so that a child
// that writes without end cannot keep it going.
func drain(f *os.File, use func([]byte)) {
	raw, err := f.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Control(func(fd uintptr) {
		left, err := unix.FcntlInt(fd, unix.F_GETPIPE_SZ, 0)
		if err != nil {
			left = 128 << 10 // More than a terminal buffers.
		}
		for left > 0 {
			n, err := readOnce(int(fd), use)
			if err != nil {
				return
			}
			left -= n
		}
	})
}

func readOnce(fd int, use func([]byte)) (int, error) {
	buf := buffers.Get().(*[64 << 10]byte)
	defer buffers.Put(buf)
	n, err := unix.Read(fd, buf[:])
	switch {
	case errors.Is(err, unix.EINTR):
		return 0, nil
	case err != nil:
		return 0, err
	case n == 0:
		return 0, io.EOF
	}
	use(buf[:n])
	return n, nil
}
