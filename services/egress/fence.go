package egress

import (
	"context"
	"net"
	"sync/atomic"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/lease"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/policy"
)

// fencePatience is how long a dial waits for a sandbox to be let out.
const fencePatience = 10 * time.Second

var errFenced = &outbound.RefusedError{Reason: "the sandbox may not act until its worker has heard from the scheduler"}

// fence keeps a copy of a sandbox from acting while another may have its place.
type fence struct {
	lease        *lease.Lease
	held, leased atomic.Bool
}

func (f *fence) set(req *fleetv1.ControlRequest) {
	f.leased.Store(req.Policy.GetLeased())
	f.held.Store(req.Held)
}

func (f *fence) open() bool { return !f.held.Load() && (!f.leased.Load() || f.lease.Valid()) }

// extendLease needs g.mu.
func (g *gateway) extendLease(until time.Duration) {
	g.lease.Extend(until)
	if term := g.lease.Term(); term != g.term {
		g.term = term
		context.AfterFunc(term, func() {
			g.mu.Lock()
			defer g.mu.Unlock()
			for _, s := range g.sandboxes {
				s.setPolicy(s.policy.Load())
			}
		})
	}
}

// throughFence makes a connection that lasts only while the fence is open.
func (s *sandbox) throughFence(ctx context.Context, dial func() (net.Conn, error)) (net.Conn, error) {
	for deadline := time.Now().Add(fencePatience); !s.fence.open(); {
		if time.Now().After(deadline) || s.life.Err() != nil || !daemon.Sleep(ctx, 5*time.Millisecond) {
			return nil, errFenced
		}
	}
	conn, err := dial()
	if err != nil {
		return nil, err
	}
	untrack := s.track(func(*policy.Policy) bool { return s.fence.open() }, func() { conn.Close() })
	return fencedConn{&trackedConn{Conn: conn, release: untrack}, &s.fence}, nil
}

// fencedConn checks each write too, since a timer is late after a standstill.
type fencedConn struct {
	*trackedConn
	fence *fence
}

func (c fencedConn) Write(p []byte) (int, error) {
	if !c.fence.open() {
		return 0, errFenced
	}
	return c.trackedConn.Write(p)
}
