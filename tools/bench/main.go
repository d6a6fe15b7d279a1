// Command bench measures a stack of its own through the public API. Machines
// differ, so each target is a ratio or difference to a peer in the same run:
// Docker, gVisor, the bare VMM, or the same call made straight to the guest's agent.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"regexp"
	"sync"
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
	// daemons are the peers', which end with the part that started them.
	daemons sync.WaitGroup
}

const defaultSamples = 30

func main() {
	asJSON := flag.Bool("json", false, "print JSON")
	jsonFile := flag.String("save", "", "also write the JSON to this `file`")
	samples := flag.Int("n", defaultSamples, "scales the counts of sandboxes and rounds; less is quicker, and rougher")
	only := flag.String("only", "", "run only the parts that match: idle, create, burst, soak, commands, transfers, egress, lifecycle, snapshots, templates, "+
		"workspace, cold, tree, views, restarts, services, scp, volumes, downloads, sdks, neighbours, branches")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, *samples, *only, *asJSON, *jsonFile)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, samples int, only string, asJSON bool, jsonFile string) (err error) {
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
	room := b.scaled(256) + 16
	if b.stack, err = testenv.NewStack(b.dir+"/home", append(b.mocks.Settings, fmt.Sprint("AIRLOCK_METRICS_LISTEN=127.0.0.1:", firstMetricsPort),
		// Idle guests touch little of what they are promised.
		fmt.Sprint("AIRLOCK_WORKER_MEMORY=", room, "G"), fmt.Sprint("AIRLOCK_WORKER_CPUS=", room), fmt.Sprint("AIRLOCK_WORKER_SANDBOXES=", room))...); err != nil {
		return err
	}
	if err := b.stack.Up(); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, b.stack.Down()) }()
	if err := b.stack.FillPool(ctx, poolSize); err != nil {
		return err
	}
	for w, err := range b.stack.Client.Workers(ctx) {
		if err != nil {
			return err
		}
		b.report.VMM = w.Vmm + " " + w.VmmVersion + map[bool]string{true: ", emulated"}[w.Emulated]
	}

	for _, part := range []struct {
		name string
		run  func(context.Context) error
	}{
		// Idle comes first, or its sandboxes would fit into heaps that other parts have grown.
		{"idle", b.idle}, {"create", b.creates}, {"burst", b.burst}, {"soak", b.soak}, {"commands", b.commands}, {"transfers", b.transfers},
		{"egress", b.egress}, {"lifecycle", b.lifecycle}, {"snapshots", b.snapshots}, {"templates", b.templates},
		{"workspace", b.workspace}, {"cold", b.cold}, {"tree", b.tree}, {"views", b.views},
		{"restarts", b.restarts}, {"services", b.services}, {"scp", b.scp}, {"volumes", b.volumes}, {"downloads", b.downloads},
		{"sdks", b.sdks}, {"neighbours", b.neighbours}, {"branches", b.realWork},
	} {
		if wanted.MatchString(part.name) {
			fmt.Fprintln(os.Stderr, "measuring", part.name)
			ctx, end := context.WithCancel(ctx)
			if failed := part.run(ctx); failed != nil {
				failed = fmt.Errorf("%s: %w", part.name, failed)
				err, b.report.Missing = errors.Join(err, failed), append(b.report.Missing, failed.Error())
			}
			end()
			b.daemons.Wait()
		}
	}
	return errors.Join(err, b.report.print(os.Stdout, asJSON), b.report.save(jsonFile))
}
