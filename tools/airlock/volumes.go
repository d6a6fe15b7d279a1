package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

func volumeCommand() *cobra.Command {
	list := listing("ls", "List volumes", 0, "NAME SIZE STORED COMMITTED WRITER READERS",
		func(ctx context.Context, c *client.Client, _ []string) ([]*airlockv1.Volume, error) {
			return collect(c.Volumes(ctx))
		},
		func(v *airlockv1.Volume) []any {
			writer := cmp.Or(v.WriterId, "-")
			return []any{v.Name, showMiB(v.SizeMib), showBytes(v.StoredBytes), showTime(v.CommitTime), writer, showReaders(v)}
		})
	remove := removal("rm NAME...", "Delete volumes that no sandbox has",
		func(ctx context.Context, c *client.Client, name string) (proto.Message, error) {
			return c.DeleteVolume(ctx, &airlockv1.DeleteVolumeRequest{Id: name})
		})
	commit := action("commit ID", "Put what a sandbox has written to its volumes into the object store", 1,
		func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
			return c.CommitVolumes(ctx, &airlockv1.CommitVolumesRequest{SandboxId: args[0]})
		})
	return group("volume", "Keep data that outlives sandboxes, and share it between them",
		createVolumeCommand(), list, resizeVolumeCommand(), remove, commit)
}

func createVolumeCommand() *cobra.Command {
	req := new(airlockv1.CreateVolumeRequest)
	cmd := action("create NAME", "Create an empty volume", 1,
		func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
			req.Name = args[0]
			return c.CreateVolume(ctx, req)
		})
	cmd.Example = "  airlock volume create data --size 50G\n  airlock create --volume data:/data"
	cmd.Flags().Var(sizeFlag(&req.SizeMib), "size", "the most that it can hold (default 10G)")
	return cmd
}

func resizeVolumeCommand() *cobra.Command {
	var size *int32
	cmd := action("resize NAME", "Grow a volume, also while it is in use", 1,
		func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
			return c.ResizeVolume(ctx, &airlockv1.ResizeVolumeRequest{Id: args[0], SizeMib: *size})
		})
	cmd.Example = "  airlock volume resize data --size 100G"
	cmd.Flags().Var(sizeFlag(&size), "size", "its new size")
	cmd.MarkFlagsOneRequired("size")
	return cmd
}

func showReaders(v *airlockv1.Volume) string {
	const shown = 2
	if v.ReaderCount > shown {
		return fmt.Sprintf("%s and %d more", v.ReaderIds[0], v.ReaderCount-1)
	}
	return cmp.Or(strings.Join(v.ReaderIds, ","), "-")
}

func showMount(m *airlockv1.VolumeMount) string {
	text := m.Volume + ":" + m.Path
	if m.ReadOnly {
		text += ":ro"
	}
	if m.Copy {
		text += " (a copy)"
	}
	return text
}

func volumeFlag(into *[]*airlockv1.VolumeMount) setter {
	return setter{"NAME:/PATH[:ro]", func(text string) error {
		mount, err := parseMount(text)
		if err == nil {
			*into = append(*into, mount)
		}
		return err
	}}
}

// parseMount reads Docker's form, which has ":rw" too.
func parseMount(text string) (*airlockv1.VolumeMount, error) {
	parts := strings.Split(rawtext.Encode(text), ":")
	if len(parts) == 2 {
		parts = append(parts, "rw")
	}
	if len(parts) != 3 || parts[0] == "" || parts[1] == "" {
		return nil, errors.New("want NAME:/PATH, or NAME:/PATH:ro")
	}
	if strings.ContainsAny(parts[0][:1], "/.~") {
		return nil, errors.New("a folder of this machine cannot be mounted; " +
			"make a volume, and fill it with `airlock cp FOLDER volume:NAME:/`")
	}
	access := strings.ToLower(parts[2])
	if access != "ro" && access != "rw" {
		return nil, fmt.Errorf("want ro or rw after the path, not %q", parts[2])
	}
	return &airlockv1.VolumeMount{Volume: parts[0], Path: parts[1], ReadOnly: access == "ro"}, nil
}
