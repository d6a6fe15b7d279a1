package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/testenv"
)

// healthOf asks a service's /healthz, and gives its status and text.
func healthOf(t *testing.T, port int) string {
	t.Helper()
	resp := must(http.Get(fmt.Sprintf("http://127.0.0.1:%d/healthz", port)))(t)
	defer resp.Body.Close()
	return strings.TrimSpace(fmt.Sprint(resp.StatusCode, " ", string(must(io.ReadAll(resp.Body))(t))))
}

func TestAWorkerWhoseEgressGatewayHangs(t *testing.T) {
	testenv.NeedFull(t)
	beside(t)
	// The services take ports in the order of starting: scheduler, broker, egress, worker.
	const firstPort, workerPort = 19500, 19503
	s := private(t, "AIRLOCK_WORKER_NAME=a,b", fmt.Sprint("AIRLOCK_METRICS_LISTEN=127.0.0.1:", firstPort))
	s.ok("pool", "set", "base", "1")
	eventually(t, "both have one warm VM", func() bool { return s.worker("a").WarmVms == 1 && s.worker("b").WarmVms == 1 })
	equal(t, "health at first", healthOf(t, workerPort), "200")

	hung := must(s.Service("egress"))(t)
	hung.Signal(syscall.SIGSTOP)
	// Nothing has noticed yet, so this create goes to the first worker, and fails there.
	first := make(chan *airlockv1.Sandbox)
	go func() {
		sb, err := s.Client.CreateSandbox(s.ctx, &airlockv1.CreateSandboxRequest{})
		if err != nil {
			t.Errorf("a create that met the hung gateway: %v", err)
		}
		first <- sb
	}()
	eventually(t, "it shows as unfit", func() bool { return s.worker("a").State == airlockv1.Worker_UNFIT })
	equal(t, "its health", healthOf(t, workerPort), "503 its egress gateway does not answer")
	contains(t, "worker ls", s.ok("worker", "ls"), "its egress gateway does not answer")
	equal(t, "the next create's worker", s.create(&airlockv1.CreateSandboxRequest{}).Worker, "b")
	if sb := <-first; sb != nil {
		equal(t, "the first create's worker", s.own(sb).Worker, "b")
	}
	equal(t, "sandboxes", len(s.list()), 2)

	select {
	case <-hung.Done():
	case <-s.ctx.Done():
		t.Fatal("the gateway was not restarted")
	}
	eventually(t, "it is ready again", func() bool { return s.worker("a").State == airlockv1.Worker_READY })
	equal(t, "its health then", healthOf(t, workerPort), "200")
	for _, sb := range s.list() {
		s.ok("rm", sb.Id)
	}
	s.ok("worker", "drain", "b")
	b := s.create(&airlockv1.CreateSandboxRequest{})
	equal(t, "a later create's worker", b.Worker, "a")
	b.want("echo works", "works")
}
