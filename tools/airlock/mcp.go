package main

import (
	"context"
	"errors"
	"io"
	"strings"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/tools/airlock/internal/mcpserver"
)

func mcpCommand() *cobra.Command {
	offer := &airlockv1.CreateSandboxRequest{Ttl: durationpb.New(24 * time.Hour)}
	var most int
	var desktop bool
	cmd := &cobra.Command{
		Use: "mcp", Short: "Give a coding agent sandboxes, over MCP on standard input and output", Args: wantArgs(0),
		Long:    "Serve MCP. Every sandbox is made with these flags, which the model cannot change, and it can use no other sandbox.",
		Example: "  airlock mcp --allow pypi.org --allow files.pythonhosted.org --secret GITHUB_TOKEN",
		RunE: withClient(func(ctx context.Context, c *client.Client, _ []string) error {
			name, _, _ := strings.Cut(offer.Template, ":")
			if err := mcpserver.New(c, offer, most, desktop || name == "desktop").Run(ctx, &mcp.StdioTransport{}); !errors.Is(err, io.EOF) {
				return err
			}
			return nil
		}),
	}
	createFlags(cmd.Flags(), offer)
	cmd.Flags().Lookup("ttl").Usage = "delete each after this long, or never (default 1d)"
	cmd.Flags().IntVar(&most, "max-sandboxes", 10, "how many it may have at once; it may have ten times as many snapshots")
	cmd.Flags().BoolVar(&desktop, "desktop", false, "offer screenshot, click and type; the template desktop implies it")
	return cmd
}
