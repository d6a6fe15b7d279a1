package simulation

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc/metadata"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/template"
)

const (
	lostAfter        = 12 * time.Second
	grace            = time.Minute
	storeFailedAfter = 20 * time.Second

	// The tenant "limited" has these quotas, and "default" has none.
	quotaSandboxes = 6
	quotaCPUs      = 4
)

var tenants = []string{"default", "limited"}

// fleet is two schedulers and three workers, and all that they run on.
type fleet struct {
	t        *testing.T
	database *database
	// record is the test's own way to the database, which no fault cuts.
	record     *pgxpool.Pool
	store      *memoryStore
	space      *snapshot.Space
	schedulers []*controlHost
	hosts      []*host
	client     *client.Client
	directory  fleetv1.DirectoryServiceClient
	// calls are the users' calls in progress.
	calls sync.WaitGroup
	// expectPanics is set by a test that causes one.
	expectPanics bool

	// mu guards all that is fake. It is never held while time passes.
	mu sync.Mutex
	// chance decides what a seed cannot, since it is drawn in the order in which goroutines happen to run.
	chance  *rand.Rand
	weather weather
	model   model
	routes  [gateways]map[string]*fleetv1.LocateResponse
	tally   map[string]int
	// trace is the steps, and the services' logs.
	trace  []string
	failed bool
}

// simulate runs a test on a fleet that is up, and then sees that it can be emptied.
func simulate(t *testing.T, seed uint64, test func(f *fleet)) {
	d := newDatabase(t)
	defer slog.SetDefault(slog.Default())
	synctest.Test(t, func(t *testing.T) {
		f := newFleet(t, d, seed)
		defer f.close(seed)
		f.setUp()
		test(f)
		f.emptyAndCheck()
	})
}

func newFleet(t *testing.T, d *database, seed uint64) *fleet {
	f := &fleet{
		t:        t,
		database: d,
		record:   d.connect(t, nil),
		store:    new(memoryStore),
		chance:   rand.New(rand.NewPCG(seed, 0)),
		tally:    map[string]int{},
	}
	f.model = model{fleet: f, sandboxes: map[string]*sandboxModel{}, snapshots: map[string]string{}}
	f.client = client.Over(api{fleet: f})
	f.directory = fleetv1.NewDirectoryServiceClient(api{fleet: f})
	f.space = snapshot.Private(f.store, column[string](f, "SELECT id FROM store")[0], "key-fake", nil)
	for i := range f.routes {
		f.routes[i] = map[string]*fleetv1.LocateResponse{}
	}
	for _, name := range []string{"scheduler-1", "scheduler-2"} {
		f.schedulers = append(f.schedulers, &controlHost{fleet: f, name: name})
	}
	for _, name := range []string{"a", "b", "c"} {
		h := &host{fleet: f, name: name, booted: time.Now(), vms: map[*vm]bool{}, cache: map[string]*snapshot.Manifest{}}
		f.hosts = append(f.hosts, h)
	}
	slog.SetDefault(slog.New(slog.NewTextHandler(traceWriter{f}, &slog.HandlerOptions{
		ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
			if a.Key == slog.TimeKey {
				return slog.Attr{}
			}
			return a
		},
	})))
	return f
}

func (f *fleet) setUp() {
	f.startAll()
	quota := &airlockv1.Quota{Sandboxes: new(int32(quotaSandboxes)), Cpus: new(int32(quotaCPUs))}
	_, err := f.client.CreateTenant(as("default"),
		&airlockv1.CreateTenantRequest{Tenant: &airlockv1.Tenant{Id: "limited", Quota: quota}})
	check(f.t, err)
	f.createVolume()
	f.setPool(1)
	f.await("every worker is ready", func() string { return f.unreadyWorker() })
	time.Sleep(2 * bus.BeatInterval) // By now both schedulers have heard them.
}

