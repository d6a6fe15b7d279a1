package e2e

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

// scaled shrinks a size or count in the lab, which is there to prove the VMM.
func scaled(n int) int {
	if inLab {
		return max(1, n/8)
	}
	return n
}

// noise is the same n bytes for the same seed.
func noise(seed byte, n int) io.Reader {
	return io.LimitReader(rand.NewChaCha8([32]byte{seed}), int64(n))
}

func hashOf(t *testing.T, r io.Reader) string {
	h := sha256.New()
	must(io.Copy(h, r))(t)
	return fmt.Sprintf("%x", h.Sum(nil))
}

// stream runs a command through StreamExec.
func (b *box) stream(req *airlockv1.StreamExecRequest, stdin io.Reader) result {
	b.t.Helper()
	var stdout, stderr bytes.Buffer
	req.SandboxId = b.Id
	exit := must(b.Client.Run(b.ctx, req, client.Streams{Stdin: stdin, Stdout: &stdout, Stderr: &stderr}))(b.t)
	return result{stdout.String(), stderr.String(), int(exit.ExitCode)}
}

func TestExitNeverOvertakesOutput(t *testing.T) {
	beside(t)
	b := newBox(t)
	var want strings.Builder
	for i := range 100_000 {
		fmt.Fprintln(&want, i+1)
	}
	equal(t, "size", want.Len(), 588_895)
	for range scaled(10) {
		equal(t, "buffered", b.exec(&airlockv1.ExecRequest{Argv: []string{"seq", "100000"}}).Stdout, want.String())
		equal(t, "streamed", b.stream(&airlockv1.StreamExecRequest{Command: "seq 100000; seq 100000 >&2"}, nil), result{want.String(), want.String(), 0})
	}
	onTerminal := b.stream(&airlockv1.StreamExecRequest{Command: "seq 100000", Terminal: &airlockv1.TerminalSize{Columns: 80, Rows: 24}}, nil)
	equal(t, "on a terminal", strings.ReplaceAll(onTerminal.stdout, "\r", ""), want.String())
}

func TestBytesAndCharacters(t *testing.T) {
	beside(t)
	b := newBox(t)
	for _, c := range []struct{ script, bytes, text string }{
		{`printf hello`, "hello", "hello"},
		{`printf '\0\377'`, "\x00\xff", "\x00\uFFFD"},
		{`printf '\342\202'; sleep .2; printf '\254'`, "€", "€"},
		{`printf 'a\r\n\n\342'`, "a\r\n\n\xe2", "a\r\n\n\uFFFD"},
	} {
		equal(t, c.script+", buffered bytes", string(b.exec(&airlockv1.ExecRequest{Command: c.script, BinaryOutput: true}).StdoutBytes), c.bytes)
		equal(t, c.script+", buffered text", b.exec(&airlockv1.ExecRequest{Command: c.script}).Stdout, c.text)
		equal(t, c.script+", streamed bytes", b.stream(&airlockv1.StreamExecRequest{Command: c.script}, nil).stdout, c.bytes)
		equal(t, c.script+", streamed text", b.stream(&airlockv1.StreamExecRequest{Command: c.script, TextOutput: true}, nil).stdout, c.text)
		equal(t, c.script+", CLI", b.cli("exec", b.Id, "--", "bash", "-c", c.script).stdout, c.bytes)
	}
	const odd = "\xff\xfe 'a' \"b\" $c \n"
	equal(t, "argument and variable", b.cli("exec", b.Id, "-e", "V="+odd, "--", "sh", "-c", `printf %s "$1$V"`, "", odd).stdout, odd+odd)
	equal(t, "shell text", b.stream(&airlockv1.StreamExecRequest{Command: rawtext.Encode("printf %s '\xff'")}, nil).stdout, "\xff")
}

func TestBufferedOutputIsCapped(t *testing.T) {
	beside(t)
	b := newBox(t)
	resp := b.exec(&airlockv1.ExecRequest{Command: "head -c 1100000 /dev/zero; echo kept >&2; exit 4"})
	equal(t, "default cap", fmt.Sprintln(len(resp.Stdout), resp.Truncated, resp.ExitCode, resp.Stderr), "1048576 true 4 kept\n\n")
	resp = b.exec(&airlockv1.ExecRequest{Command: "printf €€", MaxOutputBytes: new(int32(5))})
	equal(t, "cut in a character", fmt.Sprintln(resp.Stdout, resp.Truncated), "€ true\n")
	resp = b.exec(&airlockv1.ExecRequest{Command: "printf €€", MaxOutputBytes: new(int32(6))})
	equal(t, "exactly the cap", fmt.Sprintln(resp.Stdout, resp.Truncated), "€€ false\n")
}

