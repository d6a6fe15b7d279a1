package main

import (
	"context"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

// group is a command that only holds others. Unlike cobra's default, it fails
// on a subcommand that it does not know.
func group(name, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: short, Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() }}
	cmd.AddCommand(commands...)
	return cmd
}

// listing is a command that prints a table, or with --json an array.
func listing[M proto.Message](use, short string, args int, header string,
	fetch func(context.Context, *client.Client, []string) ([]M, error), row func(M) []any,
) *cobra.Command {
	var inJSON bool
	cmd := &cobra.Command{Use: use, Short: short, Args: wantArgs(args), RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
		items, err := fetch(ctx, c, rawtext.EncodeAll(args))
		if err != nil {
			return err
		}
		return printList(items, inJSON, header, row)
	})}
	cmd.Flags().BoolVar(&inJSON, "json", false, "print JSON")
	return cmd
}

// removal is a command that makes one call for each argument, whichever of them fail.
func removal(use, short string, call func(context.Context, *client.Client, string) (proto.Message, error)) *cobra.Command {
	return &cobra.Command{Use: use, Short: short, Args: wantCommand(0), RunE: withClient(func(ctx context.Context, c *client.Client, names []string) (outcome error) {
		for _, name := range rawtext.EncodeAll(names) {
			if _, err := call(ctx, c, name); err != nil {
				complain(err)
				outcome = exitStatus(exitFailure)
			}
		}
		return outcome
	})}
}

// action is a command that makes one call, and prints nothing of its answer.
func action(use, short string, args int, call func(context.Context, *client.Client, []string) (proto.Message, error)) *cobra.Command {
	return &cobra.Command{Use: use, Short: short, Args: wantArgs(args), RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
		_, err := call(ctx, c, rawtext.EncodeAll(args))
		return err
	})}
}
