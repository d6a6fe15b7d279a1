package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
)

// withMind starts a process that keeps the words it is told in its memory, and
// appends them to a file that it holds open and never syncs.
func (b *box) withMind() *box {
	b.t.Helper()
	b.sh("mkfifo /run/ask /run/told")
	b.start(&airlockv1.StartProcessRequest{Command: `exec 3>>/root/heard
		while read -r word </run/ask; do words+=$word; printf %s "$word" >&3; echo "$words" >/run/told; done`})
	return b
}

// tell says a word to the mind, and checks all that it and its file then hold.
func (b *box) tell(word, all string) {
	b.t.Helper()
	b.want("echo "+word+" >/run/ask; cat /run/told /root/heard", all+"\n"+all)
}

func (b *box) state() airlockv1.Sandbox_State {
	b.t.Helper()
	return must(b.get())(b.t).State
}

func (b *box) awaitState(want airlockv1.Sandbox_State) {
	b.t.Helper()
	eventually(b.t, "it is "+want.String(), func() bool { return b.state() == want })
}

// do makes a call that must leave the sandbox in a state.
func (b *box) do(verb string, want airlockv1.Sandbox_State) {
	b.t.Helper()
	equal(b.t, "the answer to "+verb, b.json("POST", b.path("/"+verb), "")["state"], any(want.String()))
	equal(b.t, "the state after "+verb, b.state(), want)
}

func (b *box) pause()   { b.t.Helper(); b.do("pause", airlockv1.Sandbox_PAUSED) }
func (b *box) resume()  { b.t.Helper(); b.do("resume", airlockv1.Sandbox_RUNNING) }
func (b *box) suspend() { b.t.Helper(); b.do("suspend", airlockv1.Sandbox_SUSPENDED) }

// wantClock checks that the guest's next command sees the host's time.
func (b *box) wantClock() {
	b.t.Helper()
	before := time.Now()
	guest := time.UnixMilli(must(strconv.ParseInt(b.sh("date +%s%3N"), 10, 64))(b.t))
	if guest.Before(before.Add(-time.Second)) || guest.After(time.Now().Add(time.Second)) {
		b.t.Errorf("the guest's clock says %s, between %s and %s", guest, before, time.Now())
	}
}

// standStill lets enough time pass for a stale clock or a busy CPU to show.
func standStill() { time.Sleep(2 * time.Second) }

func (b *box) cpuTicks() (ticks int) {
	stat := string(must(os.ReadFile(fmt.Sprintf("/proc/%d/stat", must(b.VMM(b.Id))(b.t).PID())))(b.t))
	for _, field := range strings.Fields(stat[strings.LastIndex(stat, ")"):])[12:14] {
		ticks += must(strconv.Atoi(field))(b.t)
	}
	return ticks
}

func TestPauseAndResume(t *testing.T) {
	b := newBox(t).withMind()
	b.tell("a", "a")
	spin := b.start(&airlockv1.StartProcessRequest{Command: "while :; do :; done"})
	b.pause()
	b.pause()
	ticks := b.cpuTicks()
	standStill()
	if used := b.cpuTicks() - ticks; used > 2 {
		t.Errorf("a paused guest used %d ticks", used)
	}
	b.wantClock() // Which wakes it.
	equal(t, "after use", b.state(), airlockv1.Sandbox_RUNNING)
	b.ok("kill", b.Id, spin.Id)
	b.tell("b", "ab")

	// A repeat of an old call does nothing anew.
	b.json("POST", b.path("/pause"), "", "Idempotency-Key", b.Id)
	b.ok("resume", b.Id)
	equal(t, "a repeated pause", b.json("POST", b.path("/pause"), "", "Idempotency-Key", b.Id)["state"], "RUNNING")

	b.json("PATCH", b.path(""), `{"wake_on_use": false}`)
	for _, verb := range []string{"pause", "suspend"} {
		b.ok(verb, b.Id)
		_, err := b.try(&airlockv1.ExecRequest{Command: "true"})
		wantError(t, err, apierr.NotRunning, "airlock resume")
	}
	b.do("pause", airlockv1.Sandbox_SUSPENDED)
	b.resume()
	b.tell("c", "abc")
}

func TestStreamsGoOnAfterAPause(t *testing.T) {
	beside(t)
	b := newBox(t)
	size := scaled(8 << 20)
	input, feed := io.Pipe()
	output, drain := io.Pipe()
	go func() {
		_, err := b.Client.Run(b.ctx, &airlockv1.StreamExecRequest{SandboxId: b.Id, Command: "cat"}, client.Streams{Stdin: input, Stdout: drain})
		drain.CloseWithError(err)
	}()
	go func() {
		_, err := io.Copy(feed, noise(1, size))
		feed.CloseWithError(err)
	}()
	var got strings.Builder
	for i := range 4 {
		must(io.CopyN(&got, output, int64(size/8)))(t)
		if b.pause(); i == 0 {
			standStill() // Long enough for TCP to back off.
		}
		b.resume()
		b.want("echo new", "new")
	}
	b.snapshot()
	must(io.Copy(&got, output))(t)
	equal(t, "what came through", hashOf(t, strings.NewReader(got.String())), hashOf(t, noise(1, size)))
}

