package main

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/origin"
)

// refillDelay is the worker's.
const refillDelay = 100 * time.Millisecond

// warm makes a VM as a worker's pool does.
func (v *bare) warm(ctx context.Context) (*machine.Machine, error) {
	m, err := v.host.Restore(ctx, v.hw, v.origin, true)
	if err != nil {
		return nil, err
	}
	return m, errors.Join(origin.Warm(ctx, m), m.Foreground())
}

// poolBlock resumes VMs from a pool that refills meanwhile, and gives them no identity, network or record.
func (v *bare) poolBlock(ctx context.Context, into *samples) error {
	ready := make(chan *machine.Machine, poolSize+blockSize)
	var refills errgroup.Group
	refill := func() error {
		m, err := v.warm(ctx)
		ready <- m
		return err
	}
	for range poolSize {
		if err := refill(); err != nil {
			return err
		}
	}
	block(ctx, func() {
		m := <-ready
		start := time.Now()
		refills.Go(func() error { time.Sleep(refillDelay); return refill() })
		if m != nil {
			into.note(bareResume, start, errors.Join(m.VM().Resume(ctx), runTrue(ctx, airlockv1.NewProcessServiceClient(m.Agent()), "bare")))
			refills.Go(m.Destroy)
		}
	})
	err := refills.Wait()
	for len(ready) > 0 {
		if m := <-ready; m != nil {
			err = errors.Join(err, m.Destroy())
		}
	}
	return err
}

func (v *bare) missOnce(ctx context.Context, into *samples) {
	start := time.Now()
	m, err := v.restoreAndRun(ctx, v.origin)
	if into.note(bareRestore, start, err); m != nil {
		_ = m.Destroy() // Clearing the host tries again.
	}
}
