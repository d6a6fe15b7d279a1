package machine

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/snapshot"
)

const (
	// DefaultStallLimit is how long a read waits for the object store before its machine fails.
	DefaultStallLimit = time.Hour
	// A wait shows as a stall once it has lasted stallAfter. The view server repeats a want well within stallLife.
	stallAfter = time.Second
	stallLife  = 3 * time.Second
)

// Stall is a guest's wait for the host.
type Stall struct {
	Since time.Time
	Why   string
}

// stalls keeps the longest of a machine's waits.
type stalls struct {
	mu          sync.Mutex
	since, seen time.Time
	why         error
	// failing is when a fetch first failed. Time without a worker, or without room, is not the store's fault.
	failing time.Time
}

// note takes a nil why for a wait whose cause has not changed.
func (s *stalls) note(since time.Time, why error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Since(s.seen) > stallLife {
		s.since, s.why = since, errors.New("the object store is slow to answer")
		s.failing = time.Time{}
	}
	s.seen = time.Now()
	if why != nil {
		s.why = why
	}
}

// failingFor notes that a fetch has failed, and says for how long they have.
func (s *stalls) failingFor() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failing.IsZero() {
		s.failing = time.Now()
	}
	return time.Since(s.failing)
}

// Stall is nil unless the guest has been waiting for a chunk, or for room on the host's disk or in its memory.
func (m *Machine) Stall() *Stall {
	if since := m.ThrottledSince(); !since.IsZero() && m.wantsToRun.Load() && time.Since(since) >= stallAfter {
		return &Stall{Since: since, Why: "the worker's memory is full"}
	}
	m.stalls.mu.Lock()
	defer m.stalls.mu.Unlock()
	if time.Since(m.stalls.seen) > stallLife {
		return nil
	}
	return &Stall{Since: m.stalls.since, Why: apierr.Message(m.stalls.why)}
}

// OfferSource says where those chunks come from that the source in its Hardware has no key for.
func (m *Machine) OfferSource(source layer.Source) { m.offered.Store(&source) }

// errNoSource is for a machine whose owner has not said where its chunks are.
var errNoSource = errors.New("there is nowhere to fetch it from")

// source implements layer.Source.
func (m *Machine) source(ctx context.Context, keyID string) (*snapshot.Space, error) {
	if m.firstSource != nil {
		if space, err := m.firstSource(ctx, keyID); err != nil || space.KeyID() == keyID {
			return space, err
		}
	}
	if offered := m.offered.Load(); offered != nil {
		return (*offered)(ctx, keyID)
	}
	return nil, errNoSource
}

// supply answers the view server, and reports whether the chunk is now here.
func (h *Host) supply(want *layerv1.Want) bool {
	h.mu.Lock()
	m := h.machines[want.Machine]
	h.mu.Unlock()
	if m == nil {
		return false
	}
	since := time.Now().Add(-time.Duration(want.WaitedMillis) * time.Millisecond)
	if len(want.ChunkId) != len(layer.ChunkID{}) || want.Pages < 1 || want.Pages > snapshot.WindowPages {
		m.stalls.note(since, errNoRoom)
		return false
	}
	if time.Since(since) >= stallAfter {
		m.stalls.note(since, nil)
	}
	chunk := layer.Chunk{ID: layer.ChunkID(want.ChunkId), KeyID: want.KeyId, Pages: int(want.Pages)}
	err := h.layers.Fetch(m.life, m.source, chunk)
	if errors.Is(err, errNoSource) {
		err = apierr.Damaged.New("%v, and %v", &layer.MissingError{Chunk: chunk}, err)
	}
	if err != nil && m.life.Err() == nil {
		m.fetchFailed(since, err)
	}
	return err == nil
}

var errNoRoom = apierr.DiskFull.New("the worker's disk is full")

func (m *Machine) fetchFailed(since time.Time, why error) {
	if errors.Is(why, unix.ENOSPC) {
		m.stalls.note(since, errNoRoom) // For as long as it takes, since ending it would lose its work.
		return
	}
	if m.Stall() == nil {
		slog.Warn("a VM waits for a chunk", "machine", m.name, "error", why)
	}
	m.stalls.note(since, why)
	switch {
	case apierr.Damaged.Has(why) && !m.kept.Load():
		m.Fail(why) // Nothing is lost yet, and the caller learns the cause at once.
	case m.stalls.failingFor() > m.host.StallLimit:
		m.Fail(apierr.StoreFailed.New("it waited %s for its disk or memory: %s", m.host.StallLimit, apierr.Message(why)))
	}
}

// Fail ends the machine for a fault of the host's.
func (m *Machine) Fail(why error) { m.end(&fault{why}) }

// fault tells what Fail was given from the other causes of a machine's end.
type fault struct{ error }

// Fault is why the host ended the machine, or nil if it has not.
func (m *Machine) Fault() error {
	if f, ok := errors.AsType[*fault](context.Cause(m.life)); ok {
		return f.error
	}
	return nil
}
