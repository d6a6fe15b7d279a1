package simulation

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/services/scheduler"
)

// controlHost is a machine that runs a scheduler. It is guarded by fleet.mu.
type controlHost struct {
	fleet *fleet
	name  string
	link  link
	// process is nil while no scheduler runs.
	process *schedulerProcess
	// databaseOutages counts those in force.
	databaseOutages int
}

// schedulerProcess is a grpc.ServiceRegistrar, so that calls need no network.
type schedulerProcess struct {
	*endpoint
	life    context.Context
	end     context.CancelFunc
	methods map[string]method
	// trap is a fault that waits for a later message to Postgres. It is guarded by fleet.mu.
	trap *trap
}

type method struct {
	server  any
	handler grpc.MethodHandler
}

// trap lets some messages to Postgres pass, and decides the fate of the next.
type trap struct {
	passing int
	fate    writeFate
	// kills is set if the scheduler dies there too.
	kills bool
}

func (p *schedulerProcess) RegisterService(service *grpc.ServiceDesc, server any) {
	for _, m := range service.Methods {
		p.methods["/"+service.ServiceName+"/"+m.MethodName] = method{server, m.Handler}
	}
}

// listener needs fleet.mu.
func (c *controlHost) listener() *endpoint {
	if c.process == nil || c.process.onReport == nil {
		return nil
	}
	return c.process.endpoint
}

// start does nothing if a scheduler runs there.
func (c *controlHost) start() {
	f := c.fleet
	p := &schedulerProcess{endpoint: &endpoint{fleet: f, link: &c.link}, methods: map[string]method{}}
	if locked(f, func() bool { return c.process != nil }) {
		return
	}
	p.life, p.end = context.WithCancel(context.Background())
	pool := f.database.connect(f.t, func() writeFate { return c.fateOfWrite(p) })
	config := scheduler.DefaultConfig()
	config.LostAfter = lostAfter
	config.Grace = grace
	config.StoreFailedAfter = storeFailedAfter
	s, err := scheduler.Start(p.life, config, scheduler.Connections{Postgres: pool, Bus: p, Store: f.store})
	check(f.t, err)
	s.Register(p)
	f.with(func() { c.process = p })
	context.AfterFunc(p.life, func() {
		s.Close()
		pool.Close()
	})
}

// kill needs fleet.mu. From here on nothing that the process does reaches anyone.
func (c *controlHost) kill() {
	if c.process != nil {
		c.process.dead = true
		c.process.end()
		c.process = nil
	}
}

func (c *controlHost) fateOfWrite(p *schedulerProcess) writeFate {
	c.fleet.mu.Lock()
	defer c.fleet.mu.Unlock()
	trap := p.trap
	switch {
	case p.dead || c.databaseOutages > 0:
		return neverSent
	case trap == nil:
		return delivered
	case trap.passing > 0:
		trap.passing--
		return delivered
	}
	p.trap = nil
	if trap.kills {
		c.kill()
	}
	return trap.fate
}

// api is a grpc.ClientConnInterface that calls any scheduler that runs, as a gateway does.
type api struct {
	grpc.ClientConnInterface
	fleet *fleet
}

func (a api) Invoke(ctx context.Context, name string, req, reply any, _ ...grpc.CallOption) error {
	p := locked(a.fleet, func() *schedulerProcess {
		for _, i := range a.fleet.chance.Perm(len(a.fleet.schedulers)) {
			if p := a.fleet.schedulers[i].process; p != nil {
				return p
			}
		}
		return nil
	})
	if p == nil {
		return apierr.Unavailable.New("no scheduler is running")
	}
	sent, _ := metadata.FromOutgoingContext(ctx)
	ctx, cancel := context.WithCancel(metadata.NewIncomingContext(ctx, sent))
	defer cancel()
	defer context.AfterFunc(p.life, cancel)()
	decode := func(into any) error {
		proto.Merge(into.(proto.Message), req.(proto.Message))
		return nil
	}
	m := p.methods[name]
	answer, err := m.handler(m.server, ctx, decode, record.HideCauses)
	if _, known := apierr.KindOf(err); p.life.Err() != nil || err != nil && !known {
		return apierr.Interrupted.New("the call broke off: %v", err)
	}
	if err == nil {
		proto.Merge(reply.(proto.Message), answer.(proto.Message))
	}
	return err
}
