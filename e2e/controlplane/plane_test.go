package controlplane

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/testenv"
)

// plane is a control plane, as its operator sees it through gateway-1.
type plane struct {
	t      *testing.T
	fleet  *testenv.Fleet
	worker *worker
	api    *client.Client
	url    string
	key    string
	db     *pgxpool.Pool
}

func startPlane(t *testing.T, copies int, settings ...string) *plane {
	testenv.NeedRoot(t)
	f := must(testenv.NewFleet(t.Context(), copies, settings...))(t)
	t.Cleanup(func() { check(t, f.Close()) })
	s := must(f.Through("gateway-1"))(t)
	t.Cleanup(func() { s.Client.Close() })
	p := &plane{t: t, fleet: f, worker: startWorker(t, f), api: s.Client, url: s.Access.URL, key: s.Access.APIKey}
	// What a test itself reads and writes is left out of Postgres's statistics.
	p.db = must(pgxpool.New(t.Context(), f.Postgres.URL+"&track_counts=off"))(t)
	t.Cleanup(p.db.Close)
	p.awaitServices()
	return p
}

// in is the same plane, for a subtest.
func (p *plane) in(t *testing.T) *plane {
	sub := *p
	sub.t = t
	t.Cleanup(p.worker.dropHolds)
	return &sub
}

func (p *plane) awaitServices() {
	until(p.t, "the services answer", func() bool {
		_, brokerErr := p.api.ListSecrets(p.t.Context(), &airlockv1.ListSecretsRequest{})
		workers, _ := p.api.ListWorkers(p.t.Context(), &airlockv1.ListWorkersRequest{})
		return brokerErr == nil && len(workers.GetWorkers()) > 0
	})
}

func (p *plane) kill(part string) { p.fleet.Parts[part].Stop(syscall.SIGKILL) }

func (p *plane) start(part string) {
	check(p.t, p.fleet.Parts[part].Start())
	p.awaitServices()
}

// tryE2B gives the status 0 for a request that broke off.
func (p *plane) tryE2B(method, path, body string) (status int, answer string) {
	req, err := http.NewRequestWithContext(p.t.Context(), method, p.url+path, strings.NewReader(body))
	if err != nil {
		return 0, err.Error()
	}
	req.Header.Set("X-Api-Key", p.key)
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return 0, err.Error()
	}
	defer resp.Body.Close()
	data, _ := io.ReadAll(resp.Body) // A short one fails where it is used.
	return resp.StatusCode, string(data)
}

func (p *plane) e2b(want int, method, path, body string) string {
	p.t.Helper()
	status, answer := p.tryE2B(method, path, body)
	if status != want {
		p.t.Fatalf("%s %s: got %d %s, want %d", method, path, status, answer, want)
	}
	return answer
}

func (p *plane) createE2B(body string) string {
	p.t.Helper()
	var made struct{ SandboxID string }
	check(p.t, json.Unmarshal([]byte(p.e2b(http.StatusCreated, "POST", "/sandboxes", body)), &made))
	return made.SandboxID
}

// post asks for one of E2B's actions on a sandbox.
func (p *plane) post(want int, id, action, body string) {
	p.t.Helper()
	p.e2b(want, "POST", "/sandboxes/"+id+"/"+action, body)
}

// beginPost is post in the background, and gives the status.
func (p *plane) beginPost(id, action, body string) <-chan int {
	return begin(func() int {
		status, _ := p.tryE2B("POST", "/sandboxes/"+id+"/"+action, body)
		return status
	})
}

func (p *plane) create(req *airlockv1.CreateSandboxRequest) string {
	return must(p.api.CreateSandbox(p.t.Context(), req))(p.t).Id
}

func (p *plane) get(id string) *airlockv1.Sandbox {
	p.t.Helper()
	return must(p.api.GetSandbox(p.t.Context(), &airlockv1.GetSandboxRequest{Id: id}))(p.t)
}

func (p *plane) update(id string, to *airlockv1.Sandbox, fields ...string) error {
	req := &airlockv1.UpdateSandboxRequest{Id: id, Sandbox: to, UpdateMask: &fieldmaskpb.FieldMask{Paths: fields}}
	_, err := p.api.UpdateSandbox(p.t.Context(), req)
	return err
}

func (p *plane) suspend(id string) {
	must(p.api.SuspendSandbox(p.t.Context(), &airlockv1.SuspendSandboxRequest{Id: id}))(p.t)
}

func (p *plane) resume(id string) {
	must(p.api.ResumeSandbox(p.t.Context(), &airlockv1.ResumeSandboxRequest{Id: id}))(p.t)
}

func (p *plane) awaitState(id string, state airlockv1.Sandbox_State) {
	p.t.Helper()
	until(p.t, fmt.Sprint("it is ", state), func() bool { return p.get(id).State == state })
}

func (p *plane) exec(sql string, args ...any) { must(p.db.Exec(p.t.Context(), sql, args...))(p.t) }

func (p *plane) count(sql string, args ...any) (n int) {
	p.t.Helper()
	check(p.t, p.db.QueryRow(p.t.Context(), sql, args...).Scan(&n))
	return n
}

// flushStatistics ends the scheduler and the broker, since a connection hands in its statistics as it ends.
func (p *plane) flushStatistics() {
	p.kill("scheduler-1")
	p.kill("broker-1")
	p.db.Reset()
	until(p.t, "their connections have ended", func() bool {
		return p.count("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'") == 1
	})
}

// lock runs a statement, and keeps its locks until the transaction is ended.
func (p *plane) lock(sql string, args ...any) pgx.Tx {
	tx := must(p.db.Begin(p.t.Context()))(p.t)
	p.t.Cleanup(func() { _ = tx.Rollback(p.t.Context()) })
	must(tx.Exec(p.t.Context(), sql, args...))(p.t)
	return tx
}

// awaitWaiters waits until so many calls wait for a lock in Postgres, or the last of them has ended instead.
func awaitWaiters[T any](p *plane, n int, last <-chan T) {
	p.t.Helper()
	const waiters = `SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query NOT LIKE '%Worker%'`
	until(p.t, "the call waits or ends", func() bool { return len(last) > 0 || p.count(waiters) >= n })
}

func begin[T any](call func() T) <-chan T {
	result := make(chan T, 1)
	go func() { result <- call() }()
	return result
}

func until(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited in vain until %s", what)
		}
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		check(t, err)
		return value
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}
