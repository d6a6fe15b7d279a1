package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

func createCommand() *cobra.Command {
	req := new(airlockv1.CreateSandboxRequest)
	cmd := &cobra.Command{
		Use: "create", Short: "Create a sandbox and print its id", Args: wantArgs(0),
		Example: "  id=$(airlock create --memory 1G --ttl 1h)\n  airlock create --name workspace --if-missing --auto-restart",
		RunE: withClient(func(ctx context.Context, c *client.Client, _ []string) error {
			sb, err := create(ctx, c, req)
			if err == nil {
				warnOfProblem(sb, req.BootFromDisk)
				_, err = fmt.Println(sb.Id)
			}
			return err
		}),
	}
	createFlags(cmd.Flags(), req)
	cmd.Flags().Var(textFlag("NAME", &req.Name), "name", "a name, which then works wherever its id does")
	cmd.Flags().BoolVar(&req.IfMissing, "if-missing", false, "if a sandbox has that name, print its id and change nothing")
	return cmd
}

func create(ctx context.Context, c *client.Client, req *airlockv1.CreateSandboxRequest) (*airlockv1.Sandbox, error) {
	if isTerminal(os.Stderr) {
		defer time.AfterFunc(2*time.Second, func() {
			fmt.Fprintln(os.Stderr, "airlock: still creating; the first sandbox of a size takes a boot, and a snapshot may take a download")
		}).Stop()
	}
	return c.CreateSandbox(ctx, req)
}

func listSandboxes(ctx context.Context, c *client.Client, labels []string) ([]*airlockv1.Sandbox, error) {
	return collect(c.Sandboxes(ctx, &airlockv1.ListSandboxesRequest{Label: rawtext.EncodeAll(labels), PageSize: 1000}))
}

func collect[T any](items iter.Seq2[T, error]) (all []T, err error) {
	for item, err := range items {
		if err != nil {
			return nil, err
		}
		all = append(all, item)
	}
	return all, nil
}

func showLabels(labels map[string]string) string {
	var pairs []string
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		pairs = append(pairs, key+"="+labels[key])
	}
	return strings.Join(pairs, ",")
}

func listCommand() *cobra.Command {
	var labels []string
	var inJSON bool
	cmd := &cobra.Command{
		Use: "ls", Short: "List sandboxes", Args: wantArgs(0),
		RunE: withClient(func(ctx context.Context, c *client.Client, _ []string) error {
			all, err := listSandboxes(ctx, c, labels)
			if err != nil {
				return err
			}
			return printList(all, inJSON, "ID STATE TEMPLATE CPUS MEMORY AGE LABELS NAME", func(sb *airlockv1.Sandbox) []any {
				return []any{sb.Id, showState(sb.State), sb.Template, sb.Cpus, showMiB(sb.MemoryMib), showAge(sb.CreateTime), showLabels(sb.Labels), sb.Name}
			})
		}),
	}
	cmd.Flags().StringArrayVarP(&labels, "label", "l", nil, "only those with the label `K=V`; may be repeated")
	cmd.Flags().BoolVar(&inJSON, "json", false, "print JSON")
	return cmd
}

func getCommand() *cobra.Command {
	var inJSON bool
	cmd := &cobra.Command{
		Use: "get ID", Short: "Show one sandbox", Args: wantArgs(1),
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			sb, err := c.GetSandbox(ctx, &airlockv1.GetSandboxRequest{Id: rawtext.Encode(args[0])})
			if err != nil {
				return err
			}
			if inJSON {
				return printJSON(asJSON{sb})
			}
			printSandbox(sb)
			return nil
		}),
	}
	cmd.Flags().BoolVar(&inJSON, "json", false, "print JSON")
	return cmd
}

