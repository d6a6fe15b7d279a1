package main

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

func poolCommand() *cobra.Command {
	req := new(airlockv1.SetPoolRequest)
	set := &cobra.Command{
		Use: "set TEMPLATE SIZE", Short: "Set how many warm VMs each worker keeps; 0 removes the pool", Args: wantArgs(2),
		Example: "  airlock pool set base 8\n  airlock pool set base 2 --max 16 --memory 2G",
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			size, err := strconv.ParseInt(args[1], 10, 32)
			if err != nil {
				return fmt.Errorf("SIZE is a number of VMs, not %q", args[1])
			}
			req.Template, req.Size = rawtext.Encode(args[0]), new(int32(size))
			_, err = c.SetPool(ctx, req)
			return err
		}),
	}
	sizeFlags(set.Flags(), &req.Cpus, &req.MemoryMib, &req.DiskMib)
	set.Flags().Var(textFlag("TENANT", &req.Tenant), "tenant", "whose template it is (default your own)")
	set.Flags().Var(countFlag(&req.MaxSize), "max", "let the pool grow with demand, up to this size (default SIZE)")

	var inJSON bool
	list := &cobra.Command{
		Use: "ls", Short: "List the pools", Args: wantArgs(0),
		RunE: withClient(func(ctx context.Context, c *client.Client, _ []string) error {
			resp, err := c.ListPools(ctx, &airlockv1.ListPoolsRequest{})
			if err != nil {
				return err
			}
			return printList(resp.Pools, inJSON, "TEMPLATE CPUS MEMORY DISK SIZE READY MAX PROBLEM", func(p *airlockv1.Pool) []any {
				return []any{strings.TrimPrefix(p.Tenant+"/"+p.Template, "/"), p.Cpus, showMiB(p.MemoryMib), showMiB(p.DiskMib), p.Size, p.Ready, p.MaxSize, p.Problem}
			})
		}),
	}
	list.Flags().BoolVar(&inJSON, "json", false, "print JSON")
	return group("pool", "Size the pools of warm VMs", set, list)
}
