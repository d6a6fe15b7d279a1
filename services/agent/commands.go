package main

import (
	"bufio"
	"fmt"
	"io"
	"os"

	"github.com/pkg/sftp"
	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/services/agent/internal/container"
	"github.com/airlock/airlock/services/agent/internal/ports"
	"github.com/airlock/airlock/services/agent/internal/step"
)

// withArgument are the commands that take one argument.
var withArgument = map[string]func(string) error{
	guest.ProbeCommand:       ports.Probe,
	guest.DialCommand:        ports.Relay,
	container.PrepareCommand: container.Prepare,
	container.ReleaseCommand: container.Release,
}

// runCommand is this program as a command in the guest. It returns the status to exit with.
func runCommand(args []string) int {
	var err error
	switch {
	case len(args) == 1 && args[0] == guest.SFTPCommand:
		err = serveSFTP()
	case len(args) == 2 && withArgument[args[0]] != nil:
		err = withArgument[args[0]](args[1])
	default:
		return step.Main(args)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, apierr.Message(err))
		return 1
	}
	return 0
}

func serveSFTP() error {
	_ = os.Chdir(os.Getenv("HOME")) // A user need not have one.
	// With a larger pipe, the agent and this process take fewer turns.
	_, _ = unix.FcntlInt(os.Stdin.Fd(), unix.F_SETPIPE_SZ, limits.ChunkBytes)
	_, _ = unix.FcntlInt(os.Stdout.Fd(), unix.F_SETPIPE_SZ, limits.ChunkBytes)
	streams := struct {
		io.Reader
		io.WriteCloser
	}{bufio.NewReaderSize(os.Stdin, limits.ChunkBytes), os.Stdout}
	server, err := sftp.NewServer(streams, sftp.WithAllocator())
	if err != nil {
		return err
	}
	return server.Serve()
}