func (f *fleet) setPool(size int32) {
	_, err := f.client.SetPool(as("default"), &airlockv1.SetPoolRequest{Template: template.Base, Size: &size})
	check(f.t, err)
}

// startAll starts whatever is not running.
func (f *fleet) startAll() {
	for _, c := range f.schedulers {
		c.start()
	}
	for _, h := range f.hosts {
		h.powerOn()
	}
}

// close ends everything, and says how to repeat a run that has failed.
func (f *fleet) close(seed uint64) {
	f.with(func() {
		for _, c := range f.schedulers {
			c.kill()
		}
		for _, h := range f.hosts {
			h.powerOff()
		}
	})
	f.calls.Wait()
	time.Sleep(2 * time.Hour) // Every timer runs out.
	f.record.Close()
	if f.t.Failed() {
		path := filepath.Join(os.TempDir(), fmt.Sprintf("airlock-simulation-%d.log", seed))
		check(f.t, os.WriteFile(path, []byte(strings.Join(f.trace, "\n")), 0o600))
		f.t.Logf("the seed was %d (AIRLOCK_TEST_SEED=%[1]d repeats its steps), and the whole trace is in %s", seed, path)
	}
}

func (f *fleet) host(name string) *host {
	return f.hosts[slices.IndexFunc(f.hosts, func(h *host) bool { return h.name == name })]
}

func (f *fleet) with(act func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	act()
}

func locked[T any](f *fleet, read func() T) T {
	f.mu.Lock()
	defer f.mu.Unlock()
	return read()
}

// note adds a line to the trace. It needs f.mu.
func (f *fleet) note(format string, args ...any) {
	f.trace = append(f.trace, time.Now().Format("15:04:05.000 ")+fmt.Sprintf(format, args...))
}

// fail reports a run's first broken promise, from which the others mostly follow. It needs f.mu.
func (f *fleet) fail(format string, args ...any) {
	if !f.failed {
		f.failed = true
		f.note("FAILED: "+format, args...)
		f.t.Errorf(format, args...)
	}
}

// stopIfFailed ends the test. Only its own goroutine may call it.
func (f *fleet) stopIfFailed() {
	if f.t.Failed() {
		f.t.FailNow()
	}
}

// traceWriter puts the services' logs into the trace.
type traceWriter struct{ fleet *fleet }

func (w traceWriter) Write(line []byte) (int, error) {
	w.fleet.with(func() { w.fleet.note("%s", bytes.TrimSpace(line)) })
	return len(line), nil
}

// logged lists the lines of the trace that have the words.
func (f *fleet) logged(words string) []string {
	lines := locked(f, func() []string { return slices.Clone(f.trace) })
	return slices.DeleteFunc(lines, func(line string) bool { return !strings.Contains(line, words) })
}

// await lets time pass until there is no hindrance.
func (f *fleet) await(what string, hindrance func() string) {
	f.t.Helper()
	const patience = 3 * time.Minute
	for deadline := time.Now().Add(patience); ; time.Sleep(500 * time.Millisecond) {
		f.stopIfFailed()
		why := hindrance()
		if why == "" {
			return
		}
		if time.Now().After(deadline) {
			f.with(func() { f.fail("gave up waiting until %s: %s", what, why) })
		}
	}
}

// as is the context of an operator's call for a tenant.
func as(tenant string) context.Context {
	return metadata.AppendToOutgoingContext(context.Background(), rpcmeta.Tenant, tenant, rpcmeta.Operator, "yes")
}

// column reads the one column of a query on the record.
func column[T any](f *fleet, query string, args ...any) []T {
	return readRows(f, pgx.RowTo[T], query, args...)
}

func readRows[T any](f *fleet, read pgx.RowToFunc[T], query string, args ...any) []T {
	rows, _ := f.record.Query(context.Background(), query, args...) // CollectRows gives the error.
	values, err := pgx.CollectRows(rows, read)
	if err != nil {
		panic(fmt.Errorf("%s: %w", query, err))
	}
	return values
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
