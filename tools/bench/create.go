package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/machine"
)

const (
	poolSize = 4
	// blockSize arrivals go to one contender, and then to the next, so that drift hits all alike.
	blockSize = 10

	pooled, pooledAndTrue = "create, pool hit", "create and first true, pool hit"
	missed, missedAndTrue = "create, pool miss", "create and first true, pool miss"
	bareResume            = "resume and first true, bare"
	bareRestore           = "restore of an origin and first true, bare"
	dockerRun, runscDo    = "docker run --rm IMAGE true", "runsc do true"
)

func (b *bench) create(ctx context.Context) (*airlockv1.Sandbox, error) {
	return b.stack.Client.CreateSandbox(ctx, &airlockv1.CreateSandboxRequest{})
}

func (b *bench) remove(ctx context.Context, sb *airlockv1.Sandbox) error {
	_, err := b.stack.Client.DeleteSandbox(ctx, &airlockv1.DeleteSandboxRequest{Id: sb.Id})
	return err
}

func runTrue(ctx context.Context, c airlockv1.ProcessServiceClient, sandbox string) error {
	resp, err := c.Exec(ctx, &airlockv1.ExecRequest{SandboxId: sandbox, Argv: []string{"true"}})
	if err == nil && resp.ExitCode != 0 {
		err = fmt.Errorf("true exited with %d", resp.ExitCode)
	}
	return err
}

// cycle creates, runs true and deletes. It counts as the hit or miss that its answer says it was.
func (b *bench) cycle(ctx context.Context, into *samples) {
	start := time.Now()
	sb, err := b.create(ctx)
	if err != nil {
		into.note(pooled, start, err)
		return
	}
	names := map[bool][2]string{true: {pooled, pooledAndTrue}, false: {missed, missedAndTrue}}[sb.PoolHit]
	into.note(names[0], start, nil)
	into.note(names[1], start, runTrue(ctx, b.stack.Client, sb.Id))
	start = time.Now()
	into.note("delete", start, b.remove(ctx, sb))
}

// block has one arrival a second.
func block(ctx context.Context, arrive func()) {
	arrivals := time.Tick(time.Second)
	for i := 0; i < blockSize && ctx.Err() == nil; i++ {
		<-arrivals
		arrive()
	}
}

func (b *bench) creates(ctx context.Context) error {
	got := new(samples)
	peers := map[string]func() error{dockerRun: b.dockerRun(ctx), runscDo: b.runscDo(ctx)}
	err := b.withBare(ctx, func(v *bare, m *machine.Machine) error {
		if err := m.VM().Pause(ctx); err != nil {
			return err
		}
		for round := range max(1, b.samples/3) {
			err := b.ourBlock(ctx, poolSize, "pool hit", got)
			if err = cmp.Or(err, v.poolBlock(ctx, got)); err == nil && round%3 == 0 {
				err = b.ourBlock(ctx, 0, "pool miss", got)
				block(ctx, func() { v.missOnce(ctx, got) })
			}
			if err != nil {
				return err
			}
			for _, name := range []string{dockerRun, runscDo} {
				for i := 0; i < blockSize && peers[name] != nil; i++ {
					start := time.Now()
					got.note(name, start, peers[name]())
				}
			}
		}
		return ctx.Err()
	})
	of := b.report.addAll(got, pooled, pooledAndTrue, bareResume, missed, missedAndTrue, bareRestore, "delete", dockerRun, runscDo)
	b.report.atMost("pooled create / docker run", of[pooled].P50/of[dockerRun].P50, 0.025)
	b.report.atMost("pooled create, p99 / p50", of[pooled].P99/of[pooled].P50, 3)
	b.report.atMost("pooled create and first true / bare", of[pooledAndTrue].P50/of[bareResume].P50, 1.25)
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
	block(ctx, func() { b.cycle(ctx, into) })
	after, err2 := b.readPhases(ctx)
	b.report.addPhases(kind, before, after)
	// The next contender has the machine to itself.
	return errors.Join(err1, err2, b.stack.FillPool(ctx, pool))
}
