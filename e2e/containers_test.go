package e2e

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/testenv"
)

// The test's own address on its machines' network, and the start of theirs.
const (
	machineNetwork = "machines"
	machinePrefix  = "172.30.0."
	ownAddress     = machinePrefix + "1"
)

// inSuite skips a test that has a make target of its own, and otherwise gives its machines a network.
func inSuite(t *testing.T, suite string) {
	if os.Getenv("AIRLOCK_TEST_SUITE") != suite {
		t.Skipf("`make test-%s` runs it", suite)
	}
	patience = 5 * time.Minute
	removeAll := func() {
		for id := range strings.FieldsSeq(docker(t, "ps", "--all", "--quiet")) {
			docker(t, "rm", "--force", "--volumes", id)
		}
		docker(t, "network", "prune", "--force")
	}
	removeAll()
	t.Cleanup(removeAll)
	docker(t, "network", "create", "--subnet", machinePrefix+"0/24", machineNetwork)
}

func tryDocker(input string, args ...string) (string, error) {
	cmd := exec.Command("docker", args...)
	var stderr bytes.Buffer
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("docker %q: %w\n%s%s", args, err, out, &stderr)
	}
	return strings.TrimSpace(string(out)), err
}

func docker(t *testing.T, args ...string) string {
	t.Helper()
	return must(tryDocker("", args...))(t)
}

// computer is a container that stands for a machine, with an address, a disk and cgroups of its own.
type computer struct {
	t             *testing.T
	name, address string
}

// startComputer takes the flags, the image and the command of `docker run`.
func startComputer(t *testing.T, name string, number int, flags []string, image string, command ...string) computer {
	t.Helper()
	c := computer{t, name, fmt.Sprint(machinePrefix, number)}
	args := []string{
		"run", "--detach", "--name", name, "--hostname", name, "--network", machineNetwork, "--ip", c.address,
		"--cgroupns", "private", "--tmpfs", "/run:exec", "--device", "/dev/fuse", "--device", "/dev/net/tun",
		"--device-cgroup-rule", "a *:* rwm", "--security-opt", "seccomp=unconfined",
		"--security-opt", "apparmor=unconfined", "--security-opt", "systempaths=unconfined",
		"--volume", must(filepath.Abs("../tools/containers"))(t) + ":/tools:ro",
		// There is no network to fill one from.
		"--volume", os.Getenv("AIRLOCK_CACHE") + ":/var/cache/airlock",
	}
	for _, capability := range []string{"SYS_ADMIN", "SYS_PTRACE", "SYS_BOOT", "NET_ADMIN", "DAC_READ_SEARCH"} {
		args = append(args, "--cap-add", capability)
	}
	docker(t, slices.Concat(args, flags, []string{image, "/tools/enter"}, command)...)
	return c
}

func (c computer) try(script string) (string, error) {
	return tryDocker("", "exec", c.name, "sh", "-ec", script)
}

func (c computer) sh(script string) string {
	c.t.Helper()
	return must(c.try(script))(c.t)
}

func (c computer) write(path, content string) {
	c.t.Helper()
	must(tryDocker(content, "exec", "--interactive", c.name, "sh", "-c", `umask 077; cat >"$0"`, path))(c.t)
}

// vmCgroups gives the lines of /proc/PID/cgroup that say where the limits of its VMs are.
func (c computer) vmCgroups() []string {
	c.t.Helper()
	return strings.Fields(c.sh(`for comm in $(grep -l ^qemu /proc/[0-9]*/comm); do
		grep -E ':(memory|pids|cpu|cpu,cpuacct):' "${comm%comm}cgroup" || cat "${comm%comm}cgroup"; done`))
}

func (c computer) wantVMsUnder(cgroup string) {
	c.t.Helper()
	lines := c.vmCgroups()
	equal(c.t, "there are VMs", len(lines) > 0, true)
	for _, line := range lines {
		contains(c.t, "a VM's cgroup", line, cgroup)
	}
}

// connectTo gives a fleet as its operator sees it, over TLS.
func connectTo(t *testing.T, address, root, key string) *stack {
	dir := files(t, "ca.pem", root)
	t.Setenv("AIRLOCK_CA_FILE", dir+"/ca.pem")
	composeTLS.RootCAs.AppendCertsFromPEM([]byte(root))
	http.DefaultTransport.(*http.Transport).TLSClientConfig = composeTLS.Clone()
	ctx, cancel := context.WithCancel(t.Context())
	t.Cleanup(cancel)
	return &stack{must(testenv.Remote(dir, "https://"+address, strings.TrimSpace(key)))(t), t, ctx}
}

func (s *stack) awaitReadyWorkers(count int) (names []string) {
	s.t.Helper()
	eventually(s.t, fmt.Sprint(count, " workers are ready"), func() bool {
		resp, _ := s.Client.ListWorkers(s.ctx, &airlockv1.ListWorkersRequest{})
		names = nil
		for _, w := range resp.GetWorkers() {
			if w.State == airlockv1.Worker_READY {
				names = append(names, w.Name)
			}
		}
		return len(names) == count
	})
	return names
}

// witness is a sandbox with a secret and a process that remembers, which shows what a change has cost.
type witness struct {
	*box
	heard string
}

func newWitness(s *stack, flags ...string) *witness {
	s.t.Helper()
	s.setSecret("API", value, "--host", "api.test")
	id := s.ok(append([]string{"create", "--secret", "API", "--idle-pause", "1h"}, flags...)...)
	w := &witness{box: (&box{s, &airlockv1.Sandbox{Id: id}}).withMind()}
	w.isWhole("at first")
	return w
}

// serveTheWitness has api.test want the secret's value.
func serveTheWitness(t *testing.T) {
	startHosts(t).HandleFunc("/private", func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != value {
			w.WriteHeader(http.StatusUnauthorized)
		}
	})
}

// isWhole waits for services that are coming back.
func (w *witness) isWhole(when string) {
	w.t.Helper()
	w.t.Log(time.Now().Format(time.TimeOnly), when)
	eventually(w.t, when+", it uses its secret", func() bool {
		resp, err := w.try(&airlockv1.ExecRequest{Command: `curl -fs -H "Authorization: $API" https://api.test/private`})
		return err == nil && resp.ExitCode == 0
	})
	w.heard += "a"
	w.tell("a", w.heard)
}
