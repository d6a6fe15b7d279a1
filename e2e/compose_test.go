package e2e

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/testenv"
)

// compose is Docker Compose's command line, under `make test-compose`. The shared
// stack is then docker-compose.yml's fleet.
var compose = strings.Fields(os.Getenv("AIRLOCK_TEST_COMPOSE"))

// onHost skips a test that needs a stack's own processes or files.
func onHost(t *testing.T) {
	t.Helper()
	if len(compose) > 0 {
		t.Skip("it needs a stack outside containers, as under `make test`")
	}
}

func runCompose(args ...string) (string, error) {
	cmd := exec.Command(compose[0], slices.Concat(compose[1:], []string{"-f", "../docker-compose.yml", "-f", "testdata/compose.yml"}, args)...)
	var stderr bytes.Buffer
	cmd.Env, cmd.Stderr = slices.Concat(os.Environ(), mocks.Settings, []string{"AIRLOCK_WORKER_MEMORY=8G", "AIRLOCK_EGRESS_CACHE=256M"}), &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("compose %s: %w: %s", args[0], err, stderr.Bytes()[max(0, stderr.Len()-2000):])
	}
	return string(out), err
}

// composeUp does what the manual says to.
func composeUp(dir string) (*testenv.Stack, error) {
	if err := composeDown(); err != nil {
		return nil, err
	}
	if _, err := runCompose("up", "--detach", "--wait", "--wait-timeout", "300"); err != nil {
		logs, _ := runCompose("logs", "--tail", "10")
		return nil, fmt.Errorf("%w\n%s", err, logs)
	}
	root, err1 := runCompose("run", "--rm", "-T", "init", "cat", "/fleet/ca.pem")
	key, err2 := runCompose("run", "--rm", "-T", "init", "cat", "/fleet/operator.key")
	if err := errors.Join(err1, err2, os.WriteFile(dir+"/ca.pem", []byte(root), 0o644), os.Setenv("AIRLOCK_CA_FILE", dir+"/ca.pem")); err != nil {
		return nil, err
	}
	composeTLS.RootCAs.AppendCertsFromPEM([]byte(root))
	http.DefaultTransport.(*http.Transport).TLSClientConfig = composeTLS.Clone()
	s, err := testenv.Remote(dir, "https://127.0.0.1:7700", strings.TrimSpace(key))
	if err != nil {
		return nil, err
	}
	s.Containers = map[string]string{}
	for _, n := range []string{"1", "2"} {
		volume, err := exec.Command("docker", "volume", "inspect", "--format", "{{.Mountpoint}}", "airlock_worker-"+n).Output()
		if err != nil {
			return nil, err
		}
		s.Containers["/own/"+n] = filepath.Join(strings.TrimSpace(string(volume)), n)
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*patience)
	defer cancel()
	return s, s.FillPool(ctx, 4)
}

var composeTLS = &tls.Config{RootCAs: x509.NewCertPool()}

func composeDown() error {
	_, err := runCompose("down", "--volumes", "--remove-orphans", "--timeout", "2")
	return err
}

func TestComposeFleet(t *testing.T) {
	if len(compose) == 0 {
		t.Skip("`make test-compose` runs it")
	}
	startHosts(t)
	s := shared(t)
	b := s.allowing([]string{"api.test"}).withMind()
	b.tell("a", "a")
	first := b.worker()

	must(runCompose("exec", "-T", first, "sh", "-c", `kill -KILL $(grep -lx airlockd /proc/[0-9]*/comm | cut -d/ -f3)`))(t)
	eventually(t, "its worker is back", func() bool { _, err := b.try(&airlockv1.ExecRequest{Command: "true"}); return err == nil })
	b.tell("b", "ab")

	b.suspend()
	must(runCompose("stop", first))(t)
	eventually(t, "its worker is missed", func() bool { return s.worker(first).State != airlockv1.Worker_READY })
	b.tell("c", "abc")
	equal(t, "it resumed on the other worker", b.worker() != first, true)
	b.wantCurl("https://api.test/", "200")

	must(runCompose("up", "--detach", "--wait"))(t)
	eventually(t, "the worker is back", func() bool { return s.worker(first).State == airlockv1.Worker_READY })
	second := b.worker()
	s.ok("worker", "drain", second)
	equal(t, "after a drain", b.worker(), first)
	b.tell("d", "abcd")
	s.ok("worker", "undrain", second)
}
