package main

import (
	"cmp"
	"context"
	"fmt"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

func snapshotCommand() *cobra.Command {
	var name string
	create := &cobra.Command{
		Use: "create ID", Short: "Snapshot a sandbox, which carries on, and print the snapshot's id", Args: wantArgs(1),
		Example: "  airlock snapshot create $id --name installed\n  airlock create --from installed",
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			snapshot, err := c.CreateSnapshot(ctx, &airlockv1.CreateSnapshotRequest{SandboxId: rawtext.Encode(args[0]), Name: rawtext.Encode(name)})
			if err == nil {
				_, err = fmt.Println(snapshot.Id)
			}
			return err
		}),
	}
	create.Flags().StringVar(&name, "name", "", "a `name` that serves wherever the id does")

	var sandbox string
	var inJSON bool
	list := &cobra.Command{
		Use: "ls", Short: "List snapshots and checkpoints", Args: wantArgs(0),
		RunE: withClient(func(ctx context.Context, c *client.Client, _ []string) error {
			all, err := collect(c.Snapshots(ctx, rawtext.Encode(sandbox)))
			if err != nil {
				return err
			}
			return printList(all, inJSON, "ID NAME STATE SANDBOX SIZE AGE", func(n *airlockv1.Snapshot) []any {
				name := cmp.Or(n.Name, map[bool]string{false: "-", true: "(checkpoint)"}[n.Checkpoint])
				return []any{n.Id, name, showState(n.State), n.SandboxId, showBytes(n.SizeBytes), showAge(n.CreateTime)}
			})
		}),
	}
	list.Flags().StringVar(&sandbox, "sandbox", "", "only those of the sandbox `ID`")
	list.Flags().BoolVar(&inJSON, "json", false, "print JSON")

	remove := removal("rm SNAPSHOT...", "Delete snapshots; sandboxes made from them are not affected", func(ctx context.Context, c *client.Client, name string) (proto.Message, error) {
		return c.DeleteSnapshot(ctx, &airlockv1.DeleteSnapshotRequest{Id: name})
	})
	return group("snapshot", "Keep sandboxes as they were at one instant", create, list, remove)
}
