// Command airlock is the client of an Airlock server, and runs a local one.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/version"
)

// exitFailure is the status of Airlock's own failures. The others are commands'.
const exitFailure = 125

// exitStatus is an error that only sets our status.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprint("exit status ", int(s)) }

func main() {
	err := newRoot().ExecuteContext(context.Background())
	if code, ok := errors.AsType[exitStatus](err); ok {
		os.Exit(int(code))
	}
	if err != nil {
		complain(err)
		os.Exit(exitFailure)
	}
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use: "airlock", Short: "Sandboxes for AI agents: microVMs with root inside",
		Example:      "  airlock up --detach\n  airlock run -- python3 -c 'print(6 * 7)'",
		SilenceUsage: true, SilenceErrors: true, Version: version.String(),
	}
	root.SetFlagErrorFunc(usageError)
	root.AddCommand(stackCommands()...)
	root.AddCommand(stateCommands()...)
	root.AddCommand(sshCommands()...)
	root.AddCommand(
		runCommand(), createCommand(), listCommand(), getCommand(), removeCommand(), poolCommand(), egressCommand(), secretCommand(),
		execCommand(), shellCommand(), psCommand(), attachCommand(), killCommand(), copyCommand(), snapshotCommand(), templateCommand(),
		usageCommand(), eventsCommand(), tokenCommand(), keyCommand(), tenantCommand(), auditCommand(), workerCommand(),
		forwardCommand(), previewCommand(), mcpCommand(), updateCommand(), diffCommand(), volumeCommand(), webhookCommand(),
	)
	offerIDs(root)
	addExamples(root)
	return root
}

func usageError(cmd *cobra.Command, err error) error {
	return fmt.Errorf("%w\nusage: %s", err, cmd.UseLine())
}

// wantArgs checks the number of arguments, and shows the usage if it is wrong.
func wantArgs(n int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) != n {
			return usageError(cmd, fmt.Errorf("%s takes %d arguments, not %d", cmd.Name(), n, len(args)))
		}
		return nil
	}
}

// withClient connects for the length of a command.
func withClient(run func(ctx context.Context, c *client.Client, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		c, err := client.FromEnv()
		if err != nil {
			return err
		}
		defer c.Close()
		if err = completeIDs(cmd.Context(), c, cmd, args); err == nil {
			err = run(cmd.Context(), c, args)
		}
		if _, fromServer := apierr.KindOf(err); !fromServer && status.Code(err) == codes.Unavailable {
			return fmt.Errorf("%s\nIs Airlock running at %s? `airlock up --detach` starts a local stack", explain(err), c.URL())
		}
		return err
	}
}

var grpcPreamble = regexp.MustCompile(`rpc error: code = \w+ desc = `)

func explain(err error) string { return grpcPreamble.ReplaceAllString(err.Error(), "") }

func complain(err error) { fmt.Fprintln(os.Stderr, "airlock:", printable(explain(err), true)) }
