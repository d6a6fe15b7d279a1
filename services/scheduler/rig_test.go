package scheduler

import (
	"context"
	"crypto/rand"
	"fmt"
	"math"
	"os"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/authority"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/natsserver"
	"github.com/airlock/airlock/pkg/objects"
	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/pkg/testenv"
)

// natsPayload is a limit that an operator's own NATS server may have, and that a create can exceed.
const natsPayload = 64 << 10

// rig is a real Postgres and a real NATS server, for schedulers with workers that only say yes.
type rig struct {
	t         *testing.T
	authority *authority.Authority
	postgres  *testenv.Postgres
	natsURL   string
	// record is the test's own way to the database.
	record *pgxpool.Pool
}

func newRig(t *testing.T) *rig {
	testenv.NeedRoot(t)
	r := &rig{t: t, authority: succeeds(authority.Parse(succeeds(authority.Generate())(t)))(t)}
	r.postgres = succeeds(testenv.StartPostgres(t.Context(), os.DevNull))(t)
	t.Cleanup(func() { noError(t, r.postgres.Close()) })
	config := succeeds(r.authority.NATSConfig())(t)
	config = regexp.MustCompile(`max_payload: \d+`).ReplaceAllString(config, fmt.Sprint("max_payload: ", natsPayload))
	nats := succeeds(natsserver.Start(config, natsserver.AnyPort))(t)
	t.Cleanup(nats.Shutdown)
	r.natsURL = nats.ClientURL()
	r.record = r.openDatabase()
	noError(t, Migrate(t.Context(), r.record))
	return r
}

func noError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func succeeds[T any](v T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		noError(t, err)
		return v
	}
}

func (r *rig) openDatabase() *pgxpool.Pool {
	pool := succeeds(record.Open(r.t.Context(), r.postgres.URL))(r.t)
	r.t.Cleanup(pool.Close)
	return pool
}

func (r *rig) identity(role mtls.Role, name string) *mtls.Identity {
	return succeeds(r.authority.Identity(role, name, time.Hour))(r.t)
}

func (r *rig) joinBus(id *mtls.Identity) *bus.Bus {
	b := succeeds(bus.Connect(r.natsURL, id))(r.t)
	r.t.Cleanup(b.Close)
	return b
}

// startScheduler gives its address.
func (r *rig) startScheduler() string {
	t := r.t
	config := DefaultConfig()
	config.Authority = r.authority
	id := r.identity(mtls.Scheduler, strings.ToLower(rand.Text()))
	store := succeeds(objects.Open(t.Context(), t.TempDir()))(t)
	s := succeeds(Start(t.Context(), config, Connections{Postgres: r.openDatabase(), Bus: r.joinBus(id), Store: store}))(t)
	t.Cleanup(s.Close)
	listener := succeeds(daemon.Listen(t.Context(), "127.0.0.1:0"))(t)
	server := s.newServer(id)
	t.Cleanup(server.Stop)
	go func() { _ = server.Serve(listener) }()
	return listener.Addr().String()
}

func (r *rig) dial(address string, role mtls.Role, name string) *grpc.ClientConn {
	conn := succeeds(r.identity(role, name).Dial(address, mtls.Scheduler))(r.t)
	r.t.Cleanup(func() { conn.Close() })
	return conn
}

// call is the context of a tenant's call. Its deadline bounds what must happen, and times nothing.
func (r *rig) call() context.Context {
	ctx, cancel := context.WithTimeout(r.t.Context(), time.Minute)
	r.t.Cleanup(cancel)
	return metadata.AppendToOutgoingContext(ctx, rpcmeta.Tenant, "default")
}

// startWorker returns once a scheduler has answered it. It runs whatever it is told to, and never reports it.
func (r *rig) startWorker(name string) {
	b := r.joinBus(r.identity(mtls.Worker, name))
	noError(r.t, b.OnOrder(name, func(order *fleetv1.Order) *fleetv1.SandboxStatus {
		status := &fleetv1.SandboxStatus{SandboxId: order.SandboxId, Generation: order.Generation,
			Phase: fleetv1.SandboxStatus_RUNNING}
		switch {
		case order.GetPause() != nil:
			status.Phase = fleetv1.SandboxStatus_PAUSED
		case order.GetDestroy() != nil:
			status.Phase = fleetv1.SandboxStatus_ABSENT
		case order.GetCapture() != nil:
			status.Captured = &fleetv1.SandboxStatus_Captured{Ref: &snapshotv1.Ref{Digest: strings.Repeat("0", 64)}}
		}
		return status
	}))
	heard := make(chan struct{})
	markHeard := sync.OnceFunc(func() { close(heard) })
	go bus.Reporter{
		Obey: func(*fleetv1.ReportReply, time.Time) { markHeard() },
		Describe: func(bool) *fleetv1.Report {
			return &fleetv1.Report{
				Worker:            name,
				HostUptimeSeconds: math.MaxInt32,
				Templates:         []string{template.Base},
				Capacity: &fleetv1.Report_Capacity{Cpus: 100, MemoryMib: 100 << 10, Sandboxes: 100,
					DiskMib: shape.Default.DiskMiB},
			}
		},
	}.Run(r.t.Context(), b)
	select {
	case <-heard:
	case <-r.call().Done():
		r.t.Fatal("no scheduler answered the worker")
	}
}

func (r *rig) count(query string) (n int) {
	r.t.Helper()
	noError(r.t, r.record.QueryRow(r.t.Context(), query).Scan(&n))
	return n
}

// awaitCount polls, since Postgres sends no event for what its sessions are doing.
func (r *rig) awaitCount(query string, least int) {
	r.t.Helper()
	for ctx := r.call(); r.count(query) < least; {
		if !daemon.Sleep(ctx, 10*time.Millisecond) {
			r.t.Fatalf("%s: never reached %d", query, least)
		}
	}
}

// lock runs a statement in a transaction that lasts until the function that it gives is called.
func (r *rig) lock(statement string) (unlock func()) {
	tx := succeeds(r.record.Begin(r.t.Context()))(r.t)
	unlock = func() { _ = tx.Rollback(context.Background()) }
	r.t.Cleanup(unlock)
	succeeds(tx.Exec(r.t.Context(), statement))(r.t)
	return unlock
}

const countWaiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
