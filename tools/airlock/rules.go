package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

// ruleCommands change single rules.
func ruleCommands() []*cobra.Command {
	type request = airlockv1.UpdateEgressRulesRequest
	return []*cobra.Command{
		ruleCommand("allow", "Add allow rules, and keep the others", func(rules []string) *request {
			return &request{Allow: rules}
		}),
		ruleCommand("deny", "Add deny rules, and close what they forbid", func(rules []string) *request {
			return &request{Deny: rules}
		}),
		ruleCommand("remove", "Take allow or deny rules away, and keep the others", func(rules []string) *request {
			return &request{Remove: rules}
		}),
	}
}

func ruleCommand(name, short string, request func([]string) *airlockv1.UpdateEgressRulesRequest) *cobra.Command {
	return &cobra.Command{
		Use: name + " ID RULE...", Short: short, Args: wantCommand(1),
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			req := request(rawtext.EncodeAll(args[1:]))
			req.SandboxId = rawtext.Encode(args[0])
			rules, err := c.UpdateEgressRules(ctx, req)
			if err == nil && req.Allow != nil {
				warnOfDenials(args[0], rules)
			}
			return err
		}),
	}
}

// warnOfDenials is for one who means to undo `egress deny` by `egress allow`.
func warnOfDenials(sandbox string, rules *airlockv1.EgressPolicy) {
	for _, rule := range rules.Allow {
		if slices.Contains(rules.Deny, rule) {
			const advice = "airlock: %s is also denied, and deny wins; " +
				"run `airlock egress remove %s %[1]s`, and allow it again"
			fmt.Fprintln(os.Stderr, printable(fmt.Sprintf(advice, shellWord(rule), shellWord(sandbox)), false))
		}
	}
}

func suggestCommand() *cobra.Command {
	var inJSON bool
	cmd := &cobra.Command{
		Use: "suggest ID", Short: "Print the narrowest --allow flags for what a sandbox was refused", Args: wantArgs(1),
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			resp, err := c.ListEgressSuggestions(ctx, &airlockv1.ListEgressSuggestionsRequest{SandboxId: rawtext.Encode(args[0])})
			if err != nil {
				return err
			}
			if inJSON {
				return printJSON(asJSON{resp})
			}
			if len(resp.Allow) == 0 {
				fmt.Fprintln(os.Stderr, "airlock: it was refused nothing that an allow rule would admit")
			}
			for _, rule := range resp.Allow {
				fmt.Println("--allow", printable(shellWord(rule), false))
			}
			return nil
		}),
	}
	cmd.Flags().BoolVar(&inJSON, "json", false, "print JSON")
	return cmd
}

func profileCommand() *cobra.Command {
	rules := new(airlockv1.EgressPolicy)
	set := action("set NAME", "Create a profile or replace its rules, also in the sandboxes that use it", 1,
		func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
			return c.SetEgressProfile(ctx, &airlockv1.SetEgressProfileRequest{Name: args[0], Rules: rules})
		})
	set.Example = "  airlock egress profile set python --allow pypi.org --allow files.pythonhosted.org\n" +
		"  airlock create --allow @python"
	ruleFlags(set.Flags(), rules)
	list := listing("ls", "List profiles", 0, "NAME ALLOW DENY AGE",
		func(ctx context.Context, c *client.Client, _ []string) ([]*airlockv1.EgressProfile, error) {
			return collect(c.EgressProfiles(ctx))
		},
		func(p *airlockv1.EgressProfile) []any {
			allow, deny := strings.Join(p.Rules.GetAllow(), "; "), strings.Join(p.Rules.GetDeny(), "; ")
			return []any{p.Name, allow, deny, showAge(p.UpdateTime)}
		})
	remove := removal("rm NAME...", "Delete profiles that no sandbox uses",
		func(ctx context.Context, c *client.Client, name string) (proto.Message, error) {
			return c.DeleteEgressProfile(ctx, &airlockv1.DeleteEgressProfileRequest{Name: name})
		})
	return group("profile", "Name a set of rules once, and use it as the rule @NAME", set, list, remove)
}
