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
		earlier := c
		if earlier != nil {
			earlier.cancel()
		}
		ctx, cancel := context.WithTimeout(telemetry.WithSandbox(telemetry.Carry(s.life, order), s.ID), captureDeadline)
		c = &capture{ticket: ticket, cancel: cancel, done: make(chan struct{}), saved: make(chan struct{})}
		c.share = asked.GetShare()
		s.capture = c
		go func() {
			defer close(c.done)
			defer cancel()
			if earlier != nil {
				<-earlier.done // Two at once could merge a layer that the guest still writes to.
			}
			if c.result, c.err = w.snapshot(ctx, s, c, asked); c.err != nil && ctx.Err() == nil {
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
	ctx context.Context, s *sandbox, c *capture, asked *fleetv1.Order_Capture,
) (_ *fleetv1.SandboxStatus_Captured, err error) {
	defer daemon.Recover(ctx, "capture", &err)
	<-s.started
	req := CaptureRequest{
		Sandbox:     s.ID,
		Kept:        asked.GetKept(),
		KeptVolumes: asked.GetKeptVolumes(),
		VolumesOnly: asked.GetVolumesOnly(),
		Saved:       func() { close(c.saved) },
	}
	// A delete's last commit takes what is left of a VM that has just ended.
	if asked.GetKeptDisk() || req.VolumesOnly && !asked.GetMustSync() && w.hasEnded(s) {
		disk, err := w.keptDisk(s.Placement)
		if err != nil {
			return nil, err
		}
		return w.snapshots.CaptureDisk(ctx, s.Placement, disk, req)
	}
	if s.vm == nil || s.vm.Ended() {
		return nil, errEnded(s)
	}
	if c.share {
		req.Share = sharedName(s.ID, c.ticket)
	}
	req.Still = func(save func() error) error {
		if c.share {
			save = s.sharingOnce(c.ticket, save)
		}
		return w.whileStill(s, asked, save)
	}
	return w.snapshots.Capture(ctx, s.Placement, s.vm, req)
}

func errEnded(s *sandbox) error { return apierr.NotRunning.New("sandbox %s has ended", s.ID) }

// hasEnded reports whether only a kept disk is left of a sandbox that has started.
func (w *Worker) hasEnded(s *sandbox) bool { return s.vm == nil || s.vm.Ended() && w.noteEnded(s) }

// whileStill runs save while a guest stands still, once that has written what is to be captured.
func (w *Worker) whileStill(s *sandbox, asked *fleetv1.Order_Capture, save func() error) error {
	phase, alive := w.control(s)
	defer s.control.Unlock()
	switch {
	case !alive:
		return errEnded(s)
	case phase != fleetv1.SandboxStatus_RUNNING && s.Unsynced && asked.GetMustSync():
		return apierr.WrongState.New(
			"the guest of sandbox %s had not written out its volumes when it was paused; resume it, and try again", s.ID)
	case phase != fleetv1.SandboxStatus_RUNNING:
		return save()
	}
	if !asked.GetVolumesOnly() {
		s.syncDisk(false)
	}
	if err := w.syncVolumes(s); err != nil && asked.GetMustSync() {
		return err
	}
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

// sharingOnce keeps the next worker process from taking a shared snapshot again, at
// a later instant than some children have started from. It needs s.control.
func (s *sandbox) sharingOnce(ticket int64, save func() error) func() error {
	return func() error {
		if s.SharedTicket == ticket {
			return apierr.StartFailed.New("the worker restarted before it had stored the fork's snapshot; fork again")
		}
		if err := save(); err != nil {
			return err
		}
		s.SharedTicket = ticket
		return s.vm.Keep(s.sandboxRecord)
	}
}
