package worker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/egressctl"
	"github.com/airlock/airlock/pkg/lease"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/unixsock"
)

// egressDeadline bounds a call to the egress gateway, which is not trusted to answer.
const egressDeadline = 5 * time.Second

// egressLine keeps the egress gateway told of every sandbox, through restarts of
// either of us.
type egressLine struct {
	path  string
	lease *lease.Lease

	mu   sync.Mutex
	conn *net.UnixConn
	// wanted is what the gateway should be serving.
	wanted map[string]*served
}

type served struct {
	placement
	machine *machine.Machine
	policy  *fleetv1.Policy
	held    bool
	// attached is whether the gateway has its sockets, as far as we know.
	attached bool
}

// call needs e.mu and a connection.
func (e *egressLine) call(req *fleetv1.ControlRequest, files ...*os.File) (*fleetv1.ControlReply, error) {
	reply := new(fleetv1.ControlReply)
	_ = e.conn.SetDeadline(time.Now().Add(egressDeadline))
	err := egressctl.Send(e.conn, req, files...)
	if err == nil {
		_, err = egressctl.Receive(e.conn, reply, 0)
	}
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
		if files, err = s.machine.EgressFiles(); err != nil {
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
	conn, err := unixsock.Dial(context.Background(), e.path)
	if err != nil {
		return err
	}
	e.conn = conn.(*net.UnixConn)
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
			if failed := e.push(s); failed != nil {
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
func (e *egressLine) serve(p placement, m *machine.Machine, policy *fleetv1.Policy, held bool) error {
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
		s = &served{placement: p, machine: m}
		e.wanted[p.ID] = s
	}
	if s.policy, s.held = policy, held; e.conn != nil {
		if err := e.push(s); e.conn != nil {
			return err
		}
	}
	if err := e.connect(); err != nil {
		return err
	}
	return e.push(s)
}

// want notes an adopted machine for the next connection.
func (e *egressLine) want(p placement, m *machine.Machine, policy *fleetv1.Policy, held bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.wanted[p.ID] = &served{placement: p, machine: m, policy: policy, held: held, attached: true}
}

// drop ends a sandbox's network. If the gateway is away, the next connection does.
func (e *egressLine) drop(p placement) {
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
	for heard := true; ctx.Err() == nil; daemon.Sleep(ctx, time.Second) {
		e.mu.Lock()
		var err error
		if e.sendLease(); e.conn == nil {
			err = e.connect()
		}
		e.mu.Unlock()
		if heard != (err == nil) {
			heard = err == nil
			slog.Info("contact with the egress gateway changed", "heard", heard, "error", err)
		}
	}
}
