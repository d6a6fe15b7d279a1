// Command simulate measures placement in a large fleet. Its workers speak the real
// protocol to a real scheduler, Postgres and NATS server, and start no VM.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"strconv"
	"syscall"
	"text/tabwriter"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/testenv"
)

type options struct {
	workers, sandboxes, rate int
	length                   time.Duration
}

func main() {
	var o options
	flag.IntVar(&o.workers, "workers", 1000, "workers in the large fleet; the small one has a tenth")
	flag.IntVar(&o.sandboxes, "sandboxes", 100_000, "running sandboxes that it starts with; likewise")
	flag.IntVar(&o.rate, "rate", 500, "creates a second at which latency is measured")
	flag.DurationVar(&o.length, "for", 30*time.Second, "how long each measurement lasts")
	flag.Parse()
	slog.SetLogLoggerLevel(slog.LevelWarn) // Or each worker would announce itself.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := compare(ctx, o); err != nil {
		fmt.Fprintln(os.Stderr, "simulate:", err)
		os.Exit(1)
	}
}

func compare(ctx context.Context, large options) error {
	if large.workers < 10 || large.sandboxes < 0 || large.rate < 1 || large.length < time.Second || flag.NArg() > 0 {
		return errors.New("want at least 10 workers, a rate of 1 and a second to measure, and no arguments")
	}
	small := large
	small.workers, small.sandboxes = large.workers/10, large.sandboxes/10
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "WORKERS\tSANDBOXES\tOFFERED/S\tPLACED/S\tP50\tP90\tP99\tFAILED\tMOST/S\n")
	var tails []time.Duration
	for _, o := range []options{small, large} {
		paced, flat, err := simulate(ctx, o)
		if err != nil {
			return err
		}
		tails = append(tails, paced.quantile(0.99))
		fmt.Fprintf(table, "%d\t%d\t%d\t%.0f\t%s\t%s\t%s\t%d\t%.0f\n", o.workers, o.sandboxes, o.rate, paced.perSecond(),
			paced.quantile(0.5), paced.quantile(0.9), paced.quantile(0.99), paced.failed+flat.failed, flat.perSecond())
	}
	fmt.Fprintf(table, "\nOn %d cores, the large fleet's p99 is %.2f times the small one's.\n", runtime.NumCPU(), float64(tails[1])/float64(tails[0]))
	return table.Flush()
}

// simulate measures creates at a steady rate, and then as fast as they go.
func simulate(ctx context.Context, o options) (paced, flat *tally, err error) {
	fleet, err := testenv.NewFleet(ctx, 1)
	if err != nil {
		return nil, nil, err
	}
	defer fleet.Close()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	gateway, err := fleet.Authority.Identity(mtls.Gateway, "simulate", 24*time.Hour)
	if err != nil {
		return nil, nil, err
	}
	conn, err := gateway.Dial(fleet.Schedulers, mtls.Scheduler)
	if err != nil {
		return nil, nil, err
	}
	defer conn.Close()
	fmt.Fprintf(os.Stderr, "Joining %d workers, and placing %d sandboxes\n", o.workers, o.sandboxes)
	workers, err := joinWorkers(ctx, fleet, o.workers)
	if err != nil {
		return nil, nil, err
	}
	l := load{airlockv1.NewSandboxServiceClient(conn)}
	filled := l.flatOut(ctx, func(begun int) bool { return begun <= o.sandboxes })
	if filled.failed > 0 {
		return nil, nil, fmt.Errorf("%d creates failed while filling, the last with: %w", filled.failed, filled.problem)
	}
	fmt.Fprintln(os.Stderr, "Measuring")
	paced = l.paced(ctx, o.rate, o.length)
	end := time.Now().Add(o.length)
	flat = l.flatOut(ctx, func(int) bool { return time.Now().Before(end) })
	if err := cmp.Or(paced.problem, flat.problem); err != nil {
		fmt.Fprintln(os.Stderr, "A create failed:", err)
	}
	return paced, flat, cmp.Or(ctx.Err(), checkAgreement(ctx, fleet, workers))
}

// checkAgreement makes sure that what was counted did happen.
func checkAgreement(ctx context.Context, fleet *testenv.Fleet, workers []*worker) error {
	held := 0
	for _, w := range workers {
		held += len(w.describe(true).Sandboxes)
	}
	recorded, err := fleet.Postgres.Query(ctx, "SELECT count(*) FROM sandboxes WHERE state = 'running'")
	if err == nil && recorded != strconv.Itoa(held) {
		err = fmt.Errorf("the record has %s running sandboxes, and the workers %d", recorded, held)
	}
	return err
}
