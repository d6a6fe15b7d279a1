package main

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/machine"
)

const (
	poolSize = 4
	// blockSize arrivals go to one contender, and then to the next, so that drift hits all alike.
	blockSize = 10

	pooled, pooledAndTrue = "create, pool hit", "create and first true, pool hit"
	missed, missedAndTrue = "create, pool miss", "create and first true, pool miss"
	outran, outranAndTrue = "create, pool not yet refilled", "create and first true, pool not yet refilled"
	bareResume            = "resume and first true, bare"
	bareRestore           = "restore of an origin and first true, bare"
	dockerRun, runscDo    = "docker run --rm IMAGE true", "runsc do true"
)

// cycle creates, runs true and deletes. A create that should hit the pool and does not is counted apart.
func (b *bench) cycle(ctx context.Context, start time.Time, wantHit bool, into *samples) {
	sb, err := b.create(ctx)
	created, answered := missed, missedAndTrue
	switch {
	case sb.GetPoolHit(), wantHit && err != nil:
		created, answered = pooled, pooledAndTrue
	case wantHit:
		created, answered = outran, outranAndTrue
	}
	if into.note(created, start, err); err != nil {
		return
	}
	into.note(answered, start, runTrue(ctx, b.stack.Client, sb.Id))
	start = time.Now()
	into.note("delete", start, b.remove(ctx, sb))
}

// block has one arrival a second. One that the last held up is timed from when it was due.
func block(ctx context.Context, arrive func(start time.Time)) {
	due := time.Now()
	for i := 0; i < blockSize && ctx.Err() == nil; i++ {
		if due = due.Add(time.Second); time.Now().After(due) {
			arrive(due)
		} else if daemon.Sleep(ctx, time.Until(due)) {
			arrive(time.Now())
		}
	}
}

func (b *bench) creates(ctx context.Context) error {
	got := new(samples)
	peers := map[string]func() error{dockerRun: b.dockerRun(ctx), runscDo: b.runscDo(ctx)}
	err := b.withBare(ctx, func(v *bare, m *machine.Machine) error {
		if err := m.Pause(ctx); err != nil {
			return err
		}
		for round := range max(1, b.samples/3) {
			err := b.ourBlock(ctx, poolSize, "pool hit", got)
			if err = cmp.Or(err, v.poolBlock(ctx, got)); err == nil && round%3 == 0 {
				err = b.ourBlock(ctx, 0, "pool miss", got)
				block(ctx, func(start time.Time) { v.missOnce(ctx, start, got) })
			}
			if err != nil {
				return err
			}
			for _, name := range []string{dockerRun, runscDo} {
				if peers[name] != nil && round%3 == 0 {
					block(ctx, func(start time.Time) { got.note(name, start, peers[name]()) })
				}
			}
		}
		return ctx.Err()
	})
	of := b.report.addAll(got, pooled, pooledAndTrue, outran, outranAndTrue, bareResume, missed, missedAndTrue, bareRestore, "delete", dockerRun, runscDo)
	b.report.atMost("create: failures", got.failures(), 0)
	b.report.atMost("pooled create / docker run", of[pooled].P50/of[dockerRun].P50, 0.02)
	b.report.atMost("pooled create, p99 / p50", of[pooled].P99/of[pooled].P50, 2.5)
	b.report.atMost("pooled create and first true / bare", of[pooledAndTrue].P50/of[bareResume].P50, 1.2)
	b.report.atMost("pooled create and first true / docker run", of[pooledAndTrue].P50/of[dockerRun].P50, 0.25)
	b.report.atMost("pooled create and first true / runsc do", of[pooledAndTrue].P50/of[runscDo].P50, 1)
	b.report.atMost("pool miss and first true / bare", of[missedAndTrue].P50/of[bareRestore].P50, 1.2)
	return err
}

func (b *bench) ourBlock(ctx context.Context, pool int32, kind string, into *samples) error {
	if err := b.stack.FillPool(ctx, pool); err != nil {
		return err
	}
	before, err1 := b.readPhases(ctx)
	block(ctx, func(start time.Time) { b.cycle(ctx, start, pool > 0, into) })
	after, err2 := b.readPhases(ctx)
	b.report.addPhases(kind, before, after)
	// The next contender has the machine to itself.
	return errors.Join(err1, err2, b.stack.FillPool(ctx, pool))
}
