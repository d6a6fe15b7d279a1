package controlplane

import (
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/testenv"
)

// dialAs connects to scheduler-1 or broker-1 as a service on the worker's machine.
func (p *plane) dialAs(own, server mtls.Role) *grpc.ClientConn {
	identity := must(p.fleet.Authority.Identity(own, workerName, time.Hour))(p.t)
	conn := must(identity.Dial(p.fleet.Parts[string(server)+"-1"].Address, server))(p.t)
	p.t.Cleanup(func() { conn.Close() })
	return conn
}

func TestARemovedWorkerIsRefusedOnTheConnectionsThatItHas(t *testing.T) {
	p := startPlane(t, 1, "AIRLOCK_WORKER_LOST_AFTER=8s")
	ctx := t.Context()
	id := p.create(&airlockv1.CreateSandboxRequest{})
	scheduler, broker := p.dialAs(mtls.Worker, mtls.Scheduler), p.dialAs(mtls.Worker, mtls.Broker)
	egressScheduler, egressBroker := p.dialAs(mtls.Egress, mtls.Scheduler), p.dialAs(mtls.Egress, mtls.Broker)
	placement := &fleetv1.GetSnapshotKeyRequest{SandboxId: id, Generation: p.worker.vm(id).status.Generation}
	tenant := &fleetv1.GetTemplateKeyRequest{Tenant: "default"}
	refusals := func() (n int) {
		_, err1 := fleetv1.NewKeyServiceClient(broker).GetSnapshotKey(ctx, placement)
		_, err2 := fleetv1.NewTemplateKeyServiceClient(broker).GetTemplateKey(ctx, tenant)
		_, err3 := fleetv1.NewAuthorityServiceClient(egressBroker).IssueIntermediate(ctx, &fleetv1.IssueIntermediateRequest{})
		_, err4 := fleetv1.NewHostServiceClient(scheduler).SignWrite(ctx, &fleetv1.SignWriteRequest{})
		_, err5 := fleetv1.NewIdentityServiceClient(egressScheduler).Renew(ctx, &fleetv1.RenewRequest{})
		for _, err := range []error{err1, err2, err3, err4, err5} {
			if apierr.Forbidden.Has(err) && strings.Contains(err.Error(), "has been removed") {
				n++
			}
		}
		return n
	}
	equal(t, "refusals before", refusals(), 0)

	_, err := p.api.DeleteWorker(ctx, &airlockv1.DeleteWorkerRequest{Name: workerName})
	equal(t, "it is kept for its sandbox", apierr.WrongState.Has(err), true)
	must(p.api.DeleteWorker(ctx, &airlockv1.DeleteWorkerRequest{Name: workerName, Force: true}))(t)
	equal(t, "refusals after", refusals(), 5)
	p.awaitState(id, airlockv1.Sandbox_FAILED)
	early := p.count("SELECT count(*) FROM events e, workers w WHERE e.state = 'failed' AND e.time < w.due_time")
	equal(t, "sandboxes given up within its lease", early, 0)
}

func TestAWorkerGetsATemplateKeyOnlyWhileItHasAUseForIt(t *testing.T) {
	p := startPlane(t, 1)
	keys := fleetv1.NewTemplateKeyServiceClient(p.dialAs(mtls.Worker, mtls.Broker))
	req := &fleetv1.GetTemplateKeyRequest{Tenant: "default"}
	_, err := keys.GetTemplateKey(t.Context(), req)
	equal(t, "refused with no sandbox", apierr.Forbidden.Has(err), true)

	id := p.create(&airlockv1.CreateSandboxRequest{})
	placement := &fleetv1.GetSnapshotKeyRequest{SandboxId: id, Generation: p.worker.vm(id).status.Generation}
	own := must(fleetv1.NewKeyServiceClient(p.dialAs(mtls.Worker, mtls.Broker)).GetSnapshotKey(t.Context(), placement))(t)
	equal(t, "it is the snapshots' key", string(must(keys.GetTemplateKey(t.Context(), req))(t).Key) == string(own.Key), false)

	_, err = fleetv1.NewTemplateKeyServiceClient(p.dialAs(mtls.Egress, mtls.Broker)).GetTemplateKey(t.Context(), req)
	equal(t, "refused to an egress gateway", apierr.Forbidden.Has(err), true)
}

