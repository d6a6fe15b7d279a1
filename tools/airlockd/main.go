// Command airlockd runs Airlock's services, one to a process, and does the work
// of the airlock commands that only make sense on a Linux host.
package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/telemetry/export"
	"github.com/airlock/airlock/pkg/version"
	"github.com/airlock/airlock/services/broker"
	"github.com/airlock/airlock/services/builder"
	"github.com/airlock/airlock/services/egress"
	"github.com/airlock/airlock/services/gateway"
	"github.com/airlock/airlock/services/scheduler"
	"github.com/airlock/airlock/services/worker"
	"github.com/airlock/airlock/tools/stack"
)

const exitFailure = 125

func main() {
	root := &cobra.Command{
		Use: "airlockd", Short: "Airlock's services. They take their settings from the environment.",
		SilenceUsage: true, SilenceErrors: true, Version: version.String(), CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	add := func(name, short string, run func(context.Context) error) *cobra.Command {
		cmd := &cobra.Command{
			Use: name, Short: short, Hidden: short == "", Args: cobra.NoArgs,
			RunE: func(cmd *cobra.Command, _ []string) error { return run(cmd.Context()) },
		}
		root.AddCommand(cmd)
		return cmd
	}
	add("gateway", "Serve the API", observed(mtls.Gateway, gateway.Run))
	add("scheduler", "Keep the record and place sandboxes", observed(mtls.Scheduler, scheduler.Run))
	add("worker", "Run this host's VMs", observed(mtls.Worker, worker.Run))
	add("drain", "In place of a worker: put this host's sandboxes into the store, and exit",
		observed(mtls.Worker, worker.Drain))
	add("egress", "Carry and judge all that this host's sandboxes send out", observed(mtls.Egress, egress.Run))
	add("broker", "Keep secrets, and put them into requests", observed(mtls.Broker, broker.Run))
	add("builder", "Build templates from images and Dockerfiles", observed(mtls.Builder, builder.Run))
	add("prepare", "Fill the cache with the kernel and the base template, and choose a VMM", stack.Prepare)
	root.AddCommand(initCommand(), secretsCommand(), stopWorkersCommand(), tokenCommand())

	// These are behind the airlock commands of the same names.
	var detach, force, asJSON bool
	add("up", "", func(ctx context.Context) error { return stack.Up(ctx, detach) }).Flags().BoolVar(&detach, "detach", false, "")
	add("down", "", func(ctx context.Context) error { return stack.Down(ctx, force) }).Flags().BoolVar(&force, "force", false, "")
	add("doctor", "", func(ctx context.Context) error { return stack.Doctor(ctx, os.Stdout, asJSON) }).Flags().BoolVar(&asJSON, "json", false, "")
	add(stack.SuperviseCommand, "", stack.SuperviseDetached)

	// The modes that we choose are deliberate, also inside the images that we build.
	syscall.Umask(0o022)
	slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, nil)))
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	err := root.ExecuteContext(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "airlock:", err)
		os.Exit(exitFailure)
	}
}

// observed runs a service with its logs, traces and metrics set up.
func observed(role mtls.Role, run func(context.Context) error) func(context.Context) error {
	return func(ctx context.Context) error {
		stop, err := export.Start(ctx, string(role))
		if err != nil {
			return err
		}
		defer stop()
		return run(ctx)
	}
}