func TestBackgroundChildren(t *testing.T) {
	beside(t)
	b := newBox(t)
	// If the call waited for the child it would never end.
	b.want(`mkfifo /tmp/go /tmp/done; (read <>/tmp/go; head -c 300000 /dev/zero && echo wrote >/tmp/done) & echo hi`, "hi")
	b.want("echo >/tmp/go; cat /tmp/done", "wrote")
	noisy := b.exec(&airlockv1.ExecRequest{Command: "echo hi; yes >&2 &"})
	equal(t, "with a noisy child", fmt.Sprintln(noisy.ExitCode, noisy.Stdout), "0 hi\n\n")

	// What a command has left behind can still be killed through it.
	b.want("pgrep -c yes", "1")
	b.ok("kill", b.Id, noisy.ProcessId)
	eventually(t, "the orphan is gone and reaped", func() bool { return b.sh("pgrep -c yes || :") == "0" })
}

func TestScriptsRunAsInBash(t *testing.T) {
	beside(t)
	b := newBox(t)
	for script, want := range map[string]string{
		"cat <<'E'\n$a 'b'\nE":                                         "$a 'b'",
		"a=(1 2); [[ ${a[1]} == 2 ]] && echo {x,y}":                    "x y",
		"diff <(echo a) <(echo a) && echo same":                        "same",
		"exec > >(cat); echo late":                                     "late",
		"trap 'echo bye' EXIT; set -e; # comment":                      "bye",
		"yes | head -n 1; echo ${PIPESTATUS[0]}":                       "y\n141",
		"-x 2>/dev/null; echo $?":                                      "127",
		"ls /proc/$$/fd | tr -d '\n'; trap -p":                         "012",
		"grep -E 'Sig(Blk|Ign)' /proc/self/status | tr -dc 1-9; umask": "0022",
	} {
		if inLab && strings.Contains(script, ">(cat)") {
			continue // There cat takes longer to start than a command's end waits.
		}
		b.want(script, want)
	}
	asUser := b.exec(&airlockv1.ExecRequest{User: "user", Command: "cat /dev/stdin >/dev/stdout; echo b >/dev/stderr", Input: &airlockv1.ExecRequest_Stdin{Stdin: "a"}})
	equal(t, "/dev/std* for a user", asUser.Stdout+asUser.Stderr, "ab\n")
}

func TestTimeoutEndsTheWholeTree(t *testing.T) {
	b := newBox(t)
	resp := b.exec(&airlockv1.ExecRequest{
		Command: `trap '' TERM; echo so far; setsid sh -c 'sleep 999; touch /tmp/x' & (setsid sleep 999 &); wait`,
		Timeout: durationpb.New(time.Duration(8/scaled(8)) * time.Second),
	})
	equal(t, "result", fmt.Sprintln(resp.TimedOut, resp.ExitCode, resp.Stdout), "true 124 so far\n\n")
	b.want("pgrep -fc 'sleep [9]99'; ls /tmp", "0")
}

func TestStandardInput(t *testing.T) {
	beside(t)
	b := newBox(t)
	b.want("cat; echo done", "done")
	heldOpen, w := io.Pipe()
	defer w.Close()
	equal(t, "held open", b.stream(&airlockv1.StreamExecRequest{Command: "echo hi"}, heldOpen), result{"hi\n", "", 0})
	equal(t, "never read to its end", b.stream(&airlockv1.StreamExecRequest{Command: "head -c 5 | wc -c"}, rand.NewChaCha8([32]byte{})).stdout, "5\n")

	size := scaled(16 << 20)
	echoed := b.stream(&airlockv1.StreamExecRequest{Command: "cat"}, noise(1, size))
	equal(t, "through cat", hashOf(t, strings.NewReader(echoed.stdout)), hashOf(t, noise(1, size)))

	cmd := b.Command(b.ctx, "exec", b.Id, "-i", "--", "wc", "-c")
	cmd.Stdin = noise(2, 1_000_000)
	equal(t, "CLI", finish(t, cmd), result{"1000000\n", "", 0})
	cmd = b.Command(b.ctx, "exec", b.Id, "--", "wc", "-c")
	cmd.Stdin = strings.NewReader("not asked for")
	equal(t, "CLI without -i", finish(t, cmd).stdout, "0\n")
}

func TestVariables(t *testing.T) {
	s := shared(t)
	check(t, s.FillPool(s.ctx, 4))
	// The template sets LANG, and each later layer overrides the one before.
	plain := s.create(&airlockv1.CreateSandboxRequest{Env: map[string]string{"B": "2", "C": "2"}})
	equal(t, "pool hit", plain.PoolHit, true)
	equal(t, "layers", plain.exec(&airlockv1.ExecRequest{Command: "echo $LANG $B $C", Env: map[string]string{"C": "3"}}).Stdout, "C.UTF-8 2 3\n")
	plain.want("echo $C", "2")
	custom := s.create(&airlockv1.CreateSandboxRequest{Env: map[string]string{"LANG": "C", "PATH": "/opt:/usr/bin"}})
	custom.sh("ln -s /usr/bin/printenv /opt/show")
	equal(t, "the sandbox's PATH", custom.exec(&airlockv1.ExecRequest{Argv: []string{"show", "LANG"}, User: "user"}).Stdout, "C\n")
}

