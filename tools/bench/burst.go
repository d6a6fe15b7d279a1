package main

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

// burst asks for a whole pool at once.
func (b *bench) burst(ctx context.Context) error {
	const one, whole = "create in a burst", "the whole burst"
	made, got, docker := make([]*airlockv1.Sandbox, b.scaled(100)), new(samples), b.dockerRun(ctx)
	misses := 0.0
	for range 3 {
		if err := b.stack.FillPool(ctx, int32(len(made))); err != nil {
			return err
		}
		for i := 0; i < blockSize && docker != nil; i++ {
			start := time.Now()
			got.note(dockerRun+", beside that pool", start, docker())
		}
		var all sync.WaitGroup
		start := time.Now()
		for i := range made {
			all.Go(func() {
				var err error
				made[i], err = b.create(ctx)
				got.note(one, start, err)
			})
		}
		all.Wait()
		got.note(whole, start, nil)
		for _, sb := range made {
			if !sb.GetPoolHit() {
				misses++
			}
		}
		if err := each(made, func(sb *airlockv1.Sandbox) error {
			return errors.Join(runTrue(ctx, b.stack.Client, sb.Id), b.remove(ctx, sb))
		}); err != nil {
			return err
		}
	}
	of := b.report.addAll(got, one, whole, dockerRun+", beside that pool")
	b.report.atMost("burst: failures and pool misses", misses, 0)
	b.report.atMost("burst: until all are answered / docker run", of[whole].P50/of[dockerRun+", beside that pool"].P50, 2)
	return nil
}
