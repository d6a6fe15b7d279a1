package main

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

func usageCommand() *cobra.Command {
	var inJSON bool
	cmd := &cobra.Command{
		Use: "usage ID", Short: "Show what a sandbox uses of its worker and of the store", Args: wantArgs(1),
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			u, err := c.GetUsage(ctx, &airlockv1.GetUsageRequest{SandboxId: rawtext.Encode(args[0])})
			if err != nil {
				return err
			}
			if inJSON {
				return printJSON(asJSON{u})
			}
			if stall := u.Stall; stall != nil {
				fmt.Fprintf(os.Stderr, "It has been waiting for %s: %q\n", stall.Duration.AsDuration().Round(time.Second), stall.Reason)
			}
			return printList([]*airlockv1.Usage{u}, false, "CPU MEMORY DISK STORED UNSAVED", func(u *airlockv1.Usage) []any {
				return []any{
					u.CpuTime.AsDuration().Round(time.Millisecond), showBytes(u.MemoryBytes),
					showBytes(u.DiskBytes), showBytes(u.StoredBytes), showBytes(u.UnsavedDiskBytes),
				}
			})
		}),
	}
	cmd.Flags().BoolVar(&inJSON, "json", false, "print JSON")
	return cmd
}

func eventsCommand() *cobra.Command {
	return listing("events ID", "Show what has happened to a sandbox", 1, "TIME EVENT WORKER DETAIL",
		func(ctx context.Context, c *client.Client, args []string) ([]*airlockv1.Event, error) {
			resp, err := c.ListEvents(ctx, &airlockv1.ListEventsRequest{SandboxId: args[0]})
			return resp.GetEvents(), err
		},
		func(e *airlockv1.Event) []any { return []any{showTime(e.Time), showState(e.Kind), e.Worker, e.Detail} })
}
