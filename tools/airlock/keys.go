package main

import (
	"cmp"
	"context"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

// printSecret puts the secret alone on standard output, for $(...).
func printSecret(key *airlockv1.Key, err error) error {
	if err != nil {
		return err
	}
	fmt.Fprintf(os.Stderr, "Its id is %s. The secret is shown only now.\n", printable(key.Id, false))
	_, err = fmt.Println(key.Secret)
	return err
}

func keyCommand() *cobra.Command {
	req := new(airlockv1.CreateKeyRequest)
	create := &cobra.Command{
		Use: "create", Short: "Make an API key, and print it", Args: wantArgs(0), Example: "  airlock key create --tenant acme --name ci",
		RunE: withClient(func(ctx context.Context, c *client.Client, _ []string) error {
			return printSecret(c.CreateKey(ctx, req))
		}),
	}
	create.Flags().Var(textFlag("TENANT", &req.Tenant), "tenant", "whose it is (default your own)")
	create.Flags().Var(textFlag("TEXT", &req.Name), "name", "what it is for")
	create.Flags().BoolVar(&req.Operator, "operator", false, "let it manage the fleet, tenants and keys")
	create.Flags().Var(durationFlag(&req.Ttl), "ttl", "let it expire after this long (default never)")

	var tenant string
	list := listing("ls", "List API keys, without their secrets", 0, "ID TENANT OPERATOR NAME CREATED EXPIRES REVOKED",
		func(ctx context.Context, c *client.Client, _ []string) ([]*airlockv1.Key, error) {
			return collect(c.Keys(ctx, tenant))
		},
		func(k *airlockv1.Key) []any {
			return []any{k.Id, k.Tenant, k.Operator, cmp.Or(k.Name, "-"), showTime(k.CreateTime), showTime(k.ExpireTime), showTime(k.RevokeTime)}
		})
	list.Flags().Var(textFlag("TENANT", &tenant), "tenant", "only this tenant's")

	return group("key", "Keep API keys", create, list, action("revoke KEY", "Revoke a key or a token, by its id or its secret, and end its calls", 1,
		func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
			return c.RevokeKey(ctx, &airlockv1.RevokeKeyRequest{Id: args[0]})
		}))
}

func tokenCommand() *cobra.Command {
	req := new(airlockv1.CreateTokenRequest)
	cmd := &cobra.Command{
		Use: "token ID", Short: "Print a short-lived key for one sandbox's commands and files", Args: wantArgs(1),
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			req.SandboxId = rawtext.Encode(args[0])
			return printSecret(c.CreateToken(ctx, req))
		}),
	}
	cmd.Flags().Var(durationOrNever(&req.Ttl), "ttl", "how long it lasts, up to a day (default 1h)")
	return cmd
}

func auditCommand() *cobra.Command {
	req, most := &airlockv1.ListAuditLogRequest{PageSize: 1000}, uint(0)
	cmd := listing("audit", "Show which key did what, newest first", 0, "TIME TENANT KEY METHOD TARGET OUTCOME",
		func(ctx context.Context, c *client.Client, _ []string) (entries []*airlockv1.AuditEntry, err error) {
			for entry, err := range c.AuditLog(ctx, req) {
				if entries = append(entries, entry); err != nil || uint(len(entries)) == most {
					return entries, err
				}
			}
			return entries, nil
		},
		func(e *airlockv1.AuditEntry) []any {
			return []any{showTime(e.Time), e.Tenant, e.KeyId, e.Method, cmp.Or(e.Target, "-"), e.Outcome}
		})
	cmd.Flags().Var(textFlag("TENANT", &req.Tenant), "tenant", "only this tenant's")
	cmd.Flags().Var(textFlag("ID", &req.KeyId), "key", "only this key's")
	cmd.Flags().Var(textFlag("ID", &req.Target), "target", "only those on this sandbox or other object")
	cmd.Flags().UintVarP(&most, "count", "n", 100, "how many entries; 0 for all")
	return cmd
}