func printSandbox(sb *airlockv1.Sandbox) {
	line := func(name string, value any) { fmt.Printf("%-10s%s\n", name+":", printable(fmt.Sprint(value), false)) }
	line("id", sb.Id)
	if sb.Name != "" {
		line("name", sb.Name)
	}
	line("state", showState(sb.State))
	line("template", sb.Template)
	line("size", fmt.Sprintf("%d vCPU, %s of memory, %s of disk", sb.Cpus, showMiB(sb.MemoryMib), showMiB(sb.DiskMib)))
	line("worker", cmp.Or(sb.Worker, "none"))
	line("vmm", sb.Vmm+map[bool]string{true: " (emulated)"}[sb.Emulated])
	line("pool hit", sb.PoolHit)
	line("created", sb.CreateTime.AsTime().Format(time.RFC3339))
	if sb.ExpireTime != nil {
		line("expires", sb.ExpireTime.AsTime().Format(time.RFC3339))
	}
	line("idle", fmt.Sprintf("pause %s, suspend %s", showAfter(sb.IdlePause), showAfter(sb.IdleSuspend)))
	if sb.AutoRestart {
		line("restart", "by itself, if it fails")
	}
	if every := sb.CheckpointInterval.AsDuration(); every > 0 {
		line("keeps", fmt.Sprintf("%d checkpoints, one every %s", sb.CheckpointsKept, every))
	}
	if from := cmp.Or(sb.FromSnapshot, sb.ParentId); from != "" {
		line("from", from)
	}
	if sb.RecoveredFrom != nil {
		line("lost", "its VM was, and it went back to "+sb.RecoveredFrom.AsTime().Format(time.RFC3339))
	}
	if sb.Problem != nil {
		line("problem", sb.Problem.Message)
	}
	if len(sb.Labels) > 0 {
		line("labels", showLabels(sb.Labels))
	}
	for _, mount := range sb.Volumes {
		line("volume", showMount(mount))
	}
	for _, rule := range sb.Egress.GetAllow() {
		line("allow", rule)
	}
	for _, rule := range sb.Egress.GetDeny() {
		line("deny", rule)
	}
	if sb.Ask {
		line("ask", "what no rule covers waits for approval")
	}
	if len(sb.PublicPorts) > 0 {
		line("public", strings.Join(sb.PublicPorts, ","))
	}
	if len(sb.Secrets) > 0 {
		line("secrets", showLabels(sb.Secrets))
	}
	if sb.Failure != nil {
		line("reason", sb.Failure.Reason)
		fmt.Printf("console:\n%s\n", printable(strings.TrimSpace(sb.Failure.Console), true))
	}
}

func removeCommand() *cobra.Command {
	var labels []string
	var discard bool
	cmd := &cobra.Command{
		Use: "rm (ID... | --label K=V)", Short: "Delete sandboxes",
		Args: func(cmd *cobra.Command, ids []string) error {
			if (len(ids) == 0) == (len(labels) == 0) {
				return usageError(cmd, errors.New("give either ids or --label"))
			}
			return nil
		},
		RunE: withClient(func(ctx context.Context, c *client.Client, ids []string) error {
			if len(labels) > 0 {
				all, err := listSandboxes(ctx, c, labels)
				if err != nil {
					return err
				}
				for _, sb := range all {
					ids = append(ids, sb.Id)
				}
			}
			return removeAll(ctx, c, rawtext.EncodeAll(ids), len(labels) > 0, discard)
		}),
	}
	cmd.Flags().StringArrayVarP(&labels, "label", "l", nil, "all those with the label `K=V`; may be repeated")
	cmd.Flags().BoolVar(&discard, "discard-uncommitted", false, "leave their volumes at their last commits")
	return cmd
}

// removeAll carries on past a failure.
func removeAll(ctx context.Context, c *client.Client, ids []string, mayBeGone, discard bool) error {
	var group errgroup.Group
	group.SetLimit(8)
	slices.Sort(ids)
	for _, id := range slices.Compact(ids) {
		group.Go(func() error {
			_, err := c.DeleteSandbox(ctx, &airlockv1.DeleteSandboxRequest{Id: id, DiscardUncommitted: discard})
			if err == nil || mayBeGone && apierr.NoSandbox.Has(err) {
				return nil
			}
			complain(err)
			return exitStatus(exitFailure)
		})
	}
	return group.Wait()
}
