package worker

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/telemetry"
)

// captureDeadline is below the scheduler's own.
const captureDeadline = 55 * time.Minute

// capture is a snapshot being taken. Its results are set once done is closed.
type capture struct {
	ticket int64
	cancel context.CancelFunc
	done   chan struct{}
	result *fleetv1.SandboxStatus_Captured
	err    error
}

// capture begins a snapshot, or joins the one that has the ticket.
func (w *Worker) capture(order context.Context, s *sandbox, ticket int64) (*fleetv1.SandboxStatus_Captured, error) {
	w.mu.Lock()
	c := s.capture
	if c == nil || c.ticket < ticket {
		if c != nil {
			c.cancel()
		}
		ctx, cancel := context.WithTimeout(telemetry.WithSandbox(telemetry.Carry(s.life, order), s.ID), captureDeadline)
		c = &capture{ticket: ticket, cancel: cancel, done: make(chan struct{})}
		s.capture = c
		go func() {
			defer close(c.done)
			defer cancel()
			if c.result, c.err = w.snapshot(ctx, s); c.err != nil && ctx.Err() == nil {
				slog.ErrorContext(ctx, "a snapshot failed", "error", c.err)
			}
			w.reportNow.Send()
		}()
	}
	w.mu.Unlock()
	if c.ticket != ticket {
		return nil, apierr.WrongState.New("a later snapshot has taken its place")
	}
	<-c.done
	return c.result, c.err
}

func (w *Worker) snapshot(ctx context.Context, s *sandbox) (_ *fleetv1.SandboxStatus_Captured, err error) {
	defer daemon.Recover(ctx, "capture", &err)
	ended := apierr.NotRunning.New("sandbox %s has ended", s.ID)
	if <-s.started; s.vm == nil {
		return nil, ended
	}
	return w.snapshots.Capture(ctx, s.Placement, s.vm, func(save func() error) error {
		phase, alive := w.control(s)
		defer s.control.Unlock()
		switch {
		case !alive:
			return ended
		case phase != fleetv1.SandboxStatus_RUNNING:
			return save()
		}
		s.syncDisk()
		err := s.halt()
		if err == nil {
			err = save()
		}
		if stuck := s.proceed(); stuck != nil {
			// The scheduler then keeps ordering it to run.
			w.shift(s, phase, fleetv1.SandboxStatus_PAUSED)
			return cmp.Or(err, stuck)
		}
		return err
	})
}

// prepareWake readies the snapshot of a sandbox that has just been suspended.
func (w *Worker) prepareWake(s *sandbox) {
	w.mu.Lock()
	c := s.capture
	w.mu.Unlock()
	if c == nil {
		return
	}
	if <-c.done; c.err == nil {
		w.snapshots.Prepare(w.life, c.result.Ref.Digest)
	}
}
