package egress

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/egressctl"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/policy"
)

// What one sandbox may take of a gateway that it shares.
const (
	maxConnections       = 512
	maxRequests          = 1024
	connectionsPerSecond = 500
	lookupsPerSecond     = 200
	burstSeconds         = 5
)

type sandbox struct {
	*gateway
	id, tenant string
	generation int64
	names      *names
	journal    *journal
	policy     atomic.Pointer[policy.Policy]
	fence      fence
	meters     meters
	account    budget.Account
	// policyVersion is guarded by gateway.mu.
	policyVersion int64
	// life ends when the sandbox is detached.
	life  context.Context
	close context.CancelFunc

	connections, requests, outward atomic.Int32
	refusing, asking               atomic.Int32
	connects, lookups, askRate     *rate.Limiter
	web                            *handOff
	upstream, toBroker             *outbound.Transports

	usesMu sync.Mutex
	uses   map[*use]bool
}

// use is something under way that a new policy may forbid.
type use struct {
	allowed func(*policy.Policy) bool
	end     func()
}

func (g *gateway) open(req *fleetv1.ControlRequest, p *policy.Policy, files []*os.File) (*sandbox, error) {
	s := &sandbox{
		gateway: g, id: req.SandboxId, tenant: req.Policy.GetTenant(), generation: req.Generation,
		journal: newJournal(req.Policy.GetTenant(), req.SandboxId, g.log), uses: map[*use]bool{},
		connects: rate.NewLimiter(connectionsPerSecond, burstSeconds*connectionsPerSecond),
		lookups:  rate.NewLimiter(lookupsPerSecond, burstSeconds*lookupsPerSecond),
		askRate:  rate.NewLimiter(asksPerSecond, asksBurst),
	}
	s.fence.lease, s.meters = &g.lease, newMeters(g.bytesPerSecond)
	s.account = g.buffers.Account(req.Policy.GetTenant(), req.SandboxId)
	s.policyVersion = req.Policy.GetVersion()
	s.fence.set(req)
	s.policy.Store(p)
	var err error
	if s.names, err = loadNames(files[2]); err != nil {
		return nil, err
	}
	tcp, err := net.FileListener(files[0])
	if err != nil {
		return nil, err
	}
	udp, err := net.FilePacketConn(files[1])
	if err != nil {
		return nil, errors.Join(err, tcp.Close())
	}
	egressctl.Close(files[:2])

	readAheads := semaphore.NewWeighted(maxReadAheads)
	s.upstream = outbound.NewTransports(g.dialer.TLS(""), func(ctx context.Context, _, address string) (net.Conn, error) {
		t, _ := outbound.ParseTarget(address)
		conn, err := s.dial(ctx, t)
		if err != nil {
			return nil, err
		}
		return &readAhead{Conn: conn, buffers: readAheads}, nil
	})
	s.upstream.ProxyPlainHTTP(g.dialer, s.policy.Load, func(ctx context.Context, network, address string) (net.Conn, error) {
		t, _ := outbound.ParseTarget(address)
		return s.dialWith(ctx, t, func() (net.Conn, netip.Addr, error) {
			conn, err := g.dialer.DialProxy(ctx, network, address)
			return conn, netip.Addr{}, err
		})
	})
	// A pool of its own, so that its stalled uploads hold up no other sandbox.
	s.toBroker = outbound.NewTransports(g.identity.ClientTLS(mtls.Broker), outbound.Bounded(func(ctx context.Context, _, _ string) (net.Conn, error) {
		return s.throughFence(ctx, func() (net.Conn, error) { return g.dialBroker(ctx) })
	}))
	life, end := context.WithCancel(context.Background())
	s.life, s.web = life, &handOff{Listener: tcp, conns: make(chan net.Conn), done: life.Done()}
	s.close = func() {
		end()
		tcp.Close()
		udp.Close()
		s.setPolicy(new(policy.Policy))
		s.upstream.CloseIdleConnections()
		s.toBroker.CloseIdleConnections()
		s.names.file.Close()
	}
	go s.accept(tcp)
	go s.serveDatagrams(udp.(*net.UDPConn))
	go s.serveWeb()
	return s, nil
}

// setPolicy also ends all that the policy does not allow.
func (s *sandbox) setPolicy(p *policy.Policy) {
	s.usesMu.Lock()
	s.policy.Store(p)
	uses := slices.Collect(maps.Keys(s.uses))
	s.usesMu.Unlock()
	for _, u := range uses {
		if !u.allowed(p) {
			u.end()
		}
	}
}

// track has end called once a policy fails allowed, be it the present one.
func (s *sandbox) track(allowed func(*policy.Policy) bool, end func()) (untrack func()) {
	u := &use{allowed, end}
	s.usesMu.Lock()
	s.uses[u] = true
	s.usesMu.Unlock()
	if !allowed(s.policy.Load()) {
		end()
	}
	return func() {
		s.usesMu.Lock()
		defer s.usesMu.Unlock()
		delete(s.uses, u)
	}
}

// dial connects outward, for as long as the policy allows name and address.
func (s *sandbox) dial(ctx context.Context, t policy.Target) (net.Conn, error) {
	return s.dialWith(ctx, t, func() (net.Conn, netip.Addr, error) { return s.dialer.Dial(ctx, t, s.policy.Load()) })
}

func (s *sandbox) dialWith(ctx context.Context, t policy.Target, dial func() (net.Conn, netip.Addr, error)) (net.Conn, error) {
	// A dial goes on after its request has been cancelled, so requests do not bound them.
	if s.outward.Add(1) > maxRequests {
		s.outward.Add(-1)
		return nil, &outbound.RefusedError{Reason: "too many connections to hosts are open or opening"}
	}
	var addr netip.Addr
	conn, err := s.throughFence(ctx, func() (conn net.Conn, err error) {
		conn, addr, err = dial()
		return conn, err
	})
	if err != nil {
		s.outward.Add(-1)
		return nil, err
	}
	untrack := s.track(func(p *policy.Policy) bool {
		// In a sandbox that asks, each request and tunnel that uses the connection is tracked by itself.
		return p.IfApproved().Connect(t).Allowed && p.Address(addr, t.Port).Allowed
	}, func() { conn.Close() })
	return &trackedConn{Conn: conn, release: sync.OnceFunc(func() {
		untrack()
		s.outward.Add(-1)
	})}, nil
}

// dialBroker takes any that answers.
func (g *gateway) dialBroker(ctx context.Context) (conn net.Conn, err error) {
	for _, i := range rand.Perm(len(g.brokerForward)) {
		if conn, err = (&net.Dialer{Timeout: 5 * time.Second}).DialContext(ctx, "tcp", g.brokerForward[i]); err == nil {
			break
		}
	}
	return conn, err
}

// trackedConn calls release when it is closed.
type trackedConn struct {
	net.Conn
	release func()
}

func (c *trackedConn) CloseWrite() error { return outbound.CloseWrite(c.Conn) }

func (c *trackedConn) Close() error {
	defer c.release()
	return c.Conn.Close()
}
