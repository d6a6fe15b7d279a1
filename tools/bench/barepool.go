package main

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/origin"
	"github.com/airlock/airlock/pkg/template"
)

// refillDelay is the worker's.
const refillDelay = 100 * time.Millisecond

// warm makes a VM as a worker's pool does.
func (v *bare) warm(ctx context.Context) (*machine.Machine, error) {
	m, err := v.host.Restore(ctx, v.hw, v.origin, true)
	if err != nil {
		return nil, err
	}
	return m, errors.Join(origin.WarmWith(ctx, m, template.BaseEnv()), m.Foreground())
}

// poolBlock resumes VMs from a pool that refills meanwhile, and gives them no identity, network or record.
func (v *bare) poolBlock(ctx context.Context, into *samples) error {
	ready, taken := make(chan *machine.Machine, poolSize), make(chan time.Time, poolSize+blockSize)
	for range poolSize {
		taken <- time.Time{}
	}
	// As in a worker, one VM is made at a time.
	var refills errgroup.Group
	filled := make(chan struct{}, poolSize+blockSize)
	refills.Go(func() (err error) {
		for at := range taken {
			time.Sleep(time.Until(at.Add(refillDelay)))
			m, failed := v.warm(ctx)
			ready <- m
			filled <- struct{}{}
			err = errors.Join(err, failed)
		}
		return err
	})
	for range poolSize {
		<-filled
	}
	block(ctx, func(start time.Time) {
		m := <-ready
		if taken <- time.Now(); m == nil {
			return
		}
		err := m.Resume(ctx)
		if err == nil {
			err = runTrue(ctx, airlockv1.NewProcessServiceClient(m.Agent()), "bare")
		}
		into.note(bareResume, start, err)
		_ = m.Destroy() // Clearing the host tries again.
	})
	close(taken)
	err := refills.Wait()
	for len(ready) > 0 {
		if m := <-ready; m != nil {
			err = errors.Join(err, m.Destroy())
		}
	}
	return err
}

func (v *bare) missOnce(ctx context.Context, start time.Time, into *samples) {
	m, err := v.restoreAndRun(ctx, v.origin)
	if into.note(bareRestore, start, err); m != nil {
		_ = m.Destroy() // Clearing the host tries again.
	}
}
