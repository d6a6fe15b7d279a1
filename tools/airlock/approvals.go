package main

import (
	"context"
	"fmt"
	"net"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
)

// approvalCommands are for sandboxes that were made with --ask.
func approvalCommands() []*cobra.Command {
	var sandbox string
	pending := listing("pending", "List the requests that wait for approval", 0, "REQUEST SANDBOX AGE PROTOCOL WANTS",
		func(ctx context.Context, c *client.Client, _ []string) ([]*airlockv1.Approval, error) {
			return collect(c.Approvals(ctx, sandbox))
		},
		func(a *airlockv1.Approval) []any {
			wants := strings.TrimSpace(a.Method + " " + net.JoinHostPort(a.Host, fmt.Sprint(a.Port)) + a.Path)
			return []any{a.Id, a.SandboxId, showAge(a.CreateTime), a.Protocol, wants}
		})
	pending.Flags().Var(textFlag("ID", &sandbox), "sandbox", "only this sandbox's")

	var always bool
	approve := action("approve REQUEST", "Let a waiting request go on", 1,
		func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
			return c.ApproveEgress(ctx, &airlockv1.ApproveEgressRequest{Id: args[0], Always: always})
		})
	approve.Flags().BoolVar(&always, "always", false, "also add a rule that allows its whole host")

	reject := action("reject REQUEST", "Have a waiting request refused", 1,
		func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
			return c.RejectEgress(ctx, &airlockv1.RejectEgressRequest{Id: args[0]})
		})
	return []*cobra.Command{pending, approve, reject}
}
