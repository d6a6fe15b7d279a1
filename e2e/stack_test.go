package e2e

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/testenv"
)

// leftovers lists what the worker's VMs hold on the host. A cgroup only goes
// after its processes, and with those go their namespaces and mounts.
func (s *stack) leftovers() []string {
	left := s.Cgroups().Children()
	for _, e := range must(os.ReadDir(s.MachinesDir()))(s.t) {
		if e.Name() != "lock" {
			left = append(left, e.Name())
		}
	}
	if strings.Contains(string(must(os.ReadFile("/proc/self/mountinfo"))(s.t)), "/worker/machines/") {
		left = append(left, "a mount")
	}
	return left
}

func TestUpAndDown(t *testing.T) {
	// Only root can enter it, it is too long for a socket, it has characters that
	// options and URLs trip over, and it is reached through a link.
	parent := filepath.Join(t.TempDir(), strings.Repeat("long, 'odd' é:%41 ", 8))
	check(t, os.Mkdir(parent, 0o700))
	link := filepath.Join(t.TempDir(), "link")
	check(t, os.Symlink(parent, link))
	s := unstarted(t, filepath.Join(link, "home"))
	contains(t, "ls before up", s.cli("ls").stderr, "airlock up")
	contains(t, "down before up", s.cli("down").stderr, "not running")

	r := s.cli("up", "--detach")
	equal(t, "up", fmt.Sprint(r.status, r.stdout), "0")
	contains(t, "up", r.stderr, "VMM: ")
	contains(t, "up again", s.cli("up", "--detach").stderr, "already up")
	check(t, s.Connect())
	key := s.Access.APIKey
	b := s.create(&airlockv1.CreateSandboxRequest{})
	b.withMind().tell("a", "a")
	dozing := s.create(&airlockv1.CreateSandboxRequest{}).withMind()
	dozing.pause()
	contains(t, "doctor", s.ok("doctor"), "running in")

	// Another home's key and sandboxes mean nothing here.
	other := shared(t)
	equal(t, "the other stack's key", s.http("GET", "/v1/sandboxes", "", "Authorization", "Bearer "+other.Access.APIKey).status, 401)
	equal(t, "this stack's sandbox there", other.http("GET", b.path(""), "").status, 404)

	var processes []*confine.Process
	for _, name := range []string{"gateway", "scheduler", "postgres", "worker", "egress", "broker", "builder"} {
		p := must(s.Service(name))(t)
		owner := must(os.Stat(fmt.Sprint("/proc/", p.PID())))(t).Sys().(*syscall.Stat_t).Uid
		equal(t, name+" is root", owner == 0, name == "worker")
		processes = append(processes, p)
	}
	processes = append(processes, must(s.VMM(b.Id))(t))
	s.ok("down")
	for _, p := range processes {
		<-p.Done()
	}
	equal(t, "left after down", fmt.Sprint(s.leftovers()), "[]")
	contains(t, "ls after down", s.cli("ls").stderr, "Is Airlock running")

	s.ok("up", "--detach")
	check(t, s.Connect())
	equal(t, "key", s.Access.APIKey, key)
	equal(t, "after down and up", b.state(), airlockv1.Sandbox_SUSPENDED)
	b.tell("b", "ab")
	dozing.tell("c", "c")
	equal(t, "run", s.ok("run", "--", "echo", "again"), "again")
}

