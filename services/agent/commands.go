package main

import (
	"fmt"
	"os"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/services/agent/internal/container"
	"github.com/airlock/airlock/services/agent/internal/ports"
	"github.com/airlock/airlock/services/agent/internal/sftpserver"
	"github.com/airlock/airlock/services/agent/internal/step"
)

// withArgument are the commands that take one argument.
var withArgument = map[string]func(string) error{
	guest.ProbeCommand:       ports.Probe,
	guest.DialCommand:        ports.Relay,
	container.PrepareCommand: container.Prepare,
	container.ReleaseCommand: container.Release,
	container.ExecCommand:    container.PrepareExec,
}

// runCommand is this program as a command in the guest. It returns the status to exit with.
func runCommand(args []string) int {
	var err error
	switch {
	case len(args) == 1 && args[0] == guest.SFTPCommand:
		err = sftpserver.Serve()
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
