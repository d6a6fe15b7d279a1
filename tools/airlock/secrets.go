package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

func secretCommand() *cobra.Command {
	req := new(airlockv1.SetSecretRequest)
	set := &cobra.Command{
		Use: "set NAME --host HOST", Short: "Create or replace a secret, whose value is read from standard input", Args: wantArgs(1),
		Example: "  airlock secret set GITHUB_TOKEN --host github.com --host api.github.com <token.txt\n" +
			"  airlock secret set KEY --host 'POST api.example.com/v1' --header 'X-Key: {}'",
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) (err error) {
			if req.Value, err = readValue(); err != nil {
				return err
			}
			req.Name, req.Header = rawtext.Encode(args[0]), rawtext.Encode(req.Header)
			_, err = c.SetSecret(ctx, req)
			return err
		}),
	}
	set.Flags().Var(listFlag("HOST", &req.Hosts), "host", "where it may be sent, with methods and a path if wished; may be repeated")
	set.Flags().StringVar(&req.Header, "header", "", "set this `'Name: text {}'` on every request to those hosts")
	set.Flags().Var(listFlag("HEADER", &req.ReplaceIn), "replace-in", "a header in which to replace the placeholder (default the usual ones); may be repeated")
	_ = set.MarkFlagRequired("host") // It exists.

	var inJSON bool
	list := &cobra.Command{
		Use: "ls", Short: "List secrets, without their values", Args: wantArgs(0),
		RunE: withClient(func(ctx context.Context, c *client.Client, _ []string) error {
			all, err := collect(c.Secrets(ctx))
			if err != nil {
				return err
			}
			return printList(all, inJSON, "NAME HOSTS HEADER AGE", func(s *airlockv1.Secret) []any {
				return []any{s.Name, strings.Join(s.Hosts, "; "), s.Header, showAge(s.UpdateTime)}
			})
		}),
	}
	list.Flags().BoolVar(&inJSON, "json", false, "print JSON")

	return group("secret", "Keep credentials that sandboxes can use and never read", set, list,
		&cobra.Command{
			Use: "rm NAME", Short: "Delete a secret, and detach it from every sandbox", Args: wantArgs(1),
			RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
				_, err := c.DeleteSecret(ctx, &airlockv1.DeleteSecretRequest{Name: rawtext.Encode(args[0])})
				return err
			}),
		},
		&cobra.Command{
			Use: "rotate-master-key", Short: "Move all secrets under a new master key", Args: wantArgs(0),
			RunE: withClient(func(ctx context.Context, c *client.Client, _ []string) error {
				_, err := c.RotateMasterKey(ctx, &airlockv1.RotateMasterKeyRequest{})
				return err
			}),
		})
}

// readValue drops what editors and echo put around a value.
func readValue() (string, error) {
	read := func() ([]byte, error) { return io.ReadAll(io.LimitReader(os.Stdin, 64<<10)) }
	if isTerminal(os.Stdin) {
		fmt.Fprint(os.Stderr, "Value: ")
		defer fmt.Fprintln(os.Stderr)
		read = func() ([]byte, error) { return term.ReadPassword(int(os.Stdin.Fd())) }
	}
	value, err := read()
	return rawtext.Encode(strings.TrimSpace(strings.TrimPrefix(string(value), "\uFEFF"))), err
}
