// Package gateway is the API's front door, for gRPC and HTTP on one port. It
// authenticates, checks and routes. Calls into a sandbox go straight to its worker.
//
// Keys and routes are caches, which it can ask for again. Two things are its own:
// audit entries that are not yet stored, which it keeps in a journal on disk; and E2B's
// polled watches of sandboxes from an earlier release, which end with the process.
package gateway

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"buf.build/go/protovalidate"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/grpcmeter"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/recovery"
	"github.com/airlock/airlock/pkg/relay"
	"github.com/airlock/airlock/pkg/settings"
	"github.com/airlock/airlock/services/gateway/internal/audit"
	"github.com/airlock/airlock/services/gateway/internal/httpapi"
)

type gateway struct {
	scheduler, broker *grpc.ClientConn
	keys              *keys
	routes            *routes
	validator         protovalidate.Validator
	auditLog          *audit.Log
	shares            shares
	buffers           *budget.Budget
	tls               *tls.Config
	previewDomain     string
	healthCalls       atomic.Int32
}

// Run serves until ctx ends.
func Run(ctx context.Context) error {
	schedulerAddress, err1 := settings.Required("AIRLOCK_SCHEDULER_ADDRESS")
	identity, err2 := mtls.FromEnv(ctx, mtls.Gateway)
	validator, err3 := newValidator()
	brokerAddress, err4 := settings.Required("AIRLOCK_BROKER_ADDRESS")
	secure, err5 := tlsFromEnv()
	previewDomain, err6 := previewDomainFromEnv()
	if err := errors.Join(err1, err2, err3, err4, err5, err6); err != nil {
		return err
	}
	scheduler, err := identity.Dial(schedulerAddress, mtls.Scheduler)
	if err != nil {
		return err
	}
	defer scheduler.Close()
	broker, err := identity.Dial(brokerAddress, mtls.Broker)
	if err != nil {
		return err
	}
	defer broker.Close()
	directory := fleetv1.NewDirectoryServiceClient(scheduler)
	auditLog, err := openAuditLog(ctx, directory)
	if err != nil {
		return err
	}
	g := &gateway{
		scheduler: scheduler, broker: broker, keys: newKeys(directory), routes: newRoutes(directory, identity),
		validator: validator, auditLog: auditLog, tls: secure, previewDomain: previewDomain,
		shares:  shares{tenants: map[string]*share{}},
		buffers: relay.NewBudget(),
	}
	g.keys.onRemoved = g.routes.shun
	defer g.routes.close()

	listener, err := daemon.Listen(ctx, settings.Listen())
	if err != nil {
		return err
	}
	if at, ok := listener.Addr().(*net.TCPAddr); ok && secure == nil && !at.IP.IsLoopback() {
		slog.Warn("API keys will cross the network in the clear; set AIRLOCK_TLS_CERT_FILE, or put a proxy with TLS in front")
	}
	// The audit log outlasts the calls.
	logging, stop := context.WithCancel(context.WithoutCancel(ctx))
	var loops sync.WaitGroup
	defer loops.Wait()
	defer stop()
	loops.Go(func() { g.auditLog.Run(logging) })
	loops.Go(func() { g.keys.keepUp(logging) })
	daemon.Ready("address", listener.Addr(), "tls", secure != nil)
	return g.serve(ctx, listener)
}

// serve has HTTP requests make gRPC calls in memory, so that both kinds of
// caller meet the very same checks.
func (g *gateway) serve(ctx context.Context, listener net.Listener) error {
	server := g.newGRPCServer()
	inMemory := bufconn.Listen(limits.StreamWindowBytes)
	self, err := grpc.NewClient("passthrough:///gateway", append(limits.DialOptions(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUnaryInterceptor(noteUnaryCaller),
		grpc.WithStreamInterceptor(noteStreamCaller),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return inMemory.DialContext(ctx) }),
	)...)
	if err != nil {
		return err
	}
	defer self.Close()
	handler, err := g.front(ctx, self)
	if err != nil {
		return err
	}

	grpcListener, httpListener := split(listener, g.tls)
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return daemon.Serve(ctx, server, meteredListener{grpcListener, grpcmeter.NewBudget()}) })
	group.Go(func() error { return daemon.Serve(ctx, server, inMemory) })
	group.Go(func() error { return httpapi.Serve(ctx, handler, budgetedListener{httpListener, g.accountOfEdge}) })
	return group.Wait()
}

func (g *gateway) newGRPCServer() *grpc.Server {
	server := grpc.NewServer(append(limits.ServerOptions(),
		relay.ServerOption,
		limits.ReadyGoroutines,
		grpc.ChainStreamInterceptor(recovery.Stream, g.guard),
		grpc.ConnectionTimeout(greetingDeadline),
		// A reader that has vanished must not hold its process back for ever.
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Minute, Timeout: 10 * time.Minute}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 10 * time.Second, PermitWithoutStream: true}),
		grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
			method, _ := grpc.MethodFromServerStream(stream)
			return apierr.WrongMethod.New("this server has no method %q", method)
		}),
	)...)
	// All are registered as streams, so all pass guard.
	relay.Register(server, answerHealth, healthService)
	reflection.Register(server)
	offer := func(to audience, forward handler, services ...protoreflect.ServiceDescriptor) {
		handle := g.audited(permitted(to, g.budgeted(g.checked(forward))))
		if to == tenants {
			handle = g.withNames(handle)
		}
		relay.Register(server, handle, services...)
	}
	offer(tenants, g.toGuest, relay.InSandbox...)
	offer(tenants, g.toScheduler, named("Sandbox", "Snapshot", "Volume", "Egress", "Usage", "Token", "Audit", "Template", "Build")...)
	offer(tenants, g.toScheduler, named("Profile", "Approval")...)
	offer(operators, g.toScheduler, named("Pool", "Worker", "Tenant", "Key")...)
	offer(tenants, g.describe, named("Server")...)
	offer(tenants, g.toBroker, named("Secret", "Webhook")...)
	offer(operators, g.toBroker, named("Rotation")...)
	return server
}

// named finds services of the API.
func named(names ...string) (services []protoreflect.ServiceDescriptor) {
	for _, name := range names {
		found, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName("airlock.v1." + name + "Service"))
		services = append(services, found.(protoreflect.ServiceDescriptor))
	}
	return services
}

// StreamRoutes lists the HTTP routes that no .proto file has.
func StreamRoutes() []string { return httpapi.StreamRoutes() }
