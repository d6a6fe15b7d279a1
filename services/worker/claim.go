package worker

import (
	"context"
	"log/slog"
	"time"

	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/machine"
)

// A create from the pool is answered once its VM runs, has its network and is on record.
// The guest gets its name, clock and variables while that answer travels, and calls and steps wait for that.

// claimDeadline covers a large burst on an emulating host.
const claimDeadline = time.Minute

// identity is what the record says that a guest should have.
func (r *sandboxRecord) identity(epoch int32) machine.Identity {
	return machine.Identity{Hostname: r.ID, Epoch: epoch, Env: r.Variables}
}

// finishClaim configures the guest, if that is owed. It needs s.control.
// A guest that cannot be configured is ended, since no command may see another's identity.
func (w *Worker) finishClaim(ctx context.Context, s *sandbox) {
	if s.OwedEpoch == 0 {
		return
	}
	err := w.configureClaimed(ctx, s)
	if err == nil {
		s.OwedEpoch = 0
		close(s.configured)
	}
	if s.life.Err() != nil {
		return
	}
	w.fitness.noteStart(err)
	if err != nil {
		s.logFailure(ctx, slog.LevelError, "a pooled guest was not configured", err)
		s.vm.Fail(apierr.StartFailed.New("its guest did not take its name and variables: %.300s", apierr.Message(err)))
		<-s.vm.Done()
		w.noteEnded(s)
	}
}

func (w *Worker) configureClaimed(ctx context.Context, s *sandbox) (err error) {
	defer daemon.Recover(ctx, "configure a guest", &err)
	ctx, cancel := s.withPatience(ctx, claimDeadline)
	defer cancel()
	if err := w.configure(ctx, s.vm, s.identity(s.OwedEpoch)); err != nil {
		return err
	}
	// A delete may be removing the VM's folder.
	s.retiring.Lock()
	defer s.retiring.Unlock()
	if s.life.Err() != nil {
		return s.life.Err()
	}
	// Before any call, or the next worker would make the guest forget its commands.
	claimed := s.sandboxRecord
	claimed.OwedEpoch = 0
	return s.vm.Keep(claimed)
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

// leftUnconfigured reports whether our own stopping has cut a sandbox's claim short.
func (w *Worker) leftUnconfigured(id string) bool {
	if w.life.Err() == nil {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	s := w.sandboxes[id]
	return s != nil && !s.isConfigured()
}
