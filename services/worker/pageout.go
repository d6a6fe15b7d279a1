package worker

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
)

const (
	// pageOutDelay spares a short pause the slower wake that follows a page-out.
	pageOutDelay = 10 * time.Second
	// pageOutBytes is the least that is worth that.
	pageOutBytes = 64 << 20
	// pageOutRetry spaces the tries.
	pageOutRetry = 5 * time.Minute
)

// restUntil waits out a standstill. If that is a pause which lasts, the guest's memory goes back to the host.
func (w *Worker) restUntil(s *sandbox, moved <-chan struct{}) {
	for due := time.After(pageOutDelay); ; {
		select {
		case <-s.vm.Done():
			return
		case <-moved:
			return
		case <-due:
			if wait := w.pageOut(s, moved); wait > 0 {
				due = time.After(wait)
			}
		}
	}
}

// pageOut says how soon to try again, or zero.
func (w *Worker) pageOut(s *sandbox, moved <-chan struct{}) time.Duration {
	if usage, err := s.vm.Usage(); err != nil || usage.MemoryBytes < pageOutBytes || s.life.Err() != nil {
		return 0
	}
	// One at a time, so that many idle rules at once leave the disk to the guests.
	if !w.pagingOut.TryLock() {
		return time.Second
	}
	defer w.pagingOut.Unlock()
	if w.isBeingCaptured(s) || !s.control.TryLock() {
		return pageOutDelay
	}
	defer s.control.Unlock()
	if s.liveness.endOfStandstill() != moved || w.phaseOf(s) == fleetv1.SandboxStatus_RUNNING {
		return 0
	}
	ctx, cancel := context.WithCancel(s.life)
	defer cancel()
	s.cancelPageOut.Store(&cancel)
	defer s.cancelPageOut.Store(nil)
	switch err := s.vm.PageOut(ctx); {
	case errors.Is(err, context.Canceled):
		return pageOutDelay // An order came, which may leave it paused.
	case err != nil && !s.vm.Ended():
		s.logFailure(s.life, slog.LevelWarn, "a paused guest was not paged out", err)
		return pageOutRetry
	}
	return 0
}

func (w *Worker) isBeingCaptured(s *sandbox) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if s.capture == nil {
		return false
	}
	select {
	case <-s.capture.done:
		return false
	default:
		return true
	}
}
