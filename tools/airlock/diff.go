package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

func diffCommand() *cobra.Command {
	var inJSON bool
	cmd := &cobra.Command{
		Use: "diff ID", Short: "List the files that were added (A), changed (C) or deleted (D) since the template",
		Args: wantArgs(1), Example: "  airlock diff $id",
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			changes := c.Changes(ctx, rawtext.Encode(args[0]))
			if inJSON {
				all, err := collect(changes)
				if err != nil {
					return err
				}
				return printList(all, true, "", nil)
			}
			out := bufio.NewWriter(os.Stdout)
			for change, err := range changes {
				if err != nil {
					return errors.Join(err, out.Flush())
				}
				fmt.Fprintf(out, "%.1s %s\n", change.Kind, printable(change.Path, false))
			}
			return out.Flush()
		}),
	}
	cmd.Flags().BoolVar(&inJSON, "json", false, "print JSON")
	return cmd
}
