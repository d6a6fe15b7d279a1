// Package egress is the gateway that every connection out of a sandbox passes.
// It runs unprivileged beside a worker, which hands it sockets from inside each
// sandbox's namespace. So a connection's identity is the socket that it came on,
// nothing is ever routed, and without this process there is no network.
package egress

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/egressctl"
	"github.com/airlock/airlock/pkg/lease"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/pkg/settings"
	"github.com/airlock/airlock/services/egress/internal/cache"
)

type gateway struct {
	identity     *mtls.Identity
	dialer       *outbound.Dialer
	minter       *minter
	log          *logbook
	buffers      *budget.Budget
	approvals    fleetv1.AskServiceClient
	approvalWait time.Duration
	// downloads is nil without a download cache.
	downloads      *cache.Cache
	brokerForward  []string
	bytesPerSecond int
	lease          lease.Lease
	// term is the lease's latest, whose end is seen to.
	term context.Context

	mu        sync.Mutex
	sandboxes map[string]*sandbox
}

// Run serves until ctx ends.
func Run(ctx context.Context) error {
	g := &gateway{sandboxes: map[string]*sandbox{}, buffers: outbound.NewBudget()}
	var listen, schedulerAddress, brokerAddress, brokerForward string
	var rateMiB int32
	var errs [9]error
	listen, errs[0] = settings.Required("AIRLOCK_EGRESS_LISTEN")
	schedulerAddress, errs[1] = settings.Required("AIRLOCK_SCHEDULER_ADDRESS")
	brokerAddress, errs[2] = settings.Required("AIRLOCK_BROKER_ADDRESS")
	if brokerForward, errs[3] = settings.Required("AIRLOCK_BROKER_FORWARD_ADDRESS"); errs[3] == nil {
		g.brokerForward, errs[3] = mtls.Addresses(brokerForward)
	}
	rateMiB, errs[6] = settings.MiB("AIRLOCK_SANDBOX_NETWORK_RATE", defaultMiBPerSecond)
	g.bytesPerSecond = int(rateMiB) << 20
	g.identity, errs[4] = mtls.FromEnv(ctx, mtls.Egress)
	g.dialer, errs[5] = outbound.FromEnv()
	g.approvalWait, errs[7] = approvalWaitFromEnv()
	g.downloads, errs[8] = downloadsFromEnv()
	if err := errors.Join(errs[:]...); err != nil {
		return err
	}
	scheduler, err := g.identity.Dial(schedulerAddress, mtls.Scheduler)
	if err != nil {
		return err
	}
	defer scheduler.Close()
	broker, err := g.identity.Dial(brokerAddress, mtls.Broker)
	if err != nil {
		return err
	}
	defer broker.Close()
	if g.minter, err = newMinter(fleetv1.NewAuthorityServiceClient(broker)); err != nil {
		return err
	}
	listener, err := daemon.Listen(ctx, listen)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { listener.Close() })()

	g.approvals = fleetv1.NewAskServiceClient(scheduler)
	g.log = newLogbook(fleetv1.NewEgressLogServiceClient(scheduler))
	go g.minter.keepFresh(ctx)
	go func() {
		for {
			conn, err := listener.Accept()
			if errors.Is(err, net.ErrClosed) {
				return
			}
			if unixConn, ok := conn.(*net.UnixConn); ok {
				go g.obey(unixConn)
			} else {
				daemon.Sleep(ctx, 100*time.Millisecond)
			}
		}
	}()
	daemon.Ready()
	ctx, quit := context.WithCancelCause(ctx)
	go func() { quit(g.awaitNewIdentity(ctx)) }()
	if g.log.Run(ctx); errors.Is(context.Cause(ctx), errRejoined) {
		return errRejoined
	}
	return nil
}

var errRejoined = errors.New("the worker has joined anew, and this gateway must be started again")

// awaitNewIdentity notices an identity that the worker has put in place of ours.
func (g *gateway) awaitNewIdentity(ctx context.Context) error {
	for daemon.Sleep(ctx, 2*time.Second) {
		if stored, err := mtls.Read(os.Getenv("AIRLOCK_IDENTITY_FILE")); err == nil && (!stored.Matches(g.identity) || g.identity.Expired()) {
			return errRejoined
		}
	}
	return nil
}

// obey serves a worker. Sandboxes keep their network while it restarts.
func (g *gateway) obey(conn *net.UnixConn) {
	defer conn.Close()
	for {
		req, reply := new(fleetv1.ControlRequest), new(fleetv1.ControlReply)
		files, err := egressctl.Receive(conn, req, egressctl.AttachFiles)
		if err != nil {
			return
		}
		if err := g.act(req, files, reply); err != nil {
			egressctl.Close(files)
			reply.Error = err.Error()
		}
		if egressctl.Send(conn, reply) != nil {
			return
		}
	}
}

func (g *gateway) act(req *fleetv1.ControlRequest, files []*os.File, reply *fleetv1.ControlReply) (err error) {
	defer daemon.Recover(context.Background(), "act on a worker's request", &err)
	p, err := policy.Compile(req.Policy)
	if err != nil {
		return err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	switch s := g.sandboxes[req.SandboxId]; {
	case req.Action == fleetv1.ControlRequest_LIST:
		reply.SandboxIds = slices.Collect(maps.Keys(g.sandboxes))
	case req.Action == fleetv1.ControlRequest_ATTACH && s == nil && len(files) == egressctl.AttachFiles:
		if s, err = g.open(req, p, files); err == nil {
			g.sandboxes[req.SandboxId] = s
		}
	case req.Action == fleetv1.ControlRequest_DETACH:
		if delete(g.sandboxes, req.SandboxId); s != nil {
			s.close()
		}
	case req.Action == fleetv1.ControlRequest_SET_POLICY && s != nil:
		// An order that its worker gave up on may still be read, once a gateway that hung carries on.
		if req.Policy.GetVersion() >= s.policyVersion {
			s.policyVersion = req.Policy.GetVersion()
			s.fence.set(req)
			s.setPolicy(p)
		}
	case req.Action == fleetv1.ControlRequest_LEASE:
		g.extendLease(time.Duration(req.UntilNanos))
	case req.Action == fleetv1.ControlRequest_REFUSALS && s != nil:
		reply.Refusals = s.journal.refusalsSince(time.Unix(0, req.SinceUnixNanos))
	default:
		err = fmt.Errorf("cannot %s sandbox %s", req.Action, req.SandboxId)
	}
	return err
}
