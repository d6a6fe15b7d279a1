package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

// snapshots takes each of a new sandbox, so that it finds few chunks stored already.
func (b *bench) snapshots(ctx context.Context) error {
	if err := b.stack.FillPool(ctx, 0); err != nil {
		return err
	}
	c := b.stack.Client
	var sb *airlockv1.Sandbox
	var steps []step
	added := map[int32][]float64{}
	name := func(memory int32) string { return fmt.Sprintf("snapshot of an idle %d MiB guest", memory) }
	for _, memory := range []int32{512, 2048} {
		steps = append(steps,
			step{"", func() (err error) {
				if sb, err = c.CreateSandbox(ctx, &airlockv1.CreateSandboxRequest{MemoryMib: &memory}); err != nil {
					return err
				}
				return runTrue(ctx, c, sb.Id)
			}},
			step{name(memory), func() error {
				snapshot, err := c.CreateSnapshot(ctx, &airlockv1.CreateSnapshotRequest{SandboxId: sb.Id})
				added[memory] = append(added[memory], float64(snapshot.GetAddedBytes())/mib)
				return err
			}},
			step{"", func() error { return b.remove(ctx, sb) }})
	}
	got, err := b.inTurn(max(1, b.samples/3), steps...)
	if err != nil {
		return err
	}
	b.report.atMost("snapshot: 2 GiB guest / 512 MiB guest", got[name(2048)]/got[name(512)], 2)
	b.report.atMost("stored for an idle 2 GiB guest, MiB", b.report.add(name(2048)+", stored", "MiB", added[2048]), 16)
	return b.standstill(ctx)
}

// standstill is the longest that a call waits during a snapshot of much new data.
func (b *bench) standstill(ctx context.Context) error {
	c := b.stack.Client
	sb, err := b.create(ctx)
	if err != nil {
		return err
	}
	var waits []float64
	_, err = b.inTurn(max(1, b.samples/6),
		step{"", func() error {
			return failure(c.Exec(ctx, &airlockv1.ExecRequest{SandboxId: sb.Id, Command: "head -c 128M /dev/urandom >/dev/shm/data"}))
		}},
		step{"snapshot of 128 MiB of new data", func() error {
			longest, err := b.longestWait(ctx, sb.Id)
			waits = append(waits, longest)
			return err
		}})
	if err == nil {
		b.report.add("the guest's standstill in that", "ms", waits[1:])
	}
	return errors.Join(err, b.remove(ctx, sb))
}

// longestWait takes a snapshot, and says how many milliseconds the slowest call to the guest took meanwhile.
func (b *bench) longestWait(ctx context.Context, sandbox string) (longest float64, err error) {
	c := b.stack.Client
	done := make(chan error, 1)
	go func() { done <- failure(c.CreateSnapshot(ctx, &airlockv1.CreateSnapshotRequest{SandboxId: sandbox})) }()
	for ; len(done) == 0 && err == nil; time.Sleep(5 * time.Millisecond) {
		start := time.Now()
		err = failure(c.ListProcesses(ctx, &airlockv1.ListProcessesRequest{SandboxId: sandbox}))
		longest = max(longest, millisSince(start))
	}
	return longest, errors.Join(err, <-done)
}
