package main

import (
	"context"
	"errors"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/machine"
)

const (
	inBurst, wholeBurst = "create and first true in a burst", "the whole burst"
	bareBurst           = "as many resumed at once until each has run true, bare"
	dockerBesidePool    = dockerRun + ", beside that pool"
)

// burst asks for a whole pool at once.
func (b *bench) burst(ctx context.Context) error {
	n, got, docker, misses := b.scaled(100), new(samples), b.dockerRun(ctx), 0
	err := b.withBare(ctx, func(v *bare, m *machine.Machine) error {
		if err := m.Pause(ctx); err != nil {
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
	b.report.atMost("burst: until all have run true / bare", of[wholeBurst].P50/of[bareBurst].P50, 1.3)
	return nil
}

func (b *bench) ourBurst(ctx context.Context, n int, into *samples) (hits int, err error) {
	made, start := make([]*airlockv1.Sandbox, n), time.Now()
	into.note(wholeBurst, start, atOnce(n, func(i int) (err error) {
		if made[i], err = b.create(ctx); err == nil {
			err = runTrue(ctx, b.stack.Client, made[i].Id)
		}
		into.note(inBurst, start, err)
		return err
	}))
	for _, sb := range made {
		if sb.GetPoolHit() {
			hits++
		}
	}
	return hits, each(made, func(sb *airlockv1.Sandbox) error { return b.remove(ctx, sb) })
}

// burst gives its guests no identity, network or record, and refills nothing.
func (v *bare) burst(ctx context.Context, n int, into *samples) (err error) {
	pool := make([]*machine.Machine, n)
	for i := range pool {
		if pool[i], err = v.warm(ctx); err != nil {
			return err
		}
	}
	start := time.Now()
	into.note(bareBurst, start, atOnce(n, func(i int) error {
		if err := pool[i].Resume(ctx); err != nil {
			return err
		}
		return runTrue(ctx, airlockv1.NewProcessServiceClient(pool[i].Agent()), "bare")
	}))
	return atOnce(n, func(i int) error { return pool[i].Destroy() })
}
