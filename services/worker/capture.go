package worker

import (
	"cmp"
	"context"
	"fmt"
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
	// saved is closed once the guest carries on. If share is set, others can then start from it here.
	saved  chan struct{}
	share  bool
	result *fleetv1.SandboxStatus_Captured
	err    error
}

func sharedName(sandbox string, ticket int64) string { return fmt.Sprintf("%x-%d", sandbox, ticket) }

// capture begins a snapshot, or joins the one that has the ticket. It gives nil, and no
// error, if the order asks for an answer as soon as the snapshot is shared, and it is.
func (w *Worker) capture(
	order context.Context, s *sandbox, asked *fleetv1.Order_Capture,
) (*fleetv1.SandboxStatus_Captured, error) {
	ticket := asked.GetTicket()
	w.mu.Lock()
	c := s.capture
	if c == nil || c.ticket < ticket {
		if c != nil {
			c.cancel()
		}
		ctx, cancel := context.WithTimeout(telemetry.WithSandbox(telemetry.Carry(s.life, order), s.ID), captureDeadline)
		c = &capture{ticket: ticket, cancel: cancel, done: make(chan struct{}), saved: make(chan struct{})}
		c.share = asked.GetShare()
		s.capture = c
		go func() {
			defer close(c.done)
			defer cancel()
			if c.result, c.err = w.snapshot(ctx, s, c, asked.GetKept()); c.err != nil && ctx.Err() == nil {
				slog.ErrorContext(ctx, "a snapshot failed", "error", c.err)
			}
			w.reportNow.Send()
		}()
	}
	w.mu.Unlock()
	if c.ticket != ticket {
		return nil, apierr.WrongState.New("a later snapshot has taken its place")
	}
	if asked.GetAnswerWhenShared() && c.share {
		select {
		case <-c.saved:
			return nil, nil
		case <-c.done:
		}
	}
	<-c.done
	return c.result, c.err
}

func (w *Worker) snapshot(
	ctx context.Context, s *sandbox, c *capture, kept []string,
) (_ *fleetv1.SandboxStatus_Captured, err error) {
	defer daemon.Recover(ctx, "capture", &err)
	ended := apierr.NotRunning.New("sandbox %s has ended", s.ID)
	if <-s.started; s.vm == nil {
		return nil, ended
	}
	req := CaptureRequest{Sandbox: s.ID, Kept: kept, Saved: func() { close(c.saved) }}
	if c.share {
		req.Share = sharedName(s.ID, c.ticket)
	}
	req.Still = func(save func() error) error {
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
	}
	return w.snapshots.Capture(ctx, s.Placement, s.vm, req)
}
