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
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

func webhookCommand() *cobra.Command {
	list := listing("ls", "List webhooks", 0, "ID URL EVENTS PENDING DROPPED PROBLEM",
		func(ctx context.Context, c *client.Client, _ []string) ([]*airlockv1.Webhook, error) {
			return collect(c.Webhooks(ctx))
		},
		func(w *airlockv1.Webhook) []any {
			return []any{w.Id, w.Url, cmp.Or(strings.Join(w.Events, ","), "all"), w.Pending, w.Dropped, w.Problem}
		})
	remove := removal("rm WEBHOOK...", "Delete webhooks",
		func(ctx context.Context, c *client.Client, id string) (proto.Message, error) {
			return c.DeleteWebhook(ctx, &airlockv1.DeleteWebhookRequest{Id: id})
		})
	return group("webhook", "Have events sent to a URL", addWebhookCommand(), list, remove)
}

func addWebhookCommand() *cobra.Command {
	req := new(airlockv1.CreateWebhookRequest)
	var inJSON bool
	cmd := &cobra.Command{
		Use: "add URL", Short: "Add a webhook, and print the secret that its messages are signed with", Args: wantArgs(1),
		Example: "  airlock webhook add https://example.com/airlock --event sandbox.failed --event 'approval.*'",
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			req.Url = rawtext.Encode(args[0])
			hook, err := c.CreateWebhook(ctx, req)
			if err != nil {
				return err
			}
			if inJSON {
				return printJSON(asJSON{hook})
			}
			fmt.Fprintf(os.Stderr, "Added %s. Its secret is shown only now.\n", hook.Id)
			_, err = fmt.Println(hook.Secret)
			return err
		}),
	}
	cmd.Flags().Var(listFlag("TYPE", &req.Events), "event", "a type of event, or a family such as 'build.*' (default all); may be repeated")
	cmd.Flags().BoolVar(&inJSON, "json", false, "print JSON")
	return cmd
}
