package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/tools/airlock/internal/sshserver"
)

const (
	// sshSuffix ends the host name under which ssh knows a sandbox.
	sshSuffix = ".airlock"
	// sshProxy is the command that ssh runs to reach one.
	sshProxy = "ssh-proxy"
)

// sshOptions make ssh reach sandboxes through this program.
func sshOptions() ([]string, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	return []string{
		// ssh gives % a meaning of its own, and hands the line to a shell.
		"ProxyCommand " + strings.ReplaceAll(shellWord(self), "%", "%%") + " " + sshProxy + " '%h'",
		"User " + sshserver.DefaultUser,
		// The other end is this program. It is the API's TLS and key that prove each side to the other.
		"StrictHostKeyChecking no",
		"UserKnownHostsFile /dev/null",
		"LogLevel ERROR",
	}, nil
}

func sshCommands() []*cobra.Command {
	config := &cobra.Command{
		Use: "ssh-config", Short: "Print what makes the host ID.airlock work in ssh, scp, sftp, rsync, git and editors",
		Args: wantArgs(0), Example: "  airlock ssh-config >>~/.ssh/config\n  rsync -a ./ $id.airlock:/work/",
		RunE: func(*cobra.Command, []string) error {
			options, err := sshOptions()
			if err != nil {
				return err
			}
			_, err = fmt.Printf("Host *%s\n  %s\n", sshSuffix, strings.Join(options, "\n  "))
			return err
		},
	}
	proxy := &cobra.Command{
		Use: sshProxy + " HOST", Short: "Serve SSH for a sandbox on standard input and output", Hidden: true,
		Args: wantArgs(1), Example: "  airlock " + sshProxy + " $id.airlock",
		RunE: withClient(serveSSH),
	}
	return []*cobra.Command{sshCommand(), config, proxy}
}

func sshCommand() *cobra.Command {
	var user string
	var terminal bool
	cmd := &cobra.Command{
		Use: "ssh ID [-- CMD...]", Short: "Open a shell or run a command in a sandbox, with your own ssh", Args: wantCommand(0),
		Example: "  airlock ssh $id\n  airlock ssh $id --user user -- 'cd /work && make'",
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			sb, err := c.GetSandbox(ctx, &airlockv1.GetSandboxRequest{Id: rawtext.Encode(args[0])})
			if err != nil {
				return err
			}
			program, err := exec.LookPath("ssh")
			if err != nil {
				return errors.New("ssh is not installed; `airlock shell` and `airlock exec` need none")
			}
			options, err := sshOptions()
			if err != nil {
				return err
			}
			argv := []string{"ssh", "-l", user}
			if terminal {
				argv = append(argv, "-t")
			}
			for _, option := range options {
				argv = append(argv, "-o", option)
			}
			return syscall.Exec(program, slices.Concat(argv, []string{"--", sb.Id + sshSuffix}, args[1:]), os.Environ())
		}),
	}
	cmd.Flags().StringVarP(&user, "user", "u", sshserver.DefaultUser, "the `user` to run as, if not the template's")
	cmd.Flags().BoolVarP(&terminal, "tty", "t", false, "run the command on a terminal")
	return cmd
}

// serveSSH says nothing to ssh unless the key is good for the sandbox.
func serveSSH(ctx context.Context, c *client.Client, args []string) error {
	id, err := fullID(ctx, c, strings.TrimSuffix(strings.ToLower(args[0]), sshSuffix))
	if err != nil {
		return err
	}
	sb, err := c.GetSandbox(ctx, &airlockv1.GetSandboxRequest{Id: rawtext.Encode(id)})
	if err != nil {
		return err
	}
	// ssh hangs up on its proxy as it leaves, and the sessions must still be ended.
	signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE, syscall.SIGINT)
	return sshserver.Serve(ctx, c, sb.Id, os.Stdin, os.Stdout, complain)
}
