package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

func fromDiskFlag(flags *pflag.FlagSet, into *bool) {
	flags.BoolVar(into, "boot-from-disk", false, "give up the saved memory and processes, and boot from the saved disk")
}

func stateCommands() []*cobra.Command {
	var fromDisk, rewind bool
	pause := action("pause ID", "Stop a sandbox's CPUs, and keep its memory on the worker", 1,
		func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
			return c.PauseSandbox(ctx, &airlockv1.PauseSandboxRequest{Id: args[0]})
		})
	suspend := action("suspend ID", "Move a sandbox to the object store, with its processes", 1,
		func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
			return c.SuspendSandbox(ctx, &airlockv1.SuspendSandboxRequest{Id: args[0]})
		})
	resume := action("resume ID", "Let a paused or suspended sandbox run again; any use does so too", 1,
		func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
			sb, err := c.ResumeSandbox(ctx, &airlockv1.ResumeSandboxRequest{Id: args[0], BootFromDisk: fromDisk})
			warnOfProblem(sb, fromDisk)
			return sb, err
		})
	rollback := action("rollback ID SNAPSHOT", "Return a sandbox to a snapshot", 2,
		func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
			sb, err := c.RollbackSandbox(ctx, &airlockv1.RollbackSandboxRequest{
				Id: args[0], Snapshot: args[1], BootFromDisk: fromDisk, RewindVolumes: rewind,
			})
			warnOfProblem(sb, fromDisk)
			return sb, err
		})
	restart := action("restart ID", "Boot a sandbox, even a failed one, from its own disk", 1,
		func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
			sb, err := c.RestartSandbox(ctx, &airlockv1.RestartSandboxRequest{Id: args[0]})
			warnOfProblem(sb, true)
			return sb, err
		})
	fromDiskFlag(resume.Flags(), &fromDisk)
	fromDiskFlag(rollback.Flags(), &fromDisk)
	rollback.Flags().BoolVar(&rewind, "rewind-volumes", false, "take its volumes back too, and discard their later commits")
	return []*cobra.Command{pause, suspend, resume, rollback, restart, resizeCommand(), forkCommand()}
}

// warnOfProblem tells of a start command that was not ready after a boot. The sandbox runs all the same.
func warnOfProblem(sb *airlockv1.Sandbox, booted bool) {
	if booted && sb.GetProblem() != nil {
		complain(fmt.Errorf("the sandbox runs, but %s", sb.Problem.Message))
	}
}

func resizeCommand() *cobra.Command {
	req := new(airlockv1.ResizeSandboxRequest)
	cmd := action("resize ID", "Grow a sandbox's disk, or with a restart change its CPUs and memory", 1,
		func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
			req.Id = args[0]
			sb, err := c.ResizeSandbox(ctx, req)
			warnOfProblem(sb, req.Restart)
			return sb, err
		})
	cmd.Example = "  airlock resize $id --disk 50G\n  airlock resize $id --cpus 4 --memory 8G --restart"
	cmd.Flags().Var(countFlag(&req.Cpus), "cpus", "virtual CPUs")
	cmd.Flags().Var(sizeFlag(&req.MemoryMib), "memory", "memory")
	cmd.Flags().Var(sizeFlag(&req.DiskMib), "disk", "writable disk, which can only grow")
	cmd.Flags().BoolVar(&req.Restart, "restart", false, "boot it at the new size, which ends its processes")
	cmd.MarkFlagsOneRequired("cpus", "memory", "disk")
	return cmd
}

func forkCommand() *cobra.Command {
	req := &airlockv1.ForkSandboxRequest{Count: new(int32)}
	cmd := &cobra.Command{
		Use: "fork ID", Short: "Start copies of a sandbox, with its processes, and print their ids", Args: wantArgs(1),
		Example: "  for child in $(airlock fork $id -n 3); do airlock exec $child -- hostname; done",
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			req.Id = rawtext.Encode(args[0])
			resp, err := c.ForkSandbox(ctx, req)
			for i, child := range resp.GetChildren() {
				if child.GetSandbox() == nil {
					complain(fmt.Errorf("child %d: %w", i+1, apierr.FromProblem(child.GetProblem())))
					err = exitStatus(exitFailure)
				} else if _, err := fmt.Println(child.GetSandbox().Id); err != nil {
					return err
				}
			}
			return err
		}),
	}
	cmd.Flags().Int32VarP(req.Count, "count", "n", 1, "how many")
	envFlag(cmd.Flags(), &req.Env)
	labelFlag(cmd.Flags(), &req.Labels)
	cmd.Flags().Var(durationOrNever(&req.Ttl), "ttl", "delete them after this long, or never (default the parent's deadline)")
	return cmd
}
