package scheduler

import (
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/mtls"
)

func logEntry(sandbox, host string, at time.Time) *fleetv1.AppendLogRequest {
	entry := &fleetv1.AppendLogRequest_Entry{SandboxId: sandbox, Sequence: at.UnixNano(),
		Entry: &airlockv1.EgressLogEntry{Host: host}}
	return &fleetv1.AppendLogRequest{Entries: []*fleetv1.AppendLogRequest_Entry{entry}}
}

func TestEgressEntriesOutlastAMove(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	address := r.startScheduler()
	api := client.Over(r.dial(address, mtls.Gateway, "g"))
	r.startWorker("a")
	sb := succeeds(api.CreateSandbox(r.call(), &airlockv1.CreateSandboxRequest{}))(t)
	before := time.Now()
	r.startWorker("b")
	drained := succeeds(api.DrainWorker(r.call(), &airlockv1.DrainWorkerRequest{Name: "a"}))(t)
	if r.count("SELECT count(*) FROM sandboxes WHERE worker = 'b'") != 1 {
		t.Fatalf("it did not move: %v", drained)
	}
	for _, sent := range []struct {
		worker, host string
		at           time.Time
	}{
		{"a", "in-flight.test", before},
		{"a", "after-it-left.test", before.Add(time.Hour)},
		{"stranger", "never-there.test", before.Add(1)},
		{"b", "present.test", time.Now()},
	} {
		gateway := fleetv1.NewEgressLogServiceClient(r.dial(address, mtls.Egress, sent.worker))
		succeeds(gateway.AppendLog(r.call(), logEntry(sb.Id, sent.host, sent.at)))(t)
	}
	var hosts []string
	for _, e := range succeeds(api.ListEgressLog(r.call(), &airlockv1.ListEgressLogRequest{SandboxId: sb.Id}))(t).Entries {
		hosts = append(hosts, e.Host)
	}
	if want := []string{"in-flight.test", "present.test"}; !slices.Equal(hosts, want) {
		t.Errorf("the log has %v, want %v", hosts, want)
	}
}

func TestAnEntryThatCanNeverBeStoredIsRefusedForGood(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	directory := fleetv1.NewDirectoryServiceClient(r.dial(r.startScheduler(), mtls.Gateway, "g"))
	entry := &fleetv1.AppendAuditRequest_Entry{Entry: &airlockv1.AuditEntry{Method: "a\x00b"}}
	_, err := directory.AppendAudit(r.call(),
		&fleetv1.AppendAuditRequest{Entries: []*fleetv1.AppendAuditRequest_Entry{entry}})
	if !apierr.Invalid.Has(err) {
		t.Errorf("got %v, want INVALID_ARGUMENT", err)
	}
}

func TestLogsBuildsAndKeysCannotStarvePlacement(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	address := r.startScheduler()
	gateway := r.dial(address, mtls.Gateway, "g")
	api := client.Over(gateway)
	directory := fleetv1.NewDirectoryServiceClient(gateway)
	egress := fleetv1.NewEgressLogServiceClient(r.dial(address, mtls.Egress, "a"))
	r.startWorker("a")

	unlock := r.lock("LOCK TABLE audit_log, egress_log, builds, api_keys")
	ctx := r.call()
	var stuck sync.WaitGroup
	for range 4 * r.record.Config().MaxConns {
		stuck.Go(func() { _, _ = egress.AppendLog(ctx, logEntry("any", "a.test", time.Now())) })
		stuck.Go(func() { _, _ = directory.AppendAudit(ctx, &fleetv1.AppendAuditRequest{}) })
		stuck.Go(func() { _, _ = directory.Authenticate(ctx, &fleetv1.AuthenticateRequest{}) })
		stuck.Go(func() { _, _ = api.ListBuilds(ctx, &airlockv1.ListBuildsRequest{}) })
	}
	const theirConnections = 10
	r.awaitCount(countWaiting, theirConnections)
	sb := succeeds(api.CreateSandbox(r.call(), &airlockv1.CreateSandboxRequest{}))(t)
	if sb.State != airlockv1.Sandbox_RUNNING || ctx.Err() != nil {
		t.Errorf("the sandbox is %s, and the stuck calls' context has the state %v", sb.State, ctx.Err())
	}
	unlock()
	stuck.Wait()
}
