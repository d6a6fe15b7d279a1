package e2e

import (
	"cmp"
	"os"
	"os/exec"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

// Set AIRLOCK_TEST_SCREENSHOTS to a folder to keep the pictures.
func TestConsole(t *testing.T) {
	onHost(t)
	startHosts(t)
	inTestBin(t, "")
	operator := shared(t)
	operator.cli("tenant", "create", "acme") // It is there already if the test is repeated.
	s := operator.as(operator.ok("key", "create", "--tenant", "acme", "--operator", "--ttl", "1h"))
	_, newcomer := operator.tenant()
	b := s.create(&airlockv1.CreateSandboxRequest{Labels: map[string]string{"task": "fix-tests"}, Egress: &airlockv1.EgressPolicy{Allow: []string{"GET pypi.test", "git.test"}}})
	b.sh(`curl -s https://pypi.test/simple/pandas/ https://git.test/acme/app.git/info/refs https://tracker.test/; curl -s -d x https://pypi.test/upload
		mkdir site; cd site; echo '<img src=x onerror=alert(1)>' | tee '<img src=x onerror=alert(2)>' >index.html
		python3 -m http.server -b 127.0.0.1 8000 >/dev/null 2>&1 & until curl -s localhost:8000; do sleep 0.2; done`)
	defer s.ok("snapshot", "rm", s.ok("snapshot", "create", b.Id, "--name", "before-upgrade"))
	children, _ := b.fork(s.ctx, &airlockv1.ForkSandboxRequest{Count: new(int32(2)), Labels: map[string]string{"try": "<b>bold</b>"}})
	children[1].suspend()
	s.node("console.mjs", must(exec.LookPath("chromium"))(t), s.ok("console"), newcomer.Access.APIKey, b.Id, children[0].Id,
		s.ok("preview", b.Id, "8000"), cmp.Or(os.Getenv("AIRLOCK_TEST_SCREENSHOTS"), t.TempDir()))
	b.want("cat site/sent.txt typed", "uploaded42")
}