func TestAnErasureOutlastsItsScheduler(t *testing.T) {
	p := startPlane(t, 1)
	ctx := t.Context()
	must(p.api.CreateTenant(ctx, &airlockv1.CreateTenantRequest{Tenant: &airlockv1.Tenant{Id: "acme"}}))(t)
	acme := p.use("gateway-1", p.newKey("acme"))
	id := must(acme.CreateSandbox(ctx, &airlockv1.CreateSandboxRequest{Labels: map[string]string{"a": "b"}}))(t).Id
	must(acme.CreateSnapshot(ctx, &airlockv1.CreateSnapshotRequest{SandboxId: id}))(t)
	own := p.create(&airlockv1.CreateSandboxRequest{})

	destroy := p.worker.hold(id, "destroy")
	asking, giveUp := context.WithCancel(ctx)
	answered := begin(func() error {
		_, err := p.api.DeleteTenant(asking, &airlockv1.DeleteTenantRequest{Id: "acme"})
		return err
	})
	<-destroy.reached
	until(t, "its key is refused", acme.refused)
	giveUp()
	equal(t, "it was done while its worker held on", <-answered == nil, false)
	p.kill("scheduler-1")
	destroy.release(nil)
	p.start("scheduler-1")
	until(t, "it is erased", func() bool { return p.count("SELECT count(erase_time) FROM tenants") == 1 })
	equal(t, "its captures", p.count("SELECT count(*) FROM images"), 0)
	equal(t, "its labels", p.count("SELECT count(*) FROM sandboxes WHERE labels <> '{}'"), 0)
	equal(t, "another's sandbox", p.get(own).State, airlockv1.Sandbox_RUNNING)
}

// A table that is added later must be emptied too, or be named here.
func TestErasureKnowsEveryTableOfATenants(t *testing.T) {
	p := startPlane(t, 1)
	erasure := string(must(os.ReadFile("../../services/scheduler/sql/queries/erasure.sql"))(t))
	const otherwise = "audit_log build_cache build_sandboxes key_changes pools secret_counts template_tags"
	rows := must(p.db.Query(t.Context(), `SELECT table_name FROM information_schema.columns
		JOIN information_schema.tables USING (table_schema, table_name)
		WHERE column_name = 'tenant_id' AND table_type = 'BASE TABLE' ORDER BY 1`))(t)
	tables := must(pgx.CollectRows(rows, pgx.RowTo[string]))(t)
	left := slices.DeleteFunc(tables, func(table string) bool { return strings.Contains(erasure, "FROM "+table+" ") })
	equal(t, "tables", strings.Join(left, " "), otherwise)
}

func TestHealthTellsOfTheDatabaseAndTheBus(t *testing.T) {
	address := testenv.FreeAddress()
	p := startPlane(t, 1)
	p.kill("scheduler-1")
	p.fleet.Parts["scheduler-1"].Set("AIRLOCK_METRICS_LISTEN=" + address)
	p.start("scheduler-1")
	says := func(words string) func() bool {
		return func() bool {
			resp := must(http.Get("http://" + address + "/healthz"))(t)
			defer resp.Body.Close()
			return strings.Contains(resp.Status+string(must(io.ReadAll(resp.Body))(t)), words)
		}
	}
	until(t, "it is well", says("200"))
	p.fleet.Postgres.Stop(syscall.SIGQUIT)
	until(t, "it misses the database", says("the database does not answer"))
	p.fleet.StopNATS()
	until(t, "it misses NATS", says("NATS does not answer"))
	check(t, errors.Join(p.fleet.Postgres.Start(), p.fleet.StartNATS()))
	until(t, "it is well again", says("200"))
}
