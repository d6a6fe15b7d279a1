package worker

import (
	"log/slog"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
)

const (
	// answerPatience is how long a guest that is to shut down gets to show that it is not hung.
	answerPatience = 10 * time.Second
	// shutDownDeadline is above what the agent gives the guest's processes.
	shutDownDeadline = 3 * time.Minute
)

// watch reports a VM that ends by itself, and keeps its disk.
func (w *Worker) watch(s *sandbox) {
	w.tendUntilEnd(s)
	if !w.noteEnded(s) {
		return
	}
	// The scheduler records the end. So by the time that a waiting caller is let go, the record agrees with its error.
	w.reportNow.Send()
	daemon.Sleep(s.life, time.Second)
	if _, err := w.retire(s); err != nil {
		s.logFailure(s.life, slog.LevelError, "a failed sandbox was not cleaned up", err)
	}
}

// noteEnded makes way for a later generation, once a sandbox's VM is done. It is false if that is being destroyed.
func (w *Worker) noteEnded(s *sandbox) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if s.ending != "" || s.phase == fleetv1.SandboxStatus_FAILED {
		return s.ending == ""
	}
	s.failure = &airlockv1.Failure{Reason: s.vm.Reason(), Console: s.vm.Console()}
	if s.rebooted {
		s.failure.Reason = "it was stopped for a restart"
	}
	s.rebooted = s.rebooted || s.vm.Rebooted()
	if !s.rebooted {
		slog.Warn("a sandbox failed", "sandbox", s.ID, "reason", s.failure.Reason)
	}
	s.unknownDisk = s.phase == fleetv1.SandboxStatus_QUARANTINED
	s.phase = fleetv1.SandboxStatus_FAILED
	delete(w.sandboxes, s.ID)
	w.ended[s.Placement] = s
	return true
}

// retire frees all that a sandbox's VM has held, but its disk. It may be called again.
func (w *Worker) retire(s *sandbox) (KeptDisk, error) {
	s.retiring.Lock()
	defer s.retiring.Unlock()
	if s.disk != nil {
		return s.disk, nil
	}
	w.egress.drop(s.Placement)
	disk, err := s.vm.Retire()
	if err != nil {
		return nil, err
	}
	s.disk = disk
	w.pools.giveBack(s.Shape.MemoryMiB)
	return disk, nil
}

// keptDisk finds what is left of a placement.
func (w *Worker) keptDisk(p Placement) (KeptDisk, error) {
	w.mu.Lock()
	s := w.ended[p]
	gone := s == nil || s.ending != ""
	w.mu.Unlock()
	if gone {
		return nil, apierr.WrongState.New("worker %s no longer has the disk of sandbox %s", w.config.Name, p.ID)
	}
	return w.retire(s)
}

// stop ends a sandbox's VM for a restart. A guest that answers is shut down in good order first.
func (w *Worker) stop(s *sandbox, step int64) {
	phase, alive := w.control(s)
	defer s.control.Unlock()
	if !alive || step < s.Step {
		return
	}
	s.Step = step
	w.mu.Lock()
	if s.phase == phase {
		s.phase = fleetv1.SandboxStatus_STOPPING
		s.rebooted = true
	}
	w.mu.Unlock()
	if err := w.shutDown(s, phase); err != nil && !s.vm.Ended() {
		s.logFailure(s.life, slog.LevelWarn, "a guest did not shut down in good order", err)
	}
	if w.life.Err() != nil {
		return // The next worker gets the order again, and gives the guest its time.
	}
	s.vm.Kill()
	<-s.vm.Done()
	w.noteEnded(s)
}

func (w *Worker) shutDown(s *sandbox, phase fleetv1.SandboxStatus_Phase) error {
	if phase != fleetv1.SandboxStatus_RUNNING {
		// Its rules may have changed while it was paused.
		w.egress.drop(s.Placement)
		if err := s.proceed(); err != nil {
			return err
		}
	}
	asking, cancel := s.withPatience(s.life, answerPatience)
	defer cancel()
	if err := s.vm.AwaitAgent(asking); err != nil {
		return err
	}
	ctx, cancel := s.withPatience(s.life, shutDownDeadline)
	defer cancel()
	return s.vm.ShutDown(ctx)
}

// markUnknown lists a kept disk for the operator, as a VM in quarantine is, or takes it off that list.
func (w *Worker) markUnknown(s *sandbox, unknown bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if s.phase == fleetv1.SandboxStatus_FAILED && s.unknownDisk != unknown {
		s.unknownDisk = unknown
		w.beatNow.Send()
	}
}
