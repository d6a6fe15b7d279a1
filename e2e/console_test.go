package e2e

import (
	"cmp"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/authority"
)

// browse runs one of the console's scripts, which signs in by a link.
// Set AIRLOCK_TEST_SCREENSHOTS to a folder to keep the pictures.
func (s *stack) browse(script, link string, args ...string) {
	s.t.Helper()
	pictures := cmp.Or(os.Getenv("AIRLOCK_TEST_SCREENSHOTS"), s.t.TempDir())
	inTestBin(s.t, "")
	s.t.Log(s.node("console/"+script, append([]string{must(exec.LookPath("chromium"))(s.t), link, pictures}, args...)...))
}

func TestConsole(t *testing.T) {
	onHost(t)
	startHosts(t)
	inTestBin(t, "")
	operator := shared(t)
	operator.cli("tenant", "create", "acme") // It is there already if the test is repeated.
	s := operator.as(operator.ok("key", "create", "--tenant", "acme", "--operator", "--ttl", "1h"))
	_, newcomer := operator.tenant()
	b := s.create(&airlockv1.CreateSandboxRequest{
		Name:   "fix-tests",
		Labels: map[string]string{"task": "1207"},
		Egress: &airlockv1.EgressPolicy{Allow: []string{"GET pypi.test", "git.test"}},
	})
	b.sh(`curl -s https://pypi.test/simple/pandas/ https://git.test/acme/app.git/info/refs https://tracker.test/; curl -s -d x https://pypi.test/upload
		mkdir site; cd site; echo '<img src=x onerror=alert(1)>' | tee '<img src=x onerror=alert(2)>' >index.html
		python3 -m http.server -b 127.0.0.1 8000 >/dev/null 2>&1 & until curl -s localhost:8000; do sleep 0.2; done`)
	defer s.ok("snapshot", "rm", s.ok("snapshot", "create", b.Id, "--name", "before-upgrade"))
	children, _ := b.fork(s.ctx, &airlockv1.ForkSandboxRequest{Count: new(int32(2)), Labels: map[string]string{"try": "<b>bold</b>"}})
	children[1].suspend()
	s.browse("tour.mjs", s.ok("console"), newcomer.Access.APIKey, b.Id, children[0].Id, s.ok("preview", b.Id, "8000"))
	b.want("cat site/sent.txt typed", "uploaded42")
}

// This one is over HTTPS, and kills its gateway.
func TestConsoleKeepsWork(t *testing.T) {
	beside(t)
	inTestBin(t, "")
	root := must(authority.Parse(must(authority.Generate())(t)))(t)
	dir := files(t, "tls.pem", string(must(root.ServerPair([]string{"127.0.0.1"}))(t)))
	s := private(t, "AIRLOCK_TLS_CERT_FILE="+dir+"/tls.pem")
	s.browse("work.mjs", strings.Replace(s.ok("console"), "http:", "https:", 1), s.Home+"/run/gateway.pid")
}

func TestConsoleManages(t *testing.T) {
	beside(t)
	onHost(t)
	inTestBin(t, "")
	_, s := shared(t).tenant("--cap-allow", "*.test", "--cap-deny", "capped.test")
	s.ok("egress", "profile", "set", "web", "--allow", "web.test", "--deny", "web.test/admin")
	s.setSecret("KEPT", value, "--host", "api.test")
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--allow", "@web", "--deny", "bad.test", "--secret", "KEPT")})
	s.browse("manage.mjs", s.ok("console"), b.Id, value)
}

// manySandboxes copies a record, since 10,000 VMs would not fit. They have failed, and so need no worker.
const manySandboxes = `INSERT INTO sandboxes (id, tenant_id, state, template, cpus, memory_mib, disk_mib, env, labels,
		worker, vmm, emulated, wake_on_use, name)
	SELECT lpad(n::text, 20, 'x'), tenant_id, 'failed', template, cpus, memory_mib, disk_mib, env,
		jsonb_build_object('Job', 'Run-' || n || '%'), worker, vmm, emulated, wake_on_use, 'agent-' || n || '.dev'
	FROM (SELECT * FROM sandboxes LIMIT 1) one, generate_series(1, 10000) n ORDER BY n`

func consoleShowsFleet(t *testing.T, f *fleet) {
	inTestBin(t, "")
	for _, name := range []string{"draining", "lost"} {
		check(t, f.AddWorker(name, f.ok("worker", "token", name), f.NATSURL))
	}
	for _, name := range []string{"draining", "lost"} {
		eventually(t, name+" has joined", func() bool { return f.worker(name).GetState() == airlockv1.Worker_READY })
	}
	f.ok("worker", "drain", "draining")
	check(t, f.Wipe("lost"))
	must(f.Postgres.Query(f.ctx, manySandboxes))(t)
	f.browse("fleet.mjs", f.ok("console"))
}