func TestSudoUserNeedsNoSudo(t *testing.T) {
	const uid = 54321
	dir := t.TempDir()
	check(t, errors.Join(os.Chmod(filepath.Dir(dir), 0o755), os.Chmod(dir, 0o755)))
	s := unstarted(t, filepath.Join(dir, "home"), fmt.Sprint("SUDO_UID=", uid), fmt.Sprint("SUDO_GID=", uid))
	check(t, s.Up())
	bin := must(testenv.Bin())(t)
	for _, name := range []string{"airlock", "airlockd"} {
		check(t, os.WriteFile(filepath.Join(dir, name), must(os.ReadFile(filepath.Join(bin, name)))(t), 0o755))
	}
	as := func(uid uint32, args ...string) result {
		cmd := s.Command(s.ctx, args...)
		cmd.Path, cmd.Dir, cmd.Env = filepath.Join(dir, "airlock"), dir, append(cmd.Env, "PATH=/nonexistent")
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid, Gid: uid}}
		return finish(t, cmd)
	}
	contains(t, "a stranger's ls", as(uid+1, "ls").stderr, "belongs to another user")
	contains(t, "a stranger's down", as(uid+1, "down").stderr, "needs root")
	equal(t, "run", as(uid, "run", "--", "echo", "mine"), result{"mine\n", "", 0})
	equal(t, "down", as(uid, "down").status, 0)
	<-s.Supervisor().Done()
	contains(t, "up without sudo", as(uid, "up").stderr, "needs root")
}

func TestDoctorNamesWhatIsMissing(t *testing.T) {
	busy := must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))(t)
	defer busy.Close()
	s := unstarted(t, t.TempDir(), "PATH=/nonexistent", "AIRLOCK_VMM=qemu", "AIRLOCK_CACHE="+t.TempDir(),
		"AIRLOCK_WORKER_MEMORY=lots", "AIRLOCK_LISTEN="+busy.Addr().String())
	for _, command := range []string{"doctor", "up"} {
		r := s.cli(command)
		equal(t, command, r.status, 125)
		for _, words := range []string{"apt-get install qemu-system-x86", "apt-get install mmdebstrap", "AIRLOCK_WORKER_MEMORY"} {
			contains(t, command, r.stdout+r.stderr, words)
		}
	}
	contains(t, "doctor --json", s.cli("doctor", "--json").stdout, `"remedy":"stop what listens there`)
}

func TestUpExplainsItsFailures(t *testing.T) {
	taken := "AIRLOCK_LISTEN=" + strings.TrimPrefix(shared(t).Access.URL, "http://")
	contains(t, "a port in use", unstarted(t, t.TempDir(), taken).cli("up", "--detach").stderr, "set AIRLOCK_LISTEN")
	contains(t, "a service that cannot start", unstarted(t, t.TempDir(), "AIRLOCK_DATABASE_URL=%").cli("up", "--detach").stderr, "AIRLOCK_DATABASE_URL")

	foreign := t.TempDir()
	precious := filepath.Join(foreign, "run")
	check(t, os.WriteFile(precious, nil, 0o644))
	contains(t, "a folder in other use", unstarted(t, foreign).cli("up").stderr, "choose an empty folder")
	must(os.Stat(precious))(t)
}

func TestFullWorker(t *testing.T) {
	beside(t)
	s := private(t, "AIRLOCK_WORKER_MEMORY=1100M")
	_, err := s.Client.CreateSandbox(s.ctx, &airlockv1.CreateSandboxRequest{MemoryMib: new(int32(2048))})
	wantError(t, err, apierr.Invalid, "the largest offer")

	errs := make(chan error)
	for range 6 {
		go func() {
			_, err := s.Client.CreateSandbox(s.ctx, &airlockv1.CreateSandboxRequest{})
			errs <- err
		}()
	}
	for range 6 {
		if err := <-errs; err != nil {
			wantError(t, err, apierr.NoCapacity, "delete a sandbox")
		}
	}
	all := s.list()
	equal(t, "sandboxes", len(all), 2)
	a := s.http("POST", "/v1/sandboxes", "")
	equal(t, "status and hint", fmt.Sprint(a.status, a.header["Retry-After"]), "429 [1]")
	eventually(t, "the pool has given way", func() bool { return len(s.Cgroups().Children()) == 2 })
	contains(t, "pool ls", s.ok("pool", "ls"), "no free memory")

	s.ok("rm", all[0].Id)
	s.create(&airlockv1.CreateSandboxRequest{}).want("echo room", "room")
}
