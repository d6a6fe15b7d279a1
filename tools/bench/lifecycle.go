package main

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/machine"
)

// step is a part of a round. One without a name is not timed.
type step struct {
	name string
	run  func() error
}

// inTurn runs steps round after round, the first only to warm up, and returns the medians by name.
func (b *bench) inTurn(rounds int, steps ...step) (map[string]float64, error) {
	times := make([][]float64, len(steps))
	for range rounds + 1 {
		for i, s := range steps {
			start := time.Now()
			if err := s.run(); err != nil {
				return nil, fmt.Errorf("%s: %w", s.name, err)
			}
			times[i] = append(times[i], millisSince(start))
		}
	}
	medians := map[string]float64{}
	for i, s := range steps {
		if s.name != "" {
			medians[s.name] = b.report.add(s.name, "ms", times[i][1:])
		}
	}
	return medians, nil
}

func failure[T any](_ T, err error) error { return err }

func (b *bench) lifecycle(ctx context.Context) error {
	if err := b.stack.FillPool(ctx, 0); err != nil {
		return err
	}
	return b.withBare(ctx, func(v *bare, m *machine.Machine) error {
		sb, err := b.create(ctx)
		if err == nil {
			err = runTrue(ctx, b.stack.Client, sb.Id)
		}
		if err != nil {
			return err
		}
		return errors.Join(b.pauses(ctx, sb.Id, m), b.resumes(ctx, sb.Id, v, m), b.forks(ctx, sb.Id, v, m), b.remove(ctx, sb))
	})
}

func (b *bench) pauses(ctx context.Context, id string, m *machine.Machine) error {
	c := b.stack.Client
	const ours, theirs = "pause and resume", "pause and resume, bare"
	got, err := b.inTurn(10*b.samples,
		step{ours, func() error {
			return errors.Join(failure(c.PauseSandbox(ctx, &airlockv1.PauseSandboxRequest{Id: id})), failure(c.ResumeSandbox(ctx, &airlockv1.ResumeSandboxRequest{Id: id})))
		}},
		step{theirs, func() error { return errors.Join(m.Pause(ctx), m.Resume(ctx), m.SetClock(ctx)) }})
	if err == nil {
		b.report.atMost("pause and resume - bare, ms", got[ours]-got[theirs], 10)
	}
	return err
}

func (b *bench) resumes(ctx context.Context, id string, v *bare, m *machine.Machine) error {
	saved, err := v.save(ctx, m)
	if err != nil {
		return err
	}
	c := b.stack.Client
	suspend := func() error { return failure(c.SuspendSandbox(ctx, &airlockv1.SuspendSandboxRequest{Id: id})) }
	resume := func() error {
		return errors.Join(failure(c.ResumeSandbox(ctx, &airlockv1.ResumeSandboxRequest{Id: id})), runTrue(ctx, c, id))
	}
	// The worker readies a snapshot just after its suspend.
	rest := func() error { time.Sleep(500 * time.Millisecond); return nil }
	var clone *machine.Machine
	const ours, theirs = "resume and first true, cached", "restore and first true, bare"
	got, err := b.inTurn(b.samples,
		step{"suspend", suspend}, step{"", rest}, step{ours, resume},
		step{"", suspend}, step{"", rest}, step{"", b.stack.DropCaches}, step{"resume and first true, from the store", resume},
		step{"", rest}, step{theirs, func() (err error) { clone, err = v.restoreAndRun(ctx, saved); return err }},
		step{"", func() error { return clone.Destroy() }})
	b.report.atMost("cached resume / bare", got[ours]/got[theirs], 1.5)
	return err
}

func (b *bench) forks(ctx context.Context, id string, v *bare, m *machine.Machine) error {
	const n = 10
	var children [n]*airlockv1.Sandbox
	var clones [n]*machine.Machine
	manifests := func() int {
		found, _ := filepath.Glob(b.stack.Home + "/objects/*/key-*/manifests/*")
		return len(found)
	}
	rounds, before := max(1, b.samples/6), manifests()
	const ours, theirs = "fork of 10, each answering", "a snapshot and 10 restores, bare"
	got, err := b.inTurn(rounds,
		step{ours, func() error {
			resp, err := b.stack.Client.ForkSandbox(ctx, &airlockv1.ForkSandboxRequest{Id: id, Count: new(int32(n))})
			if err != nil {
				return err
			}
			return atOnce(n, func(i int) error {
				if children[i] = resp.Children[i].GetSandbox(); children[i] == nil {
					return apierr.FromProblem(resp.Children[i].GetProblem())
				}
				return runTrue(ctx, b.stack.Client, children[i].Id)
			})
		}},
		step{"", func() error { return atOnce(n, func(i int) error { return b.remove(ctx, children[i]) }) }},
		step{theirs, func() error {
			saved, err := v.save(ctx, m)
			if err != nil {
				return err
			}
			return atOnce(n, func(i int) (err error) { clones[i], err = v.restoreAndRun(ctx, saved); return err })
		}},
		step{"", func() error { return atOnce(n, func(i int) error { return clones[i].Destroy() }) }})
	if err != nil {
		return err
	}
	b.report.atMost("fork of 10 / bare", got[ours]/got[theirs], 1.3)
	stored := float64(manifests()-before) / float64(rounds+1)
	b.report.aim("snapshots stored per fork of 10", stored, "exactly 1", stored == 1)
	return nil
}
