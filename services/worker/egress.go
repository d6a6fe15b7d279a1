package worker

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/egressctl"
	"github.com/airlock/airlock/pkg/lease"
)

var errEgressHung = errors.New("the egress gateway does not answer")

// egressLine keeps the egress gateway told of every sandbox, through restarts of
// either of us.
type egressLine struct {
	dial  func() (EgressConn, error)
	lease *lease.Lease
	// onChange is called when contact is lost or regained.
	onChange func()
	// lost is set while the gateway cannot be reached, and hung too if it took a call and gave no answer.
	lost, hung atomic.Bool

	mu   sync.Mutex
	conn EgressConn
	// wanted is what the gateway should be serving.
	wanted map[string]*served
}

type served struct {
	Placement
	vm     VM
	policy *fleetv1.Policy
	held   bool
	// attached is whether the gateway has its sockets, as far as we know.
	attached bool
}

// call needs e.mu and a connection.
func (e *egressLine) call(req *fleetv1.ControlRequest, files ...*os.File) (*fleetv1.ControlReply, error) {
	reply, err := e.conn.Call(req, files...)
	e.hung.Store(errors.Is(err, os.ErrDeadlineExceeded))
	if err == nil && reply.Error != "" {
		return nil, fmt.Errorf("the egress gateway refused: %.200q", reply.Error)
	}
	if err != nil {
		e.conn.Close()
		e.conn = nil
		return nil, fmt.Errorf("the egress gateway did not answer: %w", err)
	}
	return reply, nil
}

// push keeps no copy of the sockets, so that they close if the gateway dies.
func (e *egressLine) push(s *served) error {
	req := &fleetv1.ControlRequest{Action: fleetv1.ControlRequest_SET_POLICY, SandboxId: s.ID, Generation: s.Generation, Policy: s.policy, Held: s.held}
	var files []*os.File
	if !s.attached {
		var err error
		if files, err = s.vm.EgressFiles(); err != nil {
			return err
		}
		defer egressctl.Close(files)
		req.Action = fleetv1.ControlRequest_ATTACH
	}
	_, err := e.call(req, files...)
	s.attached = s.attached || err == nil
	return err
}

// connect brings a gateway that may know anything in line with what is wanted.
func (e *egressLine) connect() error {
	conn, err := e.dial()
	if err != nil {
		e.hung.Store(false)
		return err
	}
	e.conn = conn
	listed, err := e.call(&fleetv1.ControlRequest{Action: fleetv1.ControlRequest_LIST})
	e.sendLease()
	for _, id := range listed.GetSandboxIds() {
		// An ATTACH that went unanswered may have been for another machine of that id.
		if s := e.wanted[id]; (s == nil || !s.attached) && e.conn != nil {
			_, err = e.call(&fleetv1.ControlRequest{Action: fleetv1.ControlRequest_DETACH, SandboxId: id})
		}
	}
	for id, s := range e.wanted {
		if s.attached = s.attached && slices.Contains(listed.GetSandboxIds(), id); e.conn != nil {
			if failed := e.push(s); failed != nil && !s.vm.Ended() {
				slog.Error("a sandbox has no network", "sandbox", id, "error", failed)
			}
		}
	}
	if e.conn == nil {
		return errors.Join(errors.New("the egress gateway went away"), err)
	}
	return nil
}

// serve puts a policy in force for a machine.
func (e *egressLine) serve(p Placement, m VM, policy *fleetv1.Policy, held bool) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	s := e.wanted[p.ID]
	if m.Ended() {
		return errors.New("the VM has ended") // It may have been dropped already.
	}
	if s != nil && s.Generation < p.Generation {
		e.detach(p.ID)
		s = nil
	}
	if s == nil {
		s = &served{Placement: p, vm: m}
		e.wanted[p.ID] = s
	}
	if s.policy, s.held = policy, held; e.conn != nil {
		if err := e.push(s); e.conn != nil {
			return err
		}
	}
	// Only keepUp tries a gateway that hangs, or every caller would wait out a deadline in turn.
	if e.hung.Load() {
		return errEgressHung
	}
	if err := e.connect(); err != nil {
		return err
	}
	return e.push(s)
}

// lend serves a VM that is no sandbox, until the function that it returns is called.
func (e *egressLine) lend(m VM, policy *fleetv1.Policy) (end func(), err error) {
	// It is longer than any sandbox's id.
	p := Placement{ID: "template" + strings.ToLower(rand.Text()), Generation: 1}
	if err := e.serve(p, m, policy, false); err != nil {
		e.drop(p)
		return nil, err
	}
	return func() { e.drop(p) }, nil
}

// want notes an adopted machine for the next connection.
func (e *egressLine) want(p Placement, m VM, policy *fleetv1.Policy, held, attached bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.wanted[p.ID] = &served{Placement: p, vm: m, policy: policy, held: held, attached: attached}
}

// drop ends a sandbox's network. If the gateway is away, the next connection does.
func (e *egressLine) drop(p Placement) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if s := e.wanted[p.ID]; s == nil || s.Generation <= p.Generation {
		e.detach(p.ID)
	}
}

func (e *egressLine) detach(id string) {
	if delete(e.wanted, id); e.conn != nil {
		_, _ = e.call(&fleetv1.ControlRequest{Action: fleetv1.ControlRequest_DETACH, SandboxId: id})
	}
}

// refusals is a hint for a command's result, so it is not worth a long wait.
func (e *egressLine) refusals(id string, since time.Time) []*airlockv1.Refusal {
	found := make(chan []*airlockv1.Refusal, 1)
	go func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		var reply *fleetv1.ControlReply
		if e.conn != nil {
			reply, _ = e.call(&fleetv1.ControlRequest{Action: fleetv1.ControlRequest_REFUSALS, SandboxId: id, SinceUnixNanos: since.UnixNano()})
		}
		found <- reply.GetRefusals()
	}()
	select {
	case refusals := <-found:
		return refusals
	case <-time.After(time.Second):
		return nil
	}
}

// sendLease needs e.mu. If it fails, the next connection sends it.
func (e *egressLine) sendLease() {
	if e.conn != nil {
		_, _ = e.call(&fleetv1.ControlRequest{Action: fleetv1.ControlRequest_LEASE, UntilNanos: int64(e.lease.Until())})
	}
}

// keepUp passes the lease on, and notices a gateway that has restarted.
func (e *egressLine) keepUp(ctx context.Context) {
	for ; ctx.Err() == nil; daemon.Sleep(ctx, time.Second) {
		e.mu.Lock()
		var err error
		connected := e.conn != nil
		e.sendLease()
		switch {
		case connected && e.hung.Load(): // Saying so comes before waiting for it again.
			err = errEgressHung
		case e.conn == nil:
			err = e.connect()
		}
		e.mu.Unlock()
		if lost := err != nil; e.lost.Swap(lost) != lost {
			slog.Info("contact with the egress gateway changed", "heard", !lost, "error", err)
			e.onChange()
		}
	}
}
