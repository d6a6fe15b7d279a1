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
	var inJSON bool
	list := &cobra.Command{
		Use: "ls", Short: "List secrets, without their values", Args: wantArgs(0),
		RunE: withClient(func(ctx context.Context, c *client.Client, _ []string) error {
			all, err := collect(c.Secrets(ctx))
			if err != nil {
				return err
			}
			return printList(all, inJSON, "NAME HOSTS HEADER AGE KIND PROBLEM", func(s *airlockv1.Secret) []any {
				return []any{s.Name, strings.Join(s.Hosts, "; "), s.Header, showAge(s.UpdateTime), showKind(s), s.Problem}
			})
		}),
	}
	list.Flags().BoolVar(&inJSON, "json", false, "print JSON")

	return group("secret", "Keep credentials that sandboxes can use and never read", setSecretCommand(), list,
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

func showKind(s *airlockv1.Secret) string {
	if s.Query != "" {
		return showState(s.Kind) + " in ?" + s.Query + "="
	}
	return showState(s.Kind)
}

func setSecretCommand() *cobra.Command {
	req := new(airlockv1.SetSecretRequest)
	var tokenURL string
	var forAWS bool
	set := &cobra.Command{
		Use: "set NAME --host HOST", Short: "Create or replace a secret, whose value is read from standard input", Args: wantArgs(1),
		Long: "Create or replace a secret, whose value is read from standard input.\n" +
			`With --oauth2 that is {"client_id", "client_secret", "refresh_token"?, "scope"?} in JSON,` + "\n" +
			`and with --aws {"access_key_id", "secret_access_key", "session_token"?}.`,
		Example: "  airlock secret set GITHUB_TOKEN --host github.com --host api.github.com <token.txt\n" +
			"  airlock secret set KEY --host 'POST api.example.com/v1' --header 'X-Key: {}'\n" +
			"  airlock secret set CRM --host api.example.com --oauth2 https://login.example.com/token <client.json\n" +
			"  airlock secret set S3 --host s3.example.com/bucket/prefix --aws <keys.json",
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			text, err := readValue()
			if err != nil {
				return err
			}
			switch {
			case tokenURL != "":
				req.Oauth2, err = parseOAuth2(text, tokenURL)
			case forAWS:
				req.Aws, err = parseAWS(text)
			default:
				req.Value = rawtext.Encode(text)
			}
			if err != nil {
				return err
			}
			req.Name, req.Header = rawtext.Encode(args[0]), rawtext.Encode(req.Header)
			_, err = c.SetSecret(ctx, req)
			return err
		}),
	}
	flags := set.Flags()
	flags.Var(listFlag("HOST", &req.Hosts), "host", "where it may be sent, with methods and a path if wished; may be repeated")
	flags.StringVar(&req.Header, "header", "", "set this `'Name: text {}'` on every request to those hosts")
	flags.Var(listFlag("HEADER", &req.ReplaceIn), "replace-in", "a header in which to replace the placeholder (default the usual ones); may be repeated")
	flags.Var(textFlag("PARAMETER", &req.Query), "query", "set this query parameter on every request to those hosts")
	flags.Var(textFlag("TOKEN_URL", &tokenURL), "oauth2", "get access tokens from this OAuth 2 endpoint, and use those as the value")
	flags.BoolVar(&forAWS, "aws", false, "sign requests by AWS Signature Version 4")
	flags.BoolVar(&req.UncheckedRanges, "unchecked-ranges", false, "pass Range on as it is, though an echoed value could then be read in pieces")
	set.MarkFlagsMutuallyExclusive("oauth2", "aws")
	_ = set.MarkFlagRequired("host") // It exists.
	return set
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
	return strings.TrimSpace(strings.TrimPrefix(string(value), "\uFEFF")), err
}
