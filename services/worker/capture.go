package worker

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/telemetry"
	"github.com/airlock/airlock/services/worker/internal/images"
)

const (
	// captureDeadline is below the scheduler's own.
	captureDeadline = 55 * time.Minute
	// keyDeadline rides out a restart of the broker.
	keyDeadline = 15 * time.Second
)

// capture is a snapshot being taken. Its results are set once done is closed.
type capture struct {
	ticket int64
	cancel context.CancelFunc
	done   chan struct{}
	result *fleetv1.SandboxStatus_Captured
	err    error
}

// keys asks the broker each time, so that no key outlasts a placement here.
func (w *worker) keys(p placement) images.Keys {
	return func(ctx context.Context) (*snapshot.Space, error) {
		ctx, cancel := context.WithTimeout(ctx, keyDeadline)
		defer cancel()
		key, err := w.broker.GetSnapshotKey(ctx, &fleetv1.GetSnapshotKeyRequest{SandboxId: p.ID, Generation: p.Generation}, grpc.WaitForReady(true))
		if err != nil {
			return nil, apierr.Unavailable.New("the broker gave no key for the snapshot (%s); try again", apierr.Message(err))
		}
		return snapshot.Private(w.store, key.StoreId, key.KeyId, key.Key), nil
	}
}

// capture begins a snapshot, or joins the one that has the ticket.
func (w *worker) capture(order context.Context, s *sandbox, ticket int64) (*fleetv1.SandboxStatus_Captured, error) {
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

func (w *worker) snapshot(ctx context.Context, s *sandbox) (*fleetv1.SandboxStatus_Captured, error) {
	ended := apierr.NotRunning.New("sandbox %s has ended", s.ID)
	if <-s.started; s.machine == nil {
		return nil, ended
	}
	space, err := w.keys(s.placement)(ctx)
	if err != nil {
		return nil, err
	}
	return w.shelf.Capture(ctx, s.machine, s.ID, space, func(save func() error) error {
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

// fetch checks a snapshot before a rollback gives up the present for it.
func (w *worker) fetch(s *sandbox, digest string) error {
	image, err := w.shelf.Fetch(s.life, digest, w.keys(s.placement))
	if err == nil {
		image.Release()
	}
	return err
}

// prepareWake readies the snapshot of a sandbox that has just been suspended.
func (w *worker) prepareWake(s *sandbox) {
	w.mu.Lock()
	c := s.capture
	w.mu.Unlock()
	if c == nil {
		return
	}
	if <-c.done; c.err == nil {
		w.shelf.Prepare(w.life, c.result.Ref.Digest)
	}
}
