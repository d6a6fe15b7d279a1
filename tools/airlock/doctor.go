package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/tools/airlock/internal/verify"
)

func doctorCommand() *cobra.Command {
	var inJSON, verifying bool
	cmd := &cobra.Command{
		Use: "doctor", Short: "Check what this machine needs to run the stack, or that a stack works", Args: wantArgs(0),
		RunE: func(cmd *cobra.Command, args []string) error {
			if verifying {
				return withClient(func(ctx context.Context, c *client.Client, _ []string) error {
					return runVerify(ctx, c, inJSON)
				})(cmd, args)
			}
			return handToDaemon(cmd, args)
		},
	}
	cmd.Flags().BoolVar(&inJSON, "json", false, "print JSON")
	cmd.Flags().BoolVar(&verifying, "verify", false, "instead, take a sandbox through its life on the running stack, with times")
	return cmd
}

func runVerify(ctx context.Context, c *client.Client, inJSON bool) error {
	var results []verify.Result
	err := verify.Run(ctx, c, func(r verify.Result) {
		results = append(results, r)
		if !inJSON {
			took := time.Duration(r.Seconds * float64(time.Second)).Round(time.Millisecond)
			fmt.Printf("%-7s %-15s %8s  %s\n", r.Status, r.Name, took, printable(r.Detail, false))
		}
	})
	if inJSON {
		if err := printJSON(results); err != nil {
			return err
		}
	}
	return err
}
