package main

import (
	"cmp"
	"context"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

func templateCommand() *cobra.Command {
	list := listing("ls", "List the versions of all templates", 0, "NAME TAGS DIGEST SIZE MEMORY AGE",
		func(ctx context.Context, c *client.Client, _ []string) ([]*airlockv1.Template, error) {
			return collect(c.Templates(ctx, ""))
		},
		func(t *airlockv1.Template) []any {
			if t.Digest == "" {
				return []any{t.Name, strings.Join(t.Tags, ","), "(built in)", "-", showMiB(t.MemoryMib), "-"}
			}
			return []any{t.Name, cmp.Or(strings.Join(t.Tags, ","), "-"), t.Digest, showBytes(t.SizeBytes), showMiB(t.MemoryMib), showAge(t.CreateTime)}
		})
	get := &cobra.Command{
		Use: "get TEMPLATE", Short: "Print a version and what its image says, as JSON", Args: wantArgs(1),
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			t, err := c.GetTemplate(ctx, &airlockv1.GetTemplateRequest{Name: rawtext.Encode(args[0])})
			if err != nil {
				return err
			}
			return printJSON(asJSON{t})
		}),
	}
	get.Flags().Bool("json", true, "print JSON, as it always does")
	tag := action("tag TEMPLATE NAME[:TAG]", "Move a name and tag to a version", 2, func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
		return c.TagTemplate(ctx, &airlockv1.TagTemplateRequest{Name: args[0], Target: args[1]})
	})
	tag.Example = "  airlock template tag app:candidate app:stable"
	remove := removal("rm NAME[:TAG|@DIGEST]...", "Remove a tag, a version, or all of a name; what was made from it is not affected",
		func(ctx context.Context, c *client.Client, name string) (proto.Message, error) {
			return c.DeleteTemplate(ctx, &airlockv1.DeleteTemplateRequest{Name: name})
		})
	builds := listing("builds", "List the builds of the last seven days", 0, "ID STATE NAME TAGS AGE",
		func(ctx context.Context, c *client.Client, _ []string) ([]*airlockv1.Build, error) {
			return collect(c.Builds(ctx))
		},
		func(b *airlockv1.Build) []any {
			return []any{b.Id, showState(b.State), b.Name, strings.Join(b.Tags, ","), showAge(b.CreateTime)}
		})
	log := &cobra.Command{
		Use: "log BUILD", Short: "Show a build's log, follow it to its end, and print the version's digest", Args: wantArgs(1),
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			return followBuild(ctx, c, rawtext.Encode(args[0]))
		}),
	}
	cancel := action("cancel BUILD", "End a build", 1, func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
		return c.CancelBuild(ctx, &airlockv1.CancelBuildRequest{Id: args[0]})
	})
	return group("template", "Build and name what sandboxes start from", buildCommand(), installCommand(), list, get, tag, remove, builds, log, cancel)
}
