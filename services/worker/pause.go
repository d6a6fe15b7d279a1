package worker

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
)

const (
	// syncDeadline bounds the wait for a guest's disk. What is unwritten is in its memory anyway.
	syncDeadline = 2 * time.Second
	// patientSyncDeadline is for a disk that may be booted without that memory.
	patientSyncDeadline = time.Minute
	// youngCall is how long a call that has just begun may hold up a pause.
	youngCall = time.Second
)

// halt and proceed stop and start the CPUs. Neither is cut short by our own
// stopping. They need s.control.
func (s *sandbox) halt() error {
	ctx, cancel := s.withPatience(context.Background(), controlDeadline)
	defer cancel()
	s.liveness.standStill(true)
	return s.vm.Pause(ctx)
}

func (s *sandbox) proceed() error {
	ctx, cancel := s.withPatience(context.Background(), controlDeadline)
	defer cancel()
	if err := s.vm.Resume(ctx); err != nil {
		return err
	}
	s.liveness.standStill(false)
	ctx, cancel = s.withPatience(s.life, controlDeadline)
	defer cancel()
	if err := s.vm.SetClock(ctx); err != nil && s.life.Err() == nil {
		slog.Warn("a guest's clock was not set", "sandbox", s.ID, "error", err)
	}
	return nil
}

// syncDisk makes it likelier that the disk would boot without the memory.
// Only a guest that still answers gets the time that patient allows.
func (s *sandbox) syncDisk(patient bool) {
	ctx, cancel := s.withPatience(s.life, syncDeadline)
	defer cancel()
	if s.vm.Sync(ctx) == nil || !patient {
		return
	}
	ctx, cancel = s.withPatience(s.life, syncDeadline)
	defer cancel()
	if s.vm.AwaitAgent(ctx) != nil {
		return
	}
	ctx, cancel = s.withPatience(s.life, patientSyncDeadline)
	defer cancel()
	_ = s.vm.SyncOwnDisk(ctx)
}

// alignWithRecord finishes what the worker before us may have left half done.
func (w *Worker) alignWithRecord(s *sandbox) {
	act := s.proceed
	if s.Paused || s.Quarantined {
		act = s.halt
	}
	if err := act(); err != nil {
		s.logFailure(s.life, slog.LevelError, "an adopted VM did not obey", err)
		// The scheduler then keeps ordering it to run.
		w.shift(s, fleetv1.SandboxStatus_RUNNING, fleetv1.SandboxStatus_PAUSED)
	}
	if !s.Paused && !s.Quarantined {
		w.beginStartup(s)
	}
}

// control takes s.control, and reports whether there is a VM to act on.
func (w *Worker) control(s *sandbox) (phase fleetv1.SandboxStatus_Phase, alive bool) {
	<-s.started
	if cancel := s.cancelPageOut.Load(); cancel != nil {
		(*cancel)()
	}
	s.control.Lock()
	phase = w.phaseOf(s)
	if s.OwedEpoch != 0 {
		return phase, false // It is ending, or is left to the next worker.
	}
	return phase, phase == fleetv1.SandboxStatus_RUNNING || phase == fleetv1.SandboxStatus_PAUSED || phase == fleetv1.SandboxStatus_QUARANTINED
}

// pause holds a sandbox until a later order, through our own death too. So a
// suspend can count on its guest doing nothing after the capture.
func (w *Worker) pause(s *sandbox, step int64, order *fleetv1.Order_Pause) error {
	w.markUnknown(s, false) // An adoption begins so.
	phase, alive := w.control(s)
	defer s.control.Unlock()
	if !alive || step < s.Step {
		return nil
	}
	running, idleFor := phase == fleetv1.SandboxStatus_RUNNING, time.Duration(order.IfIdleMillis)*time.Millisecond
	if idleFor > 0 && running {
		s.sampleActivity()
	}
	// Under the lock that admits calls.
	w.mu.Lock()
	inUse := idleFor > 0 && s.activity.idle(!running) < idleFor
	if !inUse && s.phase == phase {
		s.phase = fleetv1.SandboxStatus_PAUSED
	}
	s.pausedForRestart = order.ForRestart
	w.mu.Unlock()
	if phase == fleetv1.SandboxStatus_QUARANTINED {
		w.beatNow.Send()
	}
	if inUse {
		return apierr.WrongState.New("it is in use")
	}
	if running {
		s.activity.awaitYoungCalls(youngCall)
	}
	if running && order.Sync {
		s.syncDisk(order.Patient)
		s.Unsynced = w.syncVolumes(s) != nil // A guest must not be able to refuse a pause.
	}
	if running && idleFor == 0 {
		s.activity.touch()
	}
	s.Step, s.Paused, s.Quarantined = step, true, false
	err := s.vm.Keep(s.sandboxRecord)
	if err == nil {
		err = s.halt()
	}
	return err
}

// run lets a sandbox go on, and brings its guest up to date before any call.
func (w *Worker) run(s *sandbox, step int64) error {
	phase, alive := w.control(s)
	defer s.control.Unlock()
	if !alive || step < s.Step {
		return nil
	}
	s.Step = step
	if err := w.release(s); err != nil {
		return err
	}
	if phase == fleetv1.SandboxStatus_RUNNING {
		w.beginStartup(s)
		return nil
	}
	s.Paused, s.Quarantined = false, false
	if err := s.vm.Keep(s.sandboxRecord); err != nil {
		s.logFailure(s.life, slog.LevelWarn, "a resume was not noted", err) // The next worker would be told.
	}
	if err := s.proceed(); err != nil {
		return err
	}
	w.updateGuest(s)
	if err := w.finishGrowth(s); err != nil {
		s.logFailure(s.life, slog.LevelWarn, "a volume did not grow", err)
	}
	s.activity.touch()
	w.shift(s, phase, fleetv1.SandboxStatus_RUNNING)
	w.beginStartup(s)
	return nil
}

// quarantine pauses a VM that the record does not know. It may be someone's work.
func (w *Worker) quarantine(s *sandbox) error {
	phase, alive := w.control(s)
	defer s.control.Unlock()
	if !alive {
		w.markUnknown(s, true)
		return nil
	}
	w.shift(s, phase, fleetv1.SandboxStatus_QUARANTINED)
	s.Quarantined = true
	return errors.Join(s.vm.Keep(s.sandboxRecord), s.halt())
}
