package controlplane

import (
	"net/http"
	"path/filepath"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/testenv"
)

// startFirstRelease runs the release that kept E2B's pauses in labels, and had one epoch for all keys.
func startFirstRelease(t *testing.T, copies int) *plane {
	found := must(filepath.Glob("../../.build/releases/887b89c*/bin"))(t)
	if len(found) == 0 {
		t.Fatal("the first release is not built; `make releases` builds it")
	}
	return startPlane(t, copies, testenv.Programs(must(filepath.Abs(found[0]))(t)))
}

func (p *plane) upgrade(parts ...string) {
	for _, part := range parts {
		check(p.t, p.fleet.Parts[part].Upgrade(must(testenv.Bin())(p.t)))
		p.awaitServices()
	}
}

func TestPausesOfTheFirstReleaseKeepTheirMeaning(t *testing.T) {
	p := startFirstRelease(t, 1)
	paused := func(create, body string) string {
		id := p.createE2B(create)
		p.post(http.StatusNoContent, id, "pause", body)
		return id
	}
	withMemory := paused(diskAtTimeout, "")
	withoutMemory := paused("{}", `{"memory": false}`)
	timedOut := p.createE2B(diskAtTimeout)
	p.timeOut(timedOut)
	running := p.createE2B(diskAtTimeout)
	p.upgrade("scheduler-1", "broker-1")
	duringUpgrade := paused("{}", `{"memory": false}`)
	p.upgrade("gateway-1")

	equal(t, "paused with memory: from disk", p.connectsFromDisk(withMemory), false)
	equal(t, "paused without: from disk", p.connectsFromDisk(withoutMemory), true)
	equal(t, "paused so during the upgrade: from disk", p.connectsFromDisk(duringUpgrade), true)
	equal(t, "timed out: from disk", p.connectsFromDisk(timedOut), true)
	p.wantTTL(withMemory, 5*time.Minute)
	p.suspend(withoutMemory)
	equal(t, "a later suspend: from disk", p.connectsFromDisk(withoutMemory), false)
	check(t, p.update(timedOut, &airlockv1.Sandbox{}, "expire_time"))
	p.idleOut(timedOut)
	equal(t, "later idleness: from disk", p.connectsFromDisk(timedOut), false)

	p.timeOut(running)
	equal(t, "a timeout after the upgrade: from disk", p.connectsFromDisk(running), true)
	p.post(http.StatusNoContent, running, "pause", "")
	equal(t, "then a pause: from disk", p.connectsFromDisk(running), false)
	p.timeOut(running)
	equal(t, "then a timeout: from disk", p.connectsFromDisk(running), true)
}

func TestTheFirstReleaseWorksBesideToday(t *testing.T) {
	p := startFirstRelease(t, 2)
	check(t, p.setSecret("dangling", "old.test"))
	dangling := p.create(withSecret("dangling"))
	p.exec("DELETE FROM secrets")
	p.upgrade("scheduler-1", "gateway-1")
	equal(t, "secrets that a race had left attached", len(p.get(dangling).Secrets), 0)
	p.awaitCatchUp("gateway-2")

	// From here the released scheduler is alone, on today's schema.
	p.kill("scheduler-1")
	p.awaitServices()
	maker := p.use("gateway-1", p.newKey("default"))
	token := p.use("gateway-1", maker.newToken(dangling))
	p.revoke(maker.id)
	equal(t, "a revoked key is refused", maker.refused(), true)
	equal(t, "its token is refused", token.refused(), true)
	// It does not know the record's refusal by name, and says to try again.
	wantNoChangeLost(p, func(err error) bool { return apierr.NoSecret.Has(err) || apierr.Interrupted.Has(err) })

	// It ends the pauses that today's scheduler began.
	for _, failure := range []error{errStore, nil} {
		id := p.createE2B(`{"timeout": 3600}`)
		capture := p.worker.hold(id, "capture")
		p.start("scheduler-1")
		p.beginSuspendAt("scheduler-1", &airlockv1.SuspendSandboxRequest{Id: id, ClearDeadline: true})
		<-capture.reached
		p.kill("scheduler-1")
		capture.release(failure)
		p.awaitServices()
		if failure != nil {
			p.awaitState(id, airlockv1.Sandbox_RUNNING)
			p.wantTTL(id, time.Hour)
		} else {
			p.awaitState(id, airlockv1.Sandbox_SUSPENDED)
			p.wantTTL(id, 0)
		}
	}
}

// beginSuspendAt calls one scheduler as a gateway does, and leaves the outcome to be read from the record.
func (p *plane) beginSuspendAt(scheduler string, req *airlockv1.SuspendSandboxRequest) {
	identity := must(p.fleet.Authority.Identity(mtls.Gateway, "test", time.Hour))(p.t)
	conn := must(identity.Dial(p.fleet.Parts[scheduler].Address, mtls.Scheduler))(p.t)
	p.t.Cleanup(func() { conn.Close() })
	ctx := metadata.AppendToOutgoingContext(p.t.Context(), rpcmeta.Tenant, "default")
	begin(func() error {
		_, err := airlockv1.NewSandboxServiceClient(conn).SuspendSandbox(ctx, req, grpc.WaitForReady(true))
		return err
	})
}

func TestABackupOfTheFirstReleaseCanBeRestored(t *testing.T) {
	p := startFirstRelease(t, 1)
	check(t, p.setSecret("kept", "old.test"))
	check(t, p.fleet.Postgres.Backup(t.Context()))
	p.upgrade("scheduler-1", "broker-1", "gateway-1")
	check(t, p.setSecret("undone", "old.test"))
	p.kill("scheduler-1")
	check(t, p.fleet.Postgres.Restore(t.Context()))
	p.start("scheduler-1")
	equal(t, "secrets counted", p.count("SELECT secrets FROM secret_counts"), 1)
	equal(t, "hosts in force", p.hostsInForce(p.create(withSecret("kept"))), "old.test:443")
}
