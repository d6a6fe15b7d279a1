package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

func workerCommand() *cobra.Command {
	join := new(airlockv1.CreateJoinTokenRequest)
	token := &cobra.Command{
		Use: "token NAME", Short: "Print a token with which a machine can join as this worker", Args: wantArgs(1),
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			join.Name = rawtext.Encode(args[0])
			token, err := c.CreateJoinToken(ctx, join)
			if err == nil {
				_, err = fmt.Println(token.Token)
			}
			return err
		}),
	}
	token.Flags().Var(durationOrNever(&join.Ttl), "ttl", "how long it lasts, up to a week (default 1h)")
	var force bool
	remove := action("rm NAME", "Remove an empty or lost worker for good; make sure that a lost one is off", 1,
		func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
			return c.DeleteWorker(ctx, &airlockv1.DeleteWorkerRequest{Name: args[0], Force: force})
		})
	remove.Flags().BoolVar(&force, "force", false, "give it up as lost, with its sandboxes, though it still reports")
	return group("worker", "Manage the machines that run sandboxes", token,
		listing("ls", "List the workers", 0, "NAME STATE VMM SANDBOXES CPUS MEMORY WARM ADDRESS UNKNOWN PROBLEM",
			func(ctx context.Context, c *client.Client, _ []string) ([]*airlockv1.Worker, error) {
				return collect(c.Workers(ctx))
			}, workerRow),
		&cobra.Command{Use: "drain NAME", Short: "Close a worker, and move its sandboxes with their processes", Args: wantArgs(1), RunE: withClient(drain)},
		action("undrain NAME", "Open a drained worker again", 1, func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
			return c.UndrainWorker(ctx, &airlockv1.UndrainWorkerRequest{Name: args[0]})
		}),
		remove,
		action("adopt NAME ID", "Take a VM that the record does not know into it", 2, func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
			return c.AdoptSandbox(ctx, &airlockv1.AdoptSandboxRequest{Name: args[0], SandboxId: args[1]})
		}),
		action("discard NAME ID", "Destroy a VM that the record does not know", 2, func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
			return c.DiscardSandbox(ctx, &airlockv1.DiscardSandboxRequest{Name: args[0], SandboxId: args[1]})
		}))
}

func workerRow(w *airlockv1.Worker) []any {
	state, used, all := showState(w.State), w.Used, w.Capacity
	if w.Draining {
		state += ",draining"
	}
	return []any{
		w.Name, state, cmp.Or(w.Vmm, "-"), fmt.Sprint(used.GetSandboxes(), "/", all.GetSandboxes()), fmt.Sprint(used.GetCpus(), "/", all.GetCpus()),
		showMiB(used.GetMemoryMib()) + "/" + showMiB(all.GetMemoryMib()), w.WarmVms, w.Address, strings.Join(w.UnknownSandboxes, ","),
		w.Problem,
	}
}

func drain(ctx context.Context, c *client.Client, args []string) error {
	resp, err := c.DrainWorker(ctx, &airlockv1.DrainWorkerRequest{Name: rawtext.Encode(args[0])})
	if err != nil {
		return err
	}
	fmt.Fprintln(os.Stderr, "Sandboxes moved:", resp.Moved)
	for _, left := range resp.Unmoved {
		complain(fmt.Errorf("sandbox %s: %w", left.SandboxId, apierr.FromProblem(left.Problem)))
		err = exitStatus(exitFailure)
	}
	return err
}
