package process

import (
	"context"
	"errors"
	"os"
	"sync/atomic"
	"time"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
)

// errNotRead means that the process has ended or closed its input.
var errNotRead = errors.New("nothing reads the input")

// input is a process's standard input or terminal.
type input struct {
	// file is nil if the process was started without input.
	file     *os.File
	terminal bool
	ended    atomic.Bool
	taken    atomic.Int64

	// turn is a lock that a caller can give up on. It guards the rest.
	turn    chan struct{}
	closed  bool
	midLine bool
}

func newInput() *input { return &input{turn: make(chan struct{}, 1)} }

// write waits until the process has taken data, then closes the input if asked.
func (in *input) write(ctx context.Context, data []byte, thenClose bool) (int, error) {
	if len(data) == 0 && !thenClose {
		return 0, nil
	}
	if in.file == nil {
		return 0, apierr.WrongState.New("the process was started without input; start it with open_stdin")
	}
	select {
	case in.turn <- struct{}{}:
		defer func() { <-in.turn }()
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	if in.closed && len(data) > 0 {
		return 0, apierr.WrongState.New("the process's input has been closed")
	}
	n, err := in.put(ctx, data)
	in.taken.Add(int64(n))
	if err != nil || !thenClose || in.closed {
		return n, err
	}
	if !in.terminal {
		in.closed = true
		in.file.Close()
		return n, nil
	}
	// A terminal has no end but Ctrl-D, and the first only ends an open line.
	eof := []byte{4}
	if in.midLine {
		eof = append(eof, 4)
	}
	_, err = in.put(ctx, eof)
	in.midLine = false
	return n, err
}

func (in *input) put(ctx context.Context, data []byte) (int, error) {
	if len(data) == 0 {
		return 0, nil
	}
	_ = in.file.SetWriteDeadline(time.Time{})
	if in.ended.Load() {
		return 0, errNotRead
	}
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = in.file.SetWriteDeadline(time.Now())
		close(interrupted)
	})
	n, err := in.file.Write(data)
	if !stop() {
		<-interrupted // Or it could strike the next writer.
		return n, ctx.Err()
	}
	if err != nil {
		return n, errNotRead
	}
	last := data[len(data)-1]
	in.midLine = last != '\n' && last != '\r'
	return n, nil
}

func (in *input) writeAll(data []byte) {
	defer daemon.Recover(context.Background(), "write a command's input", nil)
	_, _ = in.write(context.Background(), data, true) // A command need not read its input.
}

// end releases writers once the process is over.
func (in *input) end() {
	in.ended.Store(true)
	switch {
	case in.terminal: // Its pump closes it.
		_ = in.file.SetWriteDeadline(time.Now())
	case in.file != nil:
		in.file.Close()
	}
}
