package main

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

// updatePaths has the field that each flag of `airlock update` changes.
var updatePaths = map[string]string{
	"name": "name", "label": "labels", "remove-label": "labels", "env": "env", "remove-env": "env",
	"ttl": "ttl", "expire-action": "expire_action", "expire-disk-only": "expire_disk_only",
	"idle-pause": "idle_pause", "idle-suspend": "idle_suspend", "wake-on-use": "wake_on_use",
	"checkpoint-every": "checkpoint_interval", "checkpoints-kept": "checkpoints_kept", "auto-restart": "auto_restart",
	"allow": "egress.allow", "deny": "egress.deny", "secret": "secrets", "public-port": "public_ports", "ask": "ask",
}

func updateCommand() *cobra.Command {
	sb := &airlockv1.Sandbox{Egress: new(airlockv1.EgressPolicy), WakeOnUse: new(bool)}
	req := &airlockv1.UpdateSandboxRequest{Sandbox: sb, MergeLabels: true, UpdateMask: new(fieldmaskpb.FieldMask)}
	var inJSON bool
	cmd := &cobra.Command{
		Use: "update ID", Short: "Change a sandbox's name, labels, variables, deadline and other settings", Args: wantArgs(1),
		Long: "Change a sandbox's settings. Labels and variables are added to those that it has.\n" +
			"Each of --allow, --deny, --secret and --public-port replaces its whole list, and '' empties that.",
		Example: "  airlock update $id --name web --label team=search --env DEBUG=1\n  airlock update web --ttl never --idle-pause 1h",
	}
	updateFlags(cmd.Flags(), req)
	cmd.Flags().BoolVar(&inJSON, "json", false, "print the sandbox as JSON")
	cmd.RunE = withClient(func(ctx context.Context, c *client.Client, args []string) error {
		for flag, path := range updatePaths {
			if cmd.Flags().Changed(flag) {
				req.UpdateMask.Paths = append(req.UpdateMask.Paths, path)
			}
		}
		if req.UpdateMask.Normalize(); len(req.UpdateMask.Paths) == 0 {
			return usageError(cmd, errors.New("give a flag that says what to change"))
		}
		req.Id = rawtext.Encode(args[0])
		sb.Name = rawtext.Encode(sb.Name)
		dropEmpty(sb)
		updated, err := c.UpdateSandbox(ctx, req)
		if err != nil || !inJSON {
			return err
		}
		return printJSON(asJSON{updated})
	})
	return cmd
}

func updateFlags(flags *pflag.FlagSet, req *airlockv1.UpdateSandboxRequest) {
	sb := req.Sandbox
	flags.StringVar(&sb.Name, "name", "", "its `name`, or '' for none")
	labelFlag(flags, &sb.Labels)
	flags.Var(listFlag("KEY", &req.RemoveLabels), "remove-label", "a label to remove; may be repeated")
	envFlag(flags, &sb.Env)
	flags.Var(listFlag("NAME", &req.RemoveEnv), "remove-env", "a variable to remove; may be repeated")
	flags.Var(durationFlag(&sb.Ttl), "ttl", "its deadline, this long from now, or never")
	flags.Var(setter{"ACTION", func(text string) error {
		sb.ExpireAction = airlockv1.Sandbox_ExpireAction(airlockv1.Sandbox_ExpireAction_value[strings.ToUpper(text)])
		if sb.ExpireAction == airlockv1.Sandbox_EXPIRE_ACTION_UNSPECIFIED {
			return errors.New("want delete or suspend")
		}
		return nil
	}}, "expire-action", "what happens at the deadline: delete or suspend")
	flags.BoolVar(&sb.ExpireDiskOnly, "expire-disk-only", false, "mark the suspend at the deadline as one of the disk alone")
	flags.Var(durationOrNever(&sb.IdlePause), "idle-pause", "pause it when idle for this long, or never")
	flags.Var(durationOrNever(&sb.IdleSuspend), "idle-suspend", "suspend it when idle for this long, or never")
	flags.BoolVar(sb.WakeOnUse, "wake-on-use", false, "let any use wake it; undone by =false")
	flags.Var(durationOrNever(&sb.CheckpointInterval), "checkpoint-every", "the time between checkpoints, or never")
	flags.Int32Var(&sb.CheckpointsKept, "checkpoints-kept", 0, "how many checkpoints to keep")
	flags.BoolVar(&sb.AutoRestart, "auto-restart", false, "boot it again if it fails; undone by =false")
	ruleFlags(flags, sb.Egress)
	flags.BoolVar(&sb.Ask, "ask", false, "have a request that no rule covers wait for approval; undone by =false")
	secretFlag(flags, "secret", &sb.Secrets, "a secret to use, through a placeholder in the variable VAR; may be repeated")
	flags.Var(listFlag("PORT[-PORT]", &sb.PublicPorts), "public-port", "a port whose preview needs no token; may be repeated")
}

// dropEmpty takes out the values that only say that a list is to be empty.
func dropEmpty(sb *airlockv1.Sandbox) {
	delete(sb.Secrets, "")
	for _, list := range []*[]string{&sb.Egress.Allow, &sb.Egress.Deny, &sb.PublicPorts} {
		*list = slices.DeleteFunc(*list, func(item string) bool { return item == "" })
	}
}
