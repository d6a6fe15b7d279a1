package simulation

import (
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"syscall"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/services/worker"
)

// egressGateway is one run of a fake egress gateway. It is guarded by fleet.mu.
type egressGateway struct {
	host *host
	// served has the last order for each sandbox.
	served     map[string]*fleetv1.ControlRequest
	leaseUntil time.Duration
	// hangs counts the faults in force under which it takes no order, and yet carries traffic.
	hangs int
}

// letsOut gives the policy under which a VM can reach the world, or nil if it cannot.
func (g *egressGateway) letsOut(v *vm) *fleetv1.Policy {
	if g == nil {
		return nil
	}
	order := g.served[v.ID]
	if order == nil || order.Generation != v.Generation || order.Held {
		return nil
	}
	if order.Policy.Leased && time.Since(g.host.booted) >= g.leaseUntil {
		return nil
	}
	return order.Policy
}

func (g *egressGateway) obey(req *fleetv1.ControlRequest) *fleetv1.ControlReply {
	reply := new(fleetv1.ControlReply)
	attached := g.served[req.SandboxId] != nil
	switch {
	case req.Action == fleetv1.ControlRequest_LIST:
		reply.SandboxIds = slices.Collect(maps.Keys(g.served))
	case req.Action == fleetv1.ControlRequest_ATTACH && !attached:
		g.served[req.SandboxId] = req
	case req.Action == fleetv1.ControlRequest_SET_POLICY && attached:
		req.Generation = g.served[req.SandboxId].Generation // Its sockets are still the first VM's.
		if req.Policy.Version >= g.served[req.SandboxId].Policy.Version {
			g.served[req.SandboxId] = req
		}
	case req.Action == fleetv1.ControlRequest_DETACH:
		delete(g.served, req.SandboxId)
	case req.Action == fleetv1.ControlRequest_LEASE:
		g.leaseUntil = max(g.leaseUntil, time.Duration(req.UntilNanos))
	default:
		reply.Error = fmt.Sprint("cannot ", req.Action)
	}
	for v := range g.host.vms {
		g.host.fleet.model.observe(v)
	}
	return reply
}

// egressConn is a worker.EgressConn.
type egressConn struct {
	process *workerProcess
	gateway *egressGateway
}

func (p *workerProcess) DialEgress() (worker.EgressConn, error) {
	gateway := locked(p.fleet, func() *egressGateway { return p.host.egress })
	if gateway == nil {
		return nil, syscall.ECONNREFUSED
	}
	return egressConn{p, gateway}, nil
}

func (c egressConn) Call(req *fleetv1.ControlRequest, _ ...*os.File) (reply *fleetv1.ControlReply, _ error) {
	err := c.process.do(func() error {
		switch {
		case c.process.host.egress != c.gateway:
			return io.EOF
		case c.gateway.hangs > 0:
			return os.ErrDeadlineExceeded
		}
		reply = c.gateway.obey(proto.CloneOf(req))
		return nil
	})
	return reply, err
}

func (egressConn) Close() error { return nil }