func TestMemoryRunsOut(t *testing.T) {
	beside(t)
	b := shared(t).create(&airlockv1.CreateSandboxRequest{MemoryMib: new(int32(256))})
	bystander := b.start(&airlockv1.StartProcessRequest{Command: "sleep 999"})
	resp := b.exec(&airlockv1.ExecRequest{Argv: []string{"dd", "if=/dev/zero", "of=/dev/null", "bs=1G", "count=1"}})
	equal(t, "result", fmt.Sprint(resp.OomKilled, resp.ExitCode), "true 137")
	next := b.exec(&airlockv1.ExecRequest{Command: "echo next"})
	equal(t, "next command", fmt.Sprintln(next.OomKilled, next.Stdout), "false next\n\n")
	equal(t, "bystander", b.process(bystander.Id).State, airlockv1.Process_RUNNING)
}

func TestProcessesRunOut(t *testing.T) {
	if inLab {
		t.Skip("thousands of processes take too long under nested emulation")
	}
	b := shared(t).create(&airlockv1.CreateSandboxRequest{MemoryMib: new(int32(256))})
	resp := b.exec(&airlockv1.ExecRequest{Command: "sleep 999 & f() { f | f & }; f; wait; sleep 999", Timeout: durationpb.New(12 * time.Second)})
	if !resp.TimedOut && !resp.OomKilled {
		t.Errorf("the fork bomb ended with %d: %.300s", resp.ExitCode, resp.Stderr)
	}
	b.ok("kill", b.Id, resp.ProcessId)
	b.want("echo next", "next")
	eventually(t, "all of it is gone", func() bool { return b.sh("pgrep -c 'bash|sleep'; :") == "1" })
}

func TestGuestIsAnOrdinaryMachine(t *testing.T) {
	b := newBox(t)
	for name, c := range map[string]struct{ script, want string }{
		"mounts":   {"stat -fc %T /dev/pts /dev/shm /sys/fs/cgroup; stat -c %a /tmp /dev/shm", "devpts\ntmpfs\ncgroup2fs\n1777\n1777"},
		"cgroups":  {"cd /sys/fs/cgroup; mkdir own; (echo $BASHPID >own/cgroup.procs; cat /proc/self/cgroup); rmdir own", "0::/own"},
		"hostname": {"getent hosts $HOSTNAME | cut -c1-4; getent ahostsv4 localhost | head -c 9", "127.\n127.0.0.1"},
		"timers":   {"cat /proc/self/timerslack_ns; for t in /proc/1/task/*; do cat /proc/${t##*/}/timerslack_ns; done | sort -n | tail -1", "50000\n4000000"},
		"no tick":  {"grep -m1 '[.]nohz' /proc/timer_list | tr -d ' '", ".nohz:1"},
		"locale":   {"locale charmap; s=é€; echo ${#s}", "UTF-8\n2"},
		"rename":   {"python3 -Sc 'import os; os.rename(\"/usr/share/git-core\", \"/usr/share/moved\")'; ls -d /usr/share/moved/templates", "/usr/share/moved/templates"},
		"nftables": {"nft add table inet t; nft list tables; grep -c ^nf_tables /proc/modules", "table inet t\n1"},
		"tun":      {"ip tuntap add t0 mode tun; ls -d /sys/class/net/t0", "/sys/class/net/t0"},
		"FUSE":     {"mkdir /tmp/f; exec 3<>/dev/fuse; mount -ic -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 x /tmp/f; grep -c ' /tmp/f fuse' /proc/mounts", "1"},
		"Python": {`python3 -c 'import multiprocessing as m, socket
print(m.Pool(2).map(abs, [-1, -2]))
s = socket.create_server(("localhost", 0)); socket.create_connection(s.getsockname()); print(s.accept()[1][0])'`, "[1, 2]\n127.0.0.1"},
		"deb": {`cd /tmp; mkdir -p p/DEBIAN p/usr/share/demo; echo hi >p/usr/share/demo/x
			printf 'Package: demo\nVersion: 1\nArchitecture: all\nMaintainer: a@example.com\nDescription: d\n' >p/DEBIAN/control
			dpkg-deb -Znone -b p p.deb >/dev/null; dpkg -i p.deb >/dev/null; cat /usr/share/demo/x`, "hi"},
	} {
		t.Run(name, func(t *testing.T) { b.in(t).want("set -e; "+c.script, c.want) })
	}
	resp := b.exec(&airlockv1.ExecRequest{User: "user", Command: "id -un; pwd; touch /etc/x 2>/dev/null || sudo id -u"})
	equal(t, "sudo", resp.Stdout+resp.Stderr, "user\n/home/user\n0\n")
	equal(t, "user by number", b.exec(&airlockv1.ExecRequest{User: "4242:users", Command: "id -u; id -gn"}).Stdout, "4242\nusers\n")
	_, err := b.try(&airlockv1.ExecRequest{User: "user:nope", Command: "true"})
	wantError(t, err, apierr.Invalid, "no group")
}
