package simulation

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/airlock/airlock/pkg/bus"
)

// createFromPool makes a sandbox whose guest is configured only after before has returned.
func (f *fleet) createFromPool(before func(context.Context) error) *sandboxModel {
	f.t.Helper()
	time.Sleep(2 * bus.BeatInterval) // The pools fill, and the schedulers hear of that.
	f.with(func() {
		for _, h := range f.hosts {
			h.onConfigure = before
		}
	})
	s, err := f.create("default", 0)
	check(f.t, err)
	equal(f.t, "pool hit", f.sandbox(s).PoolHit, true)
	return s
}

func TestTheFirstCallWaitsUntilItsGuestIsConfigured(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		slow := make(chan struct{})
		s := f.createFromPool(func(context.Context) error {
			<-slow
			return nil
		})
		time.AfterFunc(500*time.Millisecond, func() { close(slow) })
		check(f.t, f.write(as(s.tenant), 0, s))
	})
}

func TestTheNextWorkerConfiguresAGuestWhoseCreateWasAnswered(t *testing.T) {
	for name, end := range map[string]func(*host){
		"killed":  func(h *host) { h.fleet.with(h.killWorker) },
		"stopped": (*host).stopWorker,
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, 1, func(f *fleet) {
				s := f.createFromPool(func(ctx context.Context) error {
					<-ctx.Done()
					return ctx.Err()
				})
				h := f.hostOf(s)
				end(h)
				f.with(func() { h.onConfigure = nil })
				h.startWorker()
				check(f.t, f.write(as(s.tenant), 0, s))
				equal(f.t, "its state", f.row(s.id).State, "running")
			})
		})
	}
}

func TestAStoppingWorkerConfirmsNoPauseOfAGuestThatItLeavesUnconfigured(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		s := f.createFromPool(func(ctx context.Context) error {
			<-ctx.Done()
			return ctx.Err()
		})
		h := f.hostOf(s)
		paused := make(chan error)
		go func() { paused <- f.pause(s, 0) }()
		time.Sleep(500 * time.Millisecond) // The order waits at the worker.
		locked(f, func() *workerProcess { return h.process }).stop()
		time.Sleep(500 * time.Millisecond) // It can still answer.
		equal(f.t, "its state", f.row(s.id).State, "pausing")
		h.stopWorker()
		f.with(func() { h.onConfigure = nil })
		h.startWorker()
		check(f.t, <-paused)
	})
}

func TestAGuestThatCannotBeConfiguredFailsAndRestarts(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		refuse := make(chan struct{})
		s := f.createFromPool(func(context.Context) error {
			<-refuse
			return errors.New("refused")
		})
		h := f.hostOf(s)
		f.with(func() {
			s.crashed = true
			h.onConfigure = nil
		})
		close(refuse)
		if err := f.write(as(s.tenant), 0, s); err == nil || !strings.Contains(err.Error(), s.id) {
			f.t.Errorf("a call gave %v", err)
		}
		f.awaitSandbox(s, "failed")
		check(f.t, f.restart(s, 0))
		check(f.t, f.write(as(s.tenant), 0, s))
	})
}
