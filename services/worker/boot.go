package worker

import (
	"context"
	"log/slog"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/origin"
)

// growDeadline covers a terabyte under emulation.
const growDeadline = 10 * time.Minute

// startup is the run of a template's start command after a boot.
type startup struct {
	// step is that of the order that let the sandbox run.
	step int64
	// done is closed once err is set.
	done chan struct{}
	err  error
}

// prepareBoot starts the systemd of a guest that has just booted. What its
// template starts besides waits for the network, and so for the order to run.
func prepareBoot(ctx context.Context, vm VM, record *sandboxRecord, warm *airlockv1.WarmStart) error {
	// A build wants the files alone.
	if record.ForBuild || !origin.Starts(warm) {
		return nil
	}
	if warm.Systemd {
		if err := vm.StartSystemd(ctx); err != nil {
			// The sandbox runs without it, so that its owner can mend that. Waiting for systemd then says so.
			slog.WarnContext(ctx, "a guest did not start systemd", "error", err)
			warm = proto.CloneOf(warm)
			warm.Timeout = durationpb.New(time.Second)
		}
	}
	var err error
	record.WarmStart, err = proto.Marshal(warm)
	return err
}

// growToShape is for a disk that was saved before its sandbox was resized. One that
// cannot grow fails only the start that asked for that, so that its files stay in reach.
func (s *sandbox) growToShape(ctx context.Context, vm VM, mib int32, must bool) error {
	if !must && vm.DiskMiB() >= int(mib) {
		return nil
	}
	err := vm.Grow(ctx, int(mib))
	if err != nil && !must {
		s.logFailure(ctx, slog.LevelWarn, "a guest keeps its smaller disk", err)
		return nil
	}
	return err
}

// beginStartup runs the start command that a boot still owes, if any. It needs s.control.
func (w *Worker) beginStartup(s *sandbox) {
	warm := new(airlockv1.WarmStart)
	if s.WarmStart == nil || s.Held || s.startup.Load() != nil || proto.Unmarshal(s.WarmStart, warm) != nil {
		return
	}
	run := &startup{step: s.Step, done: make(chan struct{})}
	s.startup.Store(run)
	_, end := s.activity.begin()
	go func() {
		defer close(run.done)
		defer end()
		defer daemon.Recover(s.life, "a start command", &run.err)
		run.err = s.vm.AwaitStart(s.life, warm)
		_, alive := w.control(s)
		defer s.control.Unlock()
		if alive && s.life.Err() == nil {
			s.WarmStart = nil
			_ = s.vm.Keep(s.sandboxRecord) // If this fails, the next worker finds the same command again.
		}
	}()
}

// awaitStartup says how the start command went, if the order of this step has begun it.
func (s *sandbox) awaitStartup(step int64) error {
	run := s.startup.Load()
	if run == nil || run.step != step {
		return nil
	}
	<-run.done
	return run.err
}

// grow gives the disk's size, or zero if the sandbox is not running.
func (w *Worker) grow(s *sandbox, mib int32) (int32, error) {
	phase, _ := w.control(s)
	defer s.control.Unlock()
	if phase != fleetv1.SandboxStatus_RUNNING {
		return 0, nil
	}
	s.activity.touch()
	ctx, cancel := s.withPatience(s.life, growDeadline)
	defer cancel()
	if err := s.vm.Grow(ctx, int(mib)); err != nil {
		return 0, err
	}
	return mib, nil
}
