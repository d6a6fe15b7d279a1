package worker

import (
	"context"
	"log/slog"

	"github.com/airlock/airlock/pkg/daemon"
	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/machine"
)

// A create from the pool is answered once its VM runs, has its network and is on record.
// The guest gets its name, clock and variables while that answer travels, and calls and steps wait for that.

// settle runs a step ahead of all orders, and then configures the guest if that is owed. It does not wait.
func (w *Worker) settle(ctx context.Context, s *sandbox, first func(*sandbox)) {
	if s.OwedEpoch == 0 {
		close(s.configured)
	}
	s.control.Lock()
	go func() {
		defer s.control.Unlock()
		defer daemon.Recover(ctx, "settle", nil)
		first(s)
		w.finishClaim(ctx, s)
	}()
}

// finishClaim needs s.control. A guest that cannot be configured is ended, since no command may see another's identity.
func (w *Worker) finishClaim(ctx context.Context, s *sandbox) {
	if s.OwedEpoch == 0 {
		return
	}
	ctx, cancel := s.withPatience(ctx, startDeadline)
	defer cancel()
	err := w.configure(ctx, s.vm, machine.Identity{Hostname: s.ID, Epoch: s.OwedEpoch, Env: s.Variables})
	if err == nil {
		claimed := s.sandboxRecord
		claimed.OwedEpoch = 0
		// Before any call, or the next worker would make the guest forget its commands.
		err = s.vm.Keep(claimed)
	}
	if err == nil {
		s.OwedEpoch = 0
		close(s.configured)
	} else if s.life.Err() == nil {
		s.logFailure(ctx, slog.LevelError, "a pooled guest was not configured", err)
		s.vm.Fail(apierr.StartFailed.New("its guest did not take its name and variables: %.300s", apierr.Message(err)))
		<-s.vm.Done()
		w.noteEnded(s)
	}
}

// awaitConfigured holds a call back until the guest knows whose it is.
func (w *Worker) awaitConfigured(ctx context.Context, s *sandbox) error {
	if s.isConfigured() {
		return nil
	}
	select {
	case <-s.configured:
		return nil
	case <-s.vm.Done():
		return errEnded(s)
	case <-s.life.Done():
		if w.life.Err() != nil {
			return apierr.Unavailable.New("worker %s is restarting; try again", w.config.Name)
		}
		return errEnded(s)
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

func (s *sandbox) isConfigured() bool {
	select {
	case <-s.configured:
		return true
	default:
		return false
	}
}
