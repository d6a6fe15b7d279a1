package main

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

func stackCommands() []*cobra.Command {
	up := &cobra.Command{Use: "up", Short: "Run the whole stack on this machine", Args: wantArgs(0), RunE: handToDaemon}
	up.Flags().BoolP("detach", "d", false, "leave it running in the background")
	down := &cobra.Command{Use: "down", Short: "Suspend the local stack's sandboxes, and stop it", Args: wantArgs(0), RunE: handToDaemon}
	down.Flags().Bool("force", false, "end the VMs instead of suspending them")
	return []*cobra.Command{up, down, doctorCommand(), envCommand(), consoleCommand()}
}

// handToDaemon becomes airlockd, which has all that only builds for Linux.
func handToDaemon(cmd *cobra.Command, _ []string) error {
	if runtime.GOOS != "linux" || runtime.GOARCH != "amd64" {
		return errors.New("the stack runs on Linux on x86-64; to use one from here, set AIRLOCK_URL and AIRLOCK_API_KEY")
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	daemon, err := exec.LookPath(filepath.Join(filepath.Dir(self), "airlockd"))
	if err != nil {
		if daemon, err = exec.LookPath("airlockd"); err != nil {
			return errors.New("airlockd is neither beside airlock nor on the PATH; `make build` makes both")
		}
	}
	args := []string{"airlockd", cmd.Name()}
	cmd.Flags().Visit(func(f *pflag.Flag) {
		// One that is as by default, such as --verify=false, need not be airlockd's.
		if value := f.Value.String(); value != f.DefValue {
			args = append(args, "--"+f.Name+"="+value)
		}
	})
	return syscall.Exec(daemon, args, os.Environ())
}
