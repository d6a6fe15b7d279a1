package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

func psCommand() *cobra.Command {
	var inJSON bool
	cmd := &cobra.Command{
		Use: "ps ID", Short: "List a sandbox's running and recently ended commands", Args: wantArgs(1),
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			resp, err := c.ListProcesses(ctx, &airlockv1.ListProcessesRequest{SandboxId: rawtext.Encode(args[0])})
			if err != nil {
				return err
			}
			return printList(resp.Processes, inJSON, "PROCESS PID STATE USER AGE COMMAND", func(p *airlockv1.Process) []any {
				state := showState(p.State)
				if p.Exit != nil {
					state = fmt.Sprintf("%s (%d)", state, p.Exit.ExitCode)
				}
				return []any{p.Id, p.Pid, state, p.User, showAge(p.StartTime), fmt.Sprintf("%.80s", p.Command)}
			})
		}),
	}
	cmd.Flags().BoolVar(&inJSON, "json", false, "print JSON")
	return cmd
}

func attachCommand() *cobra.Command {
	req := new(airlockv1.AttachProcessRequest)
	var input bool
	cmd := &cobra.Command{
		Use: "attach ID PROCESS", Short: "Show a process's output, wait for it, and exit with its status", Args: wantArgs(2),
		Long: "Show a process's output, wait for it, and exit with its status. Ctrl-C leaves it running.",
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			req.SandboxId, req.ProcessId = rawtext.Encode(args[0]), rawtext.Encode(args[1])
			return attach(ctx, c, req, input)
		}),
	}
	cmd.Flags().Int64Var(&req.Offset, "offset", 0, "skip this many `bytes` of output")
	cmd.Flags().BoolVarP(&input, "interactive", "i", false, "pass standard input on")
	return cmd
}

func attach(ctx context.Context, c *client.Client, req *airlockv1.AttachProcessRequest, input bool) error {
	s := &session{client: c, sandbox: req.SandboxId, input: input}
	return s.run(ctx, func(ctx context.Context, streams client.Streams) (*airlockv1.Exit, error) {
		return c.Attach(ctx, req, streams)
	})
}

func killCommand() *cobra.Command {
	req := new(airlockv1.SignalProcessRequest)
	cmd := &cobra.Command{
		Use: "kill ID PROCESS", Short: "End a process and all that it started", Args: wantArgs(2),
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			req.SandboxId, req.ProcessId = rawtext.Encode(args[0]), rawtext.Encode(args[1])
			_, err := c.SignalProcess(ctx, req)
			return err
		}),
	}
	cmd.Flags().StringVarP(&req.Signal, "signal", "s", "KILL", "the `signal` to send")
	return cmd
}
