package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

// execution is a command to run, as the flags describe it.
type execution struct {
	req      airlockv1.StreamExecRequest
	terminal bool
	signals  chan os.Signal
	// temporary is set if the sandbox ends with the command.
	temporary bool
}

func (e *execution) addFlags(flags *pflag.FlagSet) {
	flags.BoolVarP(&e.req.OpenStdin, "interactive", "i", false, "pass standard input on")
	flags.BoolVarP(&e.terminal, "tty", "t", false, "run on a terminal")
	flags.Var(durationFlag(&e.req.Timeout), "timeout", "kill the command and all that it started after this long")
	e.addPlaceFlags(flags)
}

func (e *execution) addPlaceFlags(flags *pflag.FlagSet) {
	flags.StringVarP(&e.req.Cwd, "cwd", "w", "", "the `folder` to run in (default the user's home)")
	flags.StringVarP(&e.req.User, "user", "u", "", "the `user` to run as (default root)")
}

// complete fills in what the flags could not.
func (e *execution) complete(sandbox string, argv []string) {
	r := &e.req
	r.SandboxId, r.Argv, r.Cwd, r.User = rawtext.Encode(sandbox), rawtext.EncodeAll(argv), rawtext.Encode(r.Cwd), rawtext.Encode(r.User)
	if e.terminal {
		r.Terminal = terminalSize()
	}
}

func (e *execution) run(ctx context.Context, c *client.Client) error {
	s := &session{client: c, sandbox: e.req.SandboxId, input: e.req.OpenStdin, forwardSignals: true, signals: e.signals}
	s.temporary = e.temporary
	return s.run(ctx, func(ctx context.Context, streams client.Streams) (*airlockv1.Exit, error) {
		return c.Run(ctx, &e.req, streams)
	})
}

// wantCommand checks for n arguments and then a command.
func wantCommand(n int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if dash := cmd.ArgsLenAtDash(); len(args) <= n || dash >= 0 && dash < n {
			return usageError(cmd, errors.New("an argument is missing"))
		}
		return nil
	}
}

func execCommand() *cobra.Command {
	var e execution
	var detach bool
	cmd := &cobra.Command{
		Use: "exec ID [flags] -- CMD...", Short: "Run a command in a sandbox, and exit with its status", Args: wantCommand(1),
		Example: "  airlock exec $id -- uname -a\n  airlock exec $id --timeout 30s -- bash -c 'make && make test'\n  airlock exec $id -i -- python3 - <script.py",
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			e.complete(args[0], args[1:])
			if !detach {
				return e.run(ctx, c)
			}
			r := &e.req
			p, err := c.StartProcess(ctx, &airlockv1.StartProcessRequest{
				SandboxId: r.SandboxId, Argv: r.Argv, Env: r.Env, Cwd: r.Cwd, User: r.User, Timeout: r.Timeout, OpenStdin: r.OpenStdin, Terminal: r.Terminal,
			})
			if err != nil {
				return err
			}
			if p.Pid == 0 { // It could not be run, and its output says why.
				return attach(ctx, c, &airlockv1.AttachProcessRequest{SandboxId: r.SandboxId, ProcessId: p.Id}, false)
			}
			_, err = fmt.Println(printable(p.Id, false))
			return err
		}),
	}
	e.addFlags(cmd.Flags())
	envFlag(cmd.Flags(), &e.req.Env)
	cmd.Flags().BoolVarP(&detach, "detach", "d", false, "print the process's id and return at once")
	return cmd
}

func shellCommand() *cobra.Command {
	var e execution
	cmd := &cobra.Command{
		Use: "shell ID", Short: "Open a login shell in a sandbox", Args: wantArgs(1),
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			// Like ssh, it takes a terminal only if it is given one.
			e.terminal = isTerminal(os.Stdin)
			e.req.Command, e.req.OpenStdin = `exec "$0" -l`, true
			e.complete(args[0], nil)
			return e.run(ctx, c)
		}),
	}
	e.addPlaceFlags(cmd.Flags())
	envFlag(cmd.Flags(), &e.req.Env)
	return cmd
}

func runCommand() *cobra.Command {
	e := execution{temporary: true}
	req := new(airlockv1.CreateSandboxRequest)
	cmd := &cobra.Command{
		Use: "run [flags] -- CMD...", Short: "Run a command in a new sandbox, delete it, and exit with the command's status", Args: wantCommand(0),
		Example: "  airlock run -- python3 -c 'print(6 * 7)'\n  airlock run -it --memory 1G -- bash",
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			// A signal must not end us before the sandbox is deleted.
			e.signals = catchSignals()
			sb, interrupted, err := createDespiteSignal(ctx, c, req, e.signals)
			if err != nil {
				return err
			}
			defer func() {
				ctx, stop := signal.NotifyContext(ctx, endingSignals...)
				defer stop()
				if _, err := c.DeleteSandbox(ctx, &airlockv1.DeleteSandboxRequest{Id: sb.Id}); err != nil && !apierr.NoSandbox.Has(err) {
					complain(fmt.Errorf("sandbox %s was not deleted: %w", sb.Id, err))
				}
			}()
			if interrupted != nil {
				return statusOf(interrupted)
			}
			e.complete(sb.Id, args)
			return e.run(ctx, c)
		}),
	}
	cmd.Flags().SetInterspersed(false)
	createFlags(cmd.Flags(), req)
	e.addFlags(cmd.Flags())
	return cmd
}

// createDespiteSignal waits out a first signal, since the create would go on
// without us and leave a sandbox. A second gives up.
func createDespiteSignal(ctx context.Context, c *client.Client, req *airlockv1.CreateSandboxRequest, signals <-chan os.Signal) (sb *airlockv1.Sandbox, interrupted os.Signal, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	done := make(chan struct{})
	go func() {
		defer close(done)
		sb, err = create(ctx, c, req)
	}()
	for {
		select {
		case <-done:
			return sb, interrupted, err
		case sig := <-signals:
			if sig == syscall.SIGWINCH {
				continue
			}
			if interrupted != nil {
				cancel()
				<-done
				return nil, sig, statusOf(sig)
			}
			interrupted = sig
			complain(errors.New("waiting for the sandbox, to delete it; interrupt again to leave it"))
		}
	}
}