func TestSuspendKeepsEverything(t *testing.T) {
	h := startHosts(t)
	s := shared(t)
	s.setSecret("SLEEPER", value, "--host", "api.test")
	b := s.create(&airlockv1.CreateSandboxRequest{
		Env: map[string]string{"B": "2", "C": "2"}, Secrets: map[string]string{"KEY": "SLEEPER"}, Egress: &airlockv1.EgressPolicy{Allow: []string{"web.test", "old.test"}},
		Ttl: durationpb.New(time.Hour), IdlePause: durationpb.New(time.Hour), IdleSuspend: durationpb.New(0),
	}).withMind()
	b.sh("echo '192.0.2.1 mine.test' >>/etc/hosts; getent hosts old.test")
	cached, identity := b.sh("getent hosts web.test | cut -d' ' -f1"), b.sh("hostname; cat /etc/machine-id /etc/hosts")
	words := ""
	for _, word := range []string{"a", "b", "c"} {
		words += word
		b.tell(word, words)
		if word == "b" {
			b.pause()
		}
		vmm := must(b.VMM(b.Id))(t)
		b.suspend()
		<-vmm.Done()
		equal(t, "its worker", must(b.get())(t).Worker, "")
		if word == "a" {
			standStill()
			b.resume()
		}
		b.wantClock()
	}
	b.want("hostname; cat /etc/machine-id /etc/hosts", identity)
	equal(t, "variables", b.exec(&airlockv1.ExecRequest{Command: "echo $LANG $B $C", Env: map[string]string{"C": "3"}}).Stdout, "C.UTF-8 2 3\n")
	b.wantCurl(`-H "Authorization: Bearer $KEY" https://api.test/`, "200")
	equal(t, "the secret", h.header("Authorization"), "Bearer "+value)
	now := must(b.get())(t)
	if now.PoolHit = b.PoolHit; !proto.Equal(now, b.Sandbox) {
		t.Errorf("the sandbox was\n%v\nand is\n%v", b.Sandbox, now)
	}

	// What changes while it sleeps is in force when it wakes.
	b.suspend()
	b.json("PATCH", b.path(""), `{"egress": {"allow": ["web.test"]}, "secrets": {"OTHER": "SLEEPER"}}`)
	b.wantCurl("--resolve web.test:443:"+cached+" https://web.test/", "200", "http://old.test/", "exit 6")
	b.want("echo ${KEY-none} ${OTHER:+some}", "none some")
	b.pause()
	b.json("PATCH", b.path(""), `{"egress": {"allow": []}, "secrets": {"KEY": "SLEEPER"}}`)
	equal(t, "after a change", b.state(), airlockv1.Sandbox_PAUSED)
	b.wantCurl("http://web.test/", "exit 6")
	b.want("echo ${KEY:+some} ${OTHER-none}", "some none")
	h.received("GET web.test/")
}

func TestSuspendCutsConnectionsPlainly(t *testing.T) {
	echoServer(t, must(net.Listen("tcp4", ":5432"))(t))
	b := shared(t).allowing([]string{"db.test:5432"})
	output, drain := io.Pipe()
	var id string
	go func() {
		// Afterwards it prints far more than the cut stream would have let it.
		script := "exec 3<>/dev/tcp/db.test/5432; head -n 1 <&3; cat <&3; head -c 1M /dev/zero; exit 7"
		_, err := b.Client.Run(b.ctx, &airlockv1.StreamExecRequest{SandboxId: b.Id, Command: script},
			client.Streams{Stdout: drain, Started: func(p *airlockv1.Process) { id = p.Id }})
		drain.CloseWithError(err)
	}()
	lines := bufio.NewReader(output)
	equal(t, "the greeting", must(lines.ReadString('\n'))(t), "hi\n")
	b.suspend()
	_, err := lines.ReadByte()
	wantError(t, err, apierr.SandboxSuspended, "attach again")

	equal(t, "its status", b.wait(id).ExitCode, 7)
	rest, missed, _, err := b.attach(&airlockv1.AttachProcessRequest{ProcessId: id, Offset: 3, Epoch: 1})
	equal(t, "the rest", fmt.Sprint(len(rest), missed, err), "1048576 0 <nil>")
}

func TestManyCallersCauseOneWake(t *testing.T) {
	beside(t)
	s := private(t)
	check(t, s.FillPool(s.ctx, 0))
	b := s.create(&airlockv1.CreateSandboxRequest{})
	// Each VM gets the user after the one before.
	user := func() uint32 {
		return must(os.Stat(fmt.Sprint("/proc/", must(b.VMM(b.Id))(t).PID())))(t).Sys().(*syscall.Stat_t).Uid
	}
	b.suspend()
	b.resume()
	before := user()
	b.suspend()
	equal(t, "left by a suspended sandbox", fmt.Sprint(s.leftovers()), "[]")
	var callers sync.WaitGroup
	for range 16 {
		callers.Go(func() {
			if _, err := b.try(&airlockv1.ExecRequest{Command: "echo >>/root/calls"}); err != nil {
				t.Error(err)
			}
		})
	}
	callers.Wait()
	b.want("wc -l </root/calls", "16")
	equal(t, "VMs started", user()-before, 1)
}
