package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os/signal"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/names"
	"github.com/airlock/airlock/pkg/rawtext"
)

var remoteForm = regexp.MustCompile(`(?s)^(volume:[A-Za-z0-9][A-Za-z0-9_.-]*|[a-z0-9][a-z0-9_.-]*):(.*)$`)

// splitPlace reads ID:PATH and volume:NAME:PATH. Anything else is a path here.
func splitPlace(place string) (sandbox, path string) {
	if m := remoteForm.FindStringSubmatch(place); m != nil {
		return m[1], cmp.Or(m[2], ".")
	}
	return "", place
}

// splitPlaces reads both. Of two that look remote, one with punctuation
// before its colon is a path here, unless a sandbox has that name.
func splitPlaces(ctx context.Context, c *client.Client, src, dst string, job *client.Copy) (from, to string) {
	from, job.From = splitPlace(src)
	to, job.To = splitPlace(dst)
	isPath := func(name string) bool {
		if !strings.ContainsAny(name, "_.-") || strings.HasPrefix(name, names.VolumePrefix) {
			return false
		}
		_, err := c.GetSandbox(ctx, &airlockv1.GetSandboxRequest{Id: name})
		return apierr.NoSandbox.Has(err)
	}
	switch {
	case from == "" || to == "":
	case isPath(from):
		from, job.From = "", src
	case isPath(to):
		to, job.To = "", dst
	}
	return from, to
}

func copyCommand() *cobra.Command {
	var job client.Copy
	cmd := &cobra.Command{
		Use: "cp SRC DST", Short: "Copy a file or folder into or out of a sandbox or volume", Args: wantArgs(2),
		Long: `Copy a file or folder, with its modes, times and links. One side is ID:PATH, or volume:NAME:PATH.

If DST is a folder or ends in a slash, SRC goes into it; otherwise it becomes DST.
A SRC that ends in "/." stands for its contents. Write ./a:b for a name with a colon.`,
		Example: "  airlock cp ./project $id:/work\n  airlock cp $id:/work/dist .\n  airlock cp ./model volume:data:/",
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			from, to := splitPlaces(ctx, c, args[0], args[1], &job)
			if (from == "") == (to == "") || job.From == "" || job.To == "" {
				return errors.New("one of SRC and DST must be ID:PATH or volume:NAME:PATH, and the other a path here")
			}
			id, err := fullID(ctx, c, from+to)
			if err != nil {
				return err
			}
			job.Sandbox, job.User = id, rawtext.Encode(job.User)
			run := c.CopyOut
			if to != "" {
				run = c.CopyIn
			}
			// An interrupted copy takes its half-written file away.
			ctx, stop := signal.NotifyContext(ctx, endingSignals...)
			defer stop()
			meter := startMeter()
			job.Progress = meter
			skipped, err := run(ctx, job)
			meter.stop()
			for _, name := range skipped {
				complain(fmt.Errorf("left out %q: it is a device, socket or named pipe", name))
			}
			return cmp.Or(context.Cause(ctx), err)
		}),
	}
	cmd.Flags().StringVarP(&job.User, "user", "u", "", "the `user` in the sandbox who owns what is copied in (default root)")
	cmd.Flags().BoolVarP(&job.FollowLink, "follow-link", "L", false, "if SRC is a link, copy what it points to")
	return cmd
}
