package main

import (
	"context"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/names"
)

var (
	// shortID is any start of an id but the whole, which needs no lookup.
	shortID = regexp.MustCompile(`^[a-z0-9]{1,19}$`)
	// takesIDs matches the usage of a command whose first argument, or all, are sandboxes.
	takesIDs = regexp.MustCompile(`^\S+ \(?ID\b(\.\.\.)?`)
)

// fullID takes a name, or else the start of an id. It leaves what it cannot complete for the command to refuse.
func fullID(ctx context.Context, c *client.Client, start string) (string, error) {
	if !names.Valid(start) {
		return start, nil
	}
	named, err := c.GetSandbox(ctx, &airlockv1.GetSandboxRequest{Id: start})
	if err == nil {
		return named.Id, nil
	}
	// Unless it is known to be no name, it must not be taken for another sandbox's id.
	if !apierr.NoSandbox.Has(err) {
		return start, nil
	}
	if !shortID.MatchString(start) {
		return start, nil
	}
	resp, _ := c.ListSandboxes(ctx, &airlockv1.ListSandboxesRequest{IdPrefix: start, PageSize: 2})
	switch found := resp.GetSandboxes(); len(found) {
	case 0:
		return start, nil
	case 1:
		return found[0].Id, nil
	default:
		return "", fmt.Errorf("%q starts several ids, such as %s and %s; give more of it", start, found[0].Id, found[1].Id)
	}
}

// isID reports whether a command's nth argument is a sandbox.
func isID(cmd *cobra.Command, n int) bool {
	m := takesIDs.FindStringSubmatch(cmd.Use)
	return m != nil && (n == 0 || m[1] != "")
}

func completeIDs(ctx context.Context, c *client.Client, cmd *cobra.Command, args []string) (err error) {
	for i := 0; i < len(args) && isID(cmd, i) && err == nil; i++ {
		args[i], err = fullID(ctx, c, args[i])
	}
	return err
}

// offerIDs has the shell complete the ids of all commands below one.
func offerIDs(cmd *cobra.Command) {
	for _, below := range cmd.Commands() {
		offerIDs(below)
	}
	if !isID(cmd, 0) {
		return
	}
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, start string) (ids []cobra.Completion, _ cobra.ShellCompDirective) {
		c, err := client.FromEnv()
		if err != nil || !isID(cmd, len(args)) {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		defer c.Close()
		ctx, cancel := context.WithTimeout(cmd.Context(), 2*time.Second)
		defer cancel()
		newest, _ := c.ListSandboxes(ctx, &airlockv1.ListSandboxesRequest{NewestFirst: true})
		for _, sb := range newest.GetSandboxes() {
			if sb.Name != "" && strings.HasPrefix(sb.Name, start) {
				ids = append(ids, cobra.CompletionWithDesc(sb.Name, sb.Template+", "+showState(sb.State)))
			}
		}
		resp, _ := c.ListSandboxes(ctx, &airlockv1.ListSandboxesRequest{IdPrefix: strings.ToValidUTF8(start, "?"), NewestFirst: true})
		for _, sb := range resp.GetSandboxes() {
			ids = append(ids, cobra.CompletionWithDesc(sb.Id, sb.Template+", "+showState(sb.State)))
		}
		return ids, cobra.ShellCompDirectiveNoFileComp
	}
}
