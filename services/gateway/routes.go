package gateway

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/mtls"
)

// maxRoutes bounds the cache. A route that is dropped costs one lookup.
const maxRoutes = 200_000

// routes remembers where sandboxes are. An entry needs no expiry, since a worker
// refuses a call for a placement that it does not hold.
type routes struct {
	directory fleetv1.DirectoryServiceClient
	identity  *mtls.Identity

	mu      sync.Mutex
	known   map[sandboxKey]route
	workers map[string]workerLine
	// removed has the workers that are not believed, whatever their certificates say.
	removed []string
}

type sandboxKey struct{ tenant, id string }

type route struct {
	conn       *grpc.ClientConn
	generation int64
}

type workerLine struct {
	address string
	conn    *grpc.ClientConn
}

func newRoutes(directory fleetv1.DirectoryServiceClient, identity *mtls.Identity) *routes {
	return &routes{directory: directory, identity: identity, known: map[sandboxKey]route{}, workers: map[string]workerLine{}}
}

func (r *routes) get(ctx context.Context, key sandboxKey) (route, error) {
	r.mu.Lock()
	found, ok := r.known[key]
	r.mu.Unlock()
	if ok {
		return found, nil
	}
	return r.refresh(ctx, key)
}

// refresh asks the scheduler. If that is down, what was known stays known.
func (r *routes) refresh(ctx context.Context, key sandboxKey) (route, error) {
	ctx, cancel := context.WithTimeout(ctx, lookupDeadline)
	defer cancel()
	at, err := r.directory.Locate(ctx, &fleetv1.LocateRequest{Tenant: key.tenant, SandboxId: key.id})
	return r.learn(key, at, err)
}

// wake takes as long as the sandbox does.
func (r *routes) wake(ctx context.Context, key sandboxKey) (route, error) {
	at, err := r.directory.Wake(ctx, &fleetv1.WakeRequest{Tenant: key.tenant, SandboxId: key.id})
	if kind, known := apierr.KindOf(err); known && kind != apierr.Interrupted || ctx.Err() != nil {
		return route{}, cmp.Or(ctx.Err(), err)
	}
	return r.learn(key, at, err)
}

func (r *routes) learn(key sandboxKey, at *fleetv1.LocateResponse, err error) (route, error) {
	if apierr.Refused(err) {
		r.forget(key)
		return route{}, err
	}
	if err != nil {
		slog.Warn("a sandbox was not located", "sandbox", key.id, "error", err)
		return route{}, apierr.Unavailable.New("the sandbox cannot be located or woken while the scheduler or its database is down; try again")
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	if slices.Contains(r.removed, at.Worker) {
		return route{}, apierr.Unavailable.New("the sandbox's worker has just been removed; try again")
	}
	line := r.workers[at.Worker]
	if line.address != at.Address {
		conn, err := r.identity.DialWorker(at.Address, at.Worker)
		if err != nil {
			return route{}, err
		}
		if line.conn != nil {
			line.conn.Close()
		}
		line = workerLine{at.Address, conn}
		r.workers[at.Worker] = line
	}
	r.keep(key, route{line.conn, at.Generation})
	return r.known[key], nil
}

// expect spares a new sandbox's first call the lookup. If the guess is wrong, the worker refuses it.
func (r *routes) expect(key sandboxKey, worker string) {
	const firstGeneration = 1
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, known := r.known[key]; !known && r.workers[worker].conn != nil {
		r.keep(key, route{r.workers[worker].conn, firstGeneration})
	}
}

// keep needs r.mu.
func (r *routes) keep(key sandboxKey, to route) {
	for other := range r.known {
		if len(r.known) < maxRoutes {
			break
		}
		delete(r.known, other)
	}
	r.known[key] = to
}

func (r *routes) forget(key sandboxKey) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.known, key)
}

// shun ends the calls to workers that have been removed, and forgets the way to them.
func (r *routes) shun(workers []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.removed = workers
	for _, name := range workers {
		if line, known := r.workers[name]; known {
			line.conn.Close()
			delete(r.workers, name)
			maps.DeleteFunc(r.known, func(_ sandboxKey, to route) bool { return to.conn == line.conn })
		}
	}
}

func (r *routes) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, line := range r.workers {
		line.conn.Close()
	}
}
