package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

func egressCommand() *cobra.Command {
	rules := new(airlockv1.EgressPolicy)
	set := &cobra.Command{
		Use: "set ID", Short: "Replace all of a sandbox's rules, and close what they no longer allow", Args: wantArgs(1),
		Example: "  airlock egress set $id --allow pypi.org --allow files.pythonhosted.org\n  airlock egress set $id    # nothing but its secrets' hosts",
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			_, err := c.UpdateSandbox(ctx, &airlockv1.UpdateSandboxRequest{
				Id: rawtext.Encode(args[0]), Sandbox: &airlockv1.Sandbox{Egress: rules}, UpdateMask: &fieldmaskpb.FieldMask{Paths: []string{"egress"}},
			})
			return err
		}),
	}
	ruleFlags(set.Flags(), rules)

	var follow, inJSON bool
	log := &cobra.Command{
		Use: "log ID", Short: "Show what a sandbox reached, and what it was refused", Args: wantArgs(1),
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			return printLog(ctx, c, rawtext.Encode(args[0]), follow, inJSON)
		}),
	}
	log.Flags().BoolVarP(&follow, "follow", "f", false, "go on until the sandbox ends")
	log.Flags().BoolVar(&inJSON, "json", false, "print a JSON array, or with --follow an object a line")

	rotation := new(airlockv1.RotateAuthorityRequest)
	var overlap time.Duration
	rotate := &cobra.Command{
		Use: "rotate-ca", Short: "Make a new root for the certificates that guests are shown", Args: wantArgs(0),
		RunE: withClient(func(ctx context.Context, c *client.Client, _ []string) error {
			rotation.Overlap = durationpb.New(overlap)
			_, err := c.RotateAuthority(ctx, rotation)
			return err
		}),
	}
	rotate.Flags().DurationVar(&overlap, "overlap", 7*24*time.Hour, "how long the old root goes on working")
	others := []*cobra.Command{set, log, rotate, suggestCommand(), profileCommand()}
	return group("egress", "Decide and see what sandboxes reach", slices.Concat(others, ruleCommands(), approvalCommands())...)
}

func printLog(ctx context.Context, c *client.Client, sandbox string, follow, inJSON bool) error {
	all := []asJSON{}
	for e, err := range c.EgressLog(ctx, sandbox, follow) {
		switch {
		case err != nil:
		case !inJSON:
			_, err = fmt.Println(printable(showEntry(e), false))
		case follow:
			err = json.NewEncoder(os.Stdout).Encode(asJSON{e})
		default:
			all = append(all, asJSON{e})
		}
		if err != nil {
			return err
		}
	}
	if inJSON && !follow {
		return printJSON(all)
	}
	return nil
}

func showEntry(e *airlockv1.EgressLogEntry) string {
	place := e.Host
	if e.Port != 0 {
		place += fmt.Sprint(":", e.Port)
	}
	line := fmt.Sprintf("%s %-7s %-5s %s", e.Time.AsTime().Format(time.RFC3339), showState(e.Verdict), e.Protocol, strings.TrimSpace(e.Method+" "+place+e.Path))
	if e.Status != 0 {
		line += fmt.Sprint(" ", e.Status)
	}
	if e.SentBytes+e.ReceivedBytes > 0 {
		line += fmt.Sprintf(" sent=%d received=%d", e.SentBytes, e.ReceivedBytes)
	}
	if e.Cached {
		line += " cached"
	}
	if len(e.Secrets) > 0 {
		line += " secrets=" + strings.Join(e.Secrets, ",")
	}
	if e.Reason != "" {
		line += " (" + e.Reason + ")"
	}
	return line
}

// explainRefusals spares people the riddle of a command that could not connect.
// sandbox is empty for one that ends with its command.
func explainRefusals(sandbox string, refusals []*airlockv1.Refusal) {
	var rules []string
	for _, r := range refusals {
		fmt.Fprintln(os.Stderr, printable(fmt.Sprintf("airlock: refused %s: %s", r.Host, r.Reason), false))
		if rule := shellWord(r.Allow); r.Allow != "" && !slices.Contains(rules, rule) {
			rules = append(rules, rule)
		}
	}
	if rules == nil {
		return
	}
	advice := "add --allow " + strings.Join(rules, " --allow ")
	if sandbox != "" {
		advice = "run: airlock egress allow " + shellWord(sandbox) + " " + strings.Join(rules, " ")
	}
	fmt.Fprintln(os.Stderr, "airlock: if that should be reached,", printable(advice, false))
}
