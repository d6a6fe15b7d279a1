package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/pkg/settings"
)

// tenantChange is what the flags of a command have set, and the paths to that.
type tenantChange struct {
	tenant *airlockv1.Tenant
	paths  []string
}

func tenantFlags(cmd *cobra.Command) *tenantChange {
	quota := new(airlockv1.Quota)
	t := &tenantChange{tenant: &airlockv1.Tenant{Quota: quota}}
	limit := func(name, field, usage string, value setter) {
		cmd.Flags().Var(setter{value.kind, func(text string) error {
			if t.paths = append(t.paths, "quota."+field); text == "none" {
				return nil
			}
			return value.set(text)
		}}, name, usage+", or none for no limit")
	}
	limit("sandboxes", "sandboxes", "sandboxes in any state", countFlag(&quota.Sandboxes))
	limit("cpus", "cpus", "vCPUs of those that are not suspended", countFlag(&quota.Cpus))
	limit("memory", "memory_mib", "memory of those", sizeFlag(&quota.MemoryMib))
	limit("requests-per-second", "requests_per_second", "calls to each gateway", countFlag(&quota.RequestsPerSecond))
	limit("stored", "stored_bytes", "snapshots and suspended sandboxes", setter{"SIZE", func(text string) error {
		mib, err := settings.ParseMiB(text)
		quota.StoredBytes = new(int64(mib) << 20)
		return err
	}})
	ceiling := new(airlockv1.EgressPolicy)
	capped := func(kind string, set func(string) error) setter {
		return setter{kind, func(text string) error {
			t.paths, t.tenant.EgressCap = append(t.paths, "egress_cap"), ceiling
			return set(text)
		}}
	}
	cmd.Flags().Var(capped("RULE", listFlag("", &ceiling.Allow).set), "cap-allow", "the most that its rules may allow; may be repeated, and replaces the whole cap")
	cmd.Flags().Var(capped("RULE", listFlag("", &ceiling.Deny).set), "cap-deny", "an exception to --cap-allow; may be repeated")
	cmd.Flags().Var(capped("closed|none", func(text string) error {
		if text == "none" {
			t.tenant.EgressCap = nil
		} else if text != "closed" {
			return errors.New("want closed or none")
		}
		return nil
	}), "cap", "let its sandboxes reach nothing, or lift the cap")
	cmd.MarkFlagsMutuallyExclusive("cap", "cap-allow")
	cmd.MarkFlagsMutuallyExclusive("cap", "cap-deny")
	return t
}

func tenantCommand() *cobra.Command {
	var made, changed *tenantChange
	create := action("create NAME", "Add a tenant", 1, func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
		made.tenant.Id = args[0]
		return c.CreateTenant(ctx, &airlockv1.CreateTenantRequest{Tenant: made.tenant})
	})
	create.Example = "  airlock tenant create acme --sandboxes 50 --memory 32G --cap-allow pypi.org\n  airlock key create --tenant acme"
	set := action("set NAME", "Change the limits that are named", 1, func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
		if changed.paths == nil {
			return nil, errors.New("name a limit to change; `airlock tenant set --help` lists them")
		}
		return c.UpdateTenant(ctx, &airlockv1.UpdateTenantRequest{Id: args[0], Tenant: changed.tenant, UpdateMask: &fieldmaskpb.FieldMask{Paths: changed.paths}})
	})
	made, changed = tenantFlags(create), tenantFlags(set)
	get := &cobra.Command{
		Use: "get [NAME]", Short: "Print a tenant's limits and usage as JSON; by default your own", Args: cobra.MaximumNArgs(1),
		RunE: withClient(func(ctx context.Context, c *client.Client, args []string) error {
			tenant, err := c.GetTenant(ctx, &airlockv1.GetTenantRequest{Id: rawtext.Encode(append(args, "me")[0])})
			if err != nil {
				return err
			}
			return printJSON(asJSON{tenant})
		}),
	}
	list := listing("ls", "List tenants and their limits", 0, "NAME SANDBOXES CPUS MEMORY STORED REQUESTS/S CAPPED",
		func(ctx context.Context, c *client.Client, _ []string) ([]*airlockv1.Tenant, error) {
			return collect(c.Tenants(ctx))
		},
		func(t *airlockv1.Tenant) []any {
			q, count := cmp.Or(t.Quota, new(airlockv1.Quota)), func(n int32) string { return fmt.Sprint(n) }
			return []any{
				t.Id, showLimit(q.Sandboxes, count), showLimit(q.Cpus, count), showLimit(q.MemoryMib, showMiB),
				showLimit(q.StoredBytes, showBytes), showLimit(q.RequestsPerSecond, count), t.EgressCap != nil,
			}
		})
	remove := action("rm NAME", "End a tenant's sandboxes, and destroy its data and keys for good", 1,
		func(ctx context.Context, c *client.Client, args []string) (proto.Message, error) {
			return c.DeleteTenant(ctx, &airlockv1.DeleteTenantRequest{Id: args[0]})
		})
	return group("tenant", "Keep tenants and their limits", create, set, get, list, remove)
}

func showLimit[T any](limit *T, show func(T) string) string {
	if limit == nil {
		return "-"
	}
	return show(*limit)
}
