package main

import (
	"context"
	"errors"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/machine"
)

const (
	inBurst, wholeBurst = "create in a burst", "the whole burst"
	bareBurst           = "as many resumed at once until each answers, bare"
	dockerBesidePool    = dockerRun + ", beside that pool"
)

// burst asks for a whole pool at once.
func (b *bench) burst(ctx context.Context) error {
	n, got, docker, misses := b.scaled(100), new(samples), b.dockerRun(ctx), 0
	err := b.withBare(ctx, func(v *bare, m *machine.Machine) error {
		if err := m.VM().Pause(ctx); err != nil {
			return err
		}
		for range 3 {
			if err := b.stack.FillPool(ctx, int32(n)); err != nil {
				return err
			}
			for i := 0; i < blockSize && docker != nil; i++ {
				start := time.Now()
				got.note(dockerBesidePool, start, docker())
			}
			hits, err := b.ourBurst(ctx, n, got)
			if misses += n - hits; err != nil {
				return err
			}
			if err := errors.Join(b.stack.FillPool(ctx, 0), v.burst(ctx, n, got)); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	of := b.report.addAll(got, inBurst, wholeBurst, bareBurst, dockerBesidePool)
	b.report.atMost("burst: failures and pool misses", float64(misses), 0)
	b.report.atMost("burst: until all are answered / docker run", of[wholeBurst].P50/of[dockerBesidePool].P50, 2)
	return nil
}

func (b *bench) ourBurst(ctx context.Context, n int, into *samples) (hits int, err error) {
	made, start := make([]*airlockv1.Sandbox, n), time.Now()
	into.note(wholeBurst, start, atOnce(n, func(i int) (err error) {
		made[i], err = b.create(ctx)
		into.note(inBurst, start, err)
		return err
	}))
	for _, sb := range made {
		if sb.GetPoolHit() {
			hits++
		}
	}
	return hits, each(made, func(sb *airlockv1.Sandbox) error {
		return errors.Join(runTrue(ctx, b.stack.Client, sb.Id), b.remove(ctx, sb))
	})
}

// burst makes the emptiest call that shows a guest to be ready, and refills nothing.
func (v *bare) burst(ctx context.Context, n int, into *samples) (err error) {
	pool := make([]*machine.Machine, n)
	for i := range pool {
		if pool[i], err = v.warm(ctx); err != nil {
			return err
		}
	}
	start := time.Now()
	into.note(bareBurst, start, atOnce(n, func(i int) error { return errors.Join(pool[i].VM().Resume(ctx), pool[i].AwaitAgent(ctx)) }))
	return atOnce(n, func(i int) error { return pool[i].Destroy() })
}
