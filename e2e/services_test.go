package e2e

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/testenv"
)

// slowPatience covers the installation of large packages under emulation.
const slowPatience = 30 * time.Minute

// withMirror makes the mock hosts Debian's archive, with what tools/setup/test-debs has downloaded.
// It gives a tenant the template "mirrored", which is "base" with that as its source.
func withMirror(t *testing.T) (*stack, *hosts) {
	if testenv.NeedFull(t); inLab {
		t.Skip("too slow in the lab")
	}
	h := startHosts(t)
	h.Handle("/debs/", http.FileServer(http.Dir(os.Getenv("AIRLOCK_TEST_BIN"))))
	s := slowTenant(t)
	s.build("mirrored", "--dockerfile", files(t, "Dockerfile", "FROM base\nCOPY sources.list /etc/apt/\n",
		"sources.list", "deb [trusted=yes] http://deb.debian.org/debs/ ./\n"))
	return s, h
}

func (b *box) install(packages string) {
	b.t.Helper()
	b.sh("apt-get -qq update; DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends " +
		"-o Dpkg::Options::=--force-unsafe-io " + packages)
}

func TestSystemd(t *testing.T) {
	s, _ := withMirror(t)
	s.ok("template", "install", "systemd", "--build-arg", "BASE=mirrored")
	s.build("derived", "--start", "systemctl is-system-running >/started", "--dockerfile", files(t,
		"Dockerfile", "FROM systemd\nENV PATH=/opt/bin:$PATH\nCOPY hello.service /etc/systemd/system/\nRUN systemctl enable hello\n",
		"hello.service", "[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=sh -c 'echo hello $OWN $PATH $SSL_CERT_FILE'\n"+
			"ExecStop=touch /stopped\n[Install]\nWantedBy=multi-user.target\n"))
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--template", "derived", "--env", "OWN=own", "--allow", "deb.debian.org")})
	b.want("cat /started; systemctl is-system-running; systemctl is-active hello", "running\nrunning\nactive")
	const said = "journalctl --sync; journalctl -u hello -o cat | grep '^hello ' | tail -n 1"
	const hello = "hello own /opt/bin:" + guest.DefaultPath + " /etc/ssl/certs/ca-certificates.crt"
	b.want("systemctl restart hello; rm /stopped; "+said, hello)

	// As in "base".
	p := b.start(&airlockv1.StartProcessRequest{Argv: []string{"sleep", "999"}})
	b.sh(fmt.Sprint("kill ", p.Pid))
	equal(t, "a command's signal", b.wait(p.Id).Signal, 15)
	equal(t, "a timeout", b.exec(&airlockv1.ExecRequest{Command: "sleep 99 & sleep 99", Timeout: durationpb.New(time.Second)}).TimedOut, true)
	equal(t, "a hog is killed", b.exec(&airlockv1.ExecRequest{Command: "tail /dev/zero"}).OomKilled, true)
	b.want("grep -c ^0::/workload/ /proc/1/cgroup", "1")

	b.install("postgresql")
	const query = "cd /; sudo -u postgres psql -Atqc "
	b.sh(query + "'CREATE TABLE t AS SELECT 42'")
	children, _ := b.fork(b.ctx, &airlockv1.ForkSandboxRequest{})
	children[0].want(query+"'TABLE t'; systemctl restart hello; "+said, "42\n"+hello)

	s.ok("restart", b.Id)
	b.want(query+"'TABLE t'; rm /stopped; "+said, "42\n"+hello)
	s.ok("update", b.Id, "--remove-env", "OWN", "--env", `ODD=100% "é" \`)
	b.want("systemctl restart hello; "+said+"; stat -f -c %T /tmp", strings.Replace(hello, "own ", "", 1)+"\noverlayfs")
	b.reboots("systemctl reboot")
	eventually(t, "its unit is up", func() bool { return b.sh("systemctl is-active hello || true") == "active" })
	b.want("systemd-run -qP printenv ODD", `100% "é" \`)
	_, err := b.try(&airlockv1.ExecRequest{Command: "rm /stopped; poweroff; sleep 999"})
	wantError(t, err, apierr.SandboxEnded, "powered off")
}

func TestAHandStartedSSHDHasTheEnvironment(t *testing.T) {
	s, _ := withMirror(t)
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--template", "mirrored", "--env", "OWN=own", "--allow", "deb.debian.org")})
	b.install("openssh-server")
	b.want(`mkdir -p /run/sshd; /usr/sbin/sshd; ssh-keygen -q -N '' -f ~/.ssh/id_ed25519 -t ed25519; cp ~/.ssh/{id_ed25519.pub,authorized_keys}
		ssh -qo StrictHostKeyChecking=no localhost printenv OWN REQUESTS_CA_BUNDLE`, "own\n/etc/ssl/certs/ca-certificates.crt")
}
