package e2e

import (
	"bufio"
	"encoding/json"
	"io"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

func TestCLI(t *testing.T) {
	s := shared(t)
	label := "test=" + t.Name()
	var ids []string
	for _, n := range []string{"n=1", "n=2", "n=3"} {
		r := s.cli("create", "--label", label, "--label", n, "--env", "A=x,y=z", "--ttl", "1d")
		if !regexp.MustCompile(`^[a-z0-9]+\n$`).MatchString(r.stdout) {
			t.Fatalf("create printed %+v, want the id alone", r)
		}
		ids = append(ids, strings.TrimSpace(r.stdout))
	}
	equal(t, "exec", s.cli("exec", ids[0], "--", "sh", "-c", "echo $A; echo e >&2; exit 7"), result{"x,y=z\n", "e\n", 7})
	equal(t, "flags of exec", s.ok("exec", ids[0], "--user", "user", "--cwd", "/tmp", "--env", "A=b", "--", "sh", "-c", "echo $USER $PWD $A"), "user /tmp b")

	var listed []struct{ ID string }
	check(t, json.Unmarshal([]byte(s.ok("ls", "--label", label, "--json")), &listed))
	if len(listed) != 3 || listed[0].ID != ids[0] || listed[2].ID != ids[2] {
		t.Errorf("ls --json gave %v, want %v", listed, ids)
	}
	equal(t, "pages", len(s.list(label)), 3)
	contains(t, "ls", s.ok("ls", "--label", "n=2", "--label", label), ids[1]+"  running")
	contains(t, "get", s.ok("get", ids[0], "--json"), `"expire_time": "20`)

	r := s.cli("rm", "nope", ids[0])
	equal(t, "rm with an unknown id", r.status, 125)
	equal(t, "left after it", len(s.list(label)), 2)
	s.ok("rm", "--label", label)
	equal(t, "empty list", s.ok("ls", "--label", label, "--json"), "[]")
}

func TestCLIStatuses(t *testing.T) {
	beside(t)
	b := newBox(t)
	for _, c := range []struct {
		args   string
		status int
		words  string
	}{
		{"exec ID -- /etc/passwd", 126, "permission denied"},
		{"exec ID -- no-such-program", 127, "no-such-program: command not found"},
		{"exec ID --detach -- no-such-program", 127, "command not found"},
		{"exec ID --timeout 100ms -- sleep 999", 124, "timed out"},
		{"exec ID -- kill -TERM 0", 128 + 15, ""},
		{"exec nope -- true", 125, "no sandbox"},
		{"exec ID", 125, "usage: airlock exec"},
		{"exec -- true", 125, "usage: airlock exec"},
		{"exec ID --timeout soon -- true", 125, "such as 90s"},
		{"run --template nope -- true", 125, "no template"},
		{"create --memory 512", 125, "needs a unit"},
		{"create --memory 0M", 125, "out of range"},
		{"create --cpus 0", 125, "cpus"},
		{"create --label x", 125, "KEY=VALUE"},
		{"rm", 125, "either ids or --label"},
		{"pool set base many", 125, "number"},
		{"pool nope", 125, "unknown command"},
		{"nope", 125, "unknown command"},
	} {
		r := b.cli(strings.Fields(strings.ReplaceAll(c.args, "ID", b.Id))...)
		if r.status != c.status || r.stdout != "" || !strings.Contains(r.stderr, c.words) {
			t.Errorf("airlock %s: got %+v, want status %d and %q on standard error", c.args, r, c.status, c.words)
		}
	}
}

func TestRunLeavesNoSandbox(t *testing.T) {
	s := shared(t)
	label := "test=" + t.Name()
	equal(t, "run", s.cli("run", "--label", label, "--", "sh", "-c", "id -u; exit 9"), result{"0\n", "", 9})

	start := func(script string) (*exec.Cmd, io.Closer) {
		cmd := s.Command(s.ctx, "run", "--label", label, "--", "sh", "-c", script)
		stdout := must(cmd.StdoutPipe())(t)
		check(t, cmd.Start())
		must(bufio.NewReader(stdout).ReadString('\n'))(t)
		return cmd, stdout
	}
	cmd, _ := start("echo; exec sleep 999")
	check(t, cmd.Process.Signal(syscall.SIGINT))
	_ = cmd.Wait()
	equal(t, "status after Ctrl-C", cmd.ProcessState.ExitCode(), 128+2)

	cmd, stdout := start("yes")
	stdout.Close()
	_ = cmd.Wait()
	equal(t, "status after a closed pipe", cmd.ProcessState.ExitCode(), 128+13)
	equal(t, "sandboxes left", len(s.list(label)), 0)
}

func TestEnvLinesReachTheStack(t *testing.T) {
	onHost(t)
	b := shared(t).create(&airlockv1.CreateSandboxRequest{})
	airlock := b.Command(b.ctx).Path
	cmd := exec.CommandContext(b.ctx, "sh", "-c", `eval "$("$0" env)"; AIRLOCK_HOME=/nonexistent "$0" ls`, airlock)
	cmd.Env = b.Stack.Env
	contains(t, "ls", finish(t, cmd).stdout, b.Id)

	cmd = b.Command(b.ctx, "ls")
	cmd.Env = append(cmd.Env, "AIRLOCK_URL=http://127.0.0.1:1")
	contains(t, "another URL without a key", finish(t, cmd).stderr, "AIRLOCK_API_KEY must be too")
}
