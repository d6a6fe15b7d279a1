// Command bench measures a stack of its own through the public API. Machines
// differ, so each target is a ratio or difference to a peer in the same run:
// Docker, the bare VMM, or the same call made straight to the guest's agent.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"regexp"
	"syscall"

	"github.com/airlock/airlock/pkg/mocknet"
	"github.com/airlock/airlock/pkg/testenv"
)

type bench struct {
	stack   *testenv.Stack
	mocks   *mocknet.Net
	dir     string
	samples int
	report  report
}

func main() {
	asJSON := flag.Bool("json", false, "print JSON")
	samples := flag.Int("n", 30, "creates to time, at one a second")
	only := flag.String("only", "", "run only the parts that match: create, commands, transfers, egress, lifecycle, snapshots, templates")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, *samples, *only, *asJSON)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, samples int, only string, asJSON bool) (err error) {
	wanted, err := regexp.Compile(only)
	if err != nil || samples < 1 {
		return errors.Join(errors.New("want -n above zero, and a regular expression for -only"), err)
	}
	// All that is measured stays in a namespace with no uplink.
	if err := mocknet.Isolate(); err != nil {
		return err
	}
	b := &bench{samples: samples, report: report{Hardware: hardware()}}
	// Not /tmp, which may be in memory: a create waits for Postgres's disk.
	if b.dir, err = os.MkdirTemp("/var/tmp", "airlock-bench-"); err != nil {
		return err
	}
	defer os.RemoveAll(b.dir)
	if b.mocks, err = mocknet.Start(b.dir); err != nil {
		return err
	}
	if b.stack, err = testenv.NewStack(b.dir+"/home", b.mocks.Settings...); err != nil {
		return err
	}
	if err := b.stack.Up(); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, b.stack.Down()) }()

	for _, part := range []struct {
		name string
		run  func(context.Context) error
	}{{"create", b.creates}, {"commands", b.commands}, {"transfers", b.transfers}, {"egress", b.egress}, {"lifecycle", b.lifecycle}, {"snapshots", b.snapshots}, {"templates", b.templates}} {
		if wanted.MatchString(part.name) {
			fmt.Fprintln(os.Stderr, "measuring", part.name)
			if err := part.run(ctx); err != nil {
				return fmt.Errorf("%s: %w", part.name, err)
			}
		}
	}
	return b.report.print(os.Stdout, asJSON)
}
