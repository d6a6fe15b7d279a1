package e2e

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/testenv"
)

func (b *box) start(req *airlockv1.StartProcessRequest) *airlockv1.Process {
	b.t.Helper()
	req.SandboxId = b.Id
	return must(b.Client.StartProcess(b.ctx, req))(b.t)
}

func (b *box) process(id string) *airlockv1.Process {
	b.t.Helper()
	return must(b.Client.GetProcess(b.ctx, &airlockv1.GetProcessRequest{SandboxId: b.Id, ProcessId: id}))(b.t)
}

func (b *box) wait(id string) *airlockv1.Exit {
	b.t.Helper()
	return must(b.Client.WaitProcess(b.ctx, &airlockv1.WaitProcessRequest{SandboxId: b.Id, ProcessId: id}))(b.t).Exit
}

func (b *box) attach(req *airlockv1.AttachProcessRequest) (stdout string, missed int64, exit *airlockv1.Exit, err error) {
	var out bytes.Buffer
	req.SandboxId = b.Id
	exit, err = b.Client.Attach(b.ctx, req, client.Streams{Stdout: &out, Gap: func(n int64) { missed += n }})
	return out.String(), missed, exit, err
}

func TestDetachedProcesses(t *testing.T) {
	beside(t)
	b := newBox(t)
	equal(t, "a new sandbox's processes", b.ok("ps", b.Id, "--json"), "[]")
	id := b.ok("exec", b.Id, "--detach", "-i", "--", "sh", "-c", "echo one; read x; echo $x; exit 5")
	contains(t, "ps", strings.Join(strings.Fields(b.ok("ps", b.Id)), " "), " running root ")

	// Several readers at once each get everything.
	var readers errgroup.Group
	for range 3 {
		readers.Go(func() error {
			out, _, exit, err := b.attach(&airlockv1.AttachProcessRequest{ProcessId: id})
			equal(t, "a reader's view", fmt.Sprint(out, exit.GetExitCode()), "one\ntwo\n5")
			return err
		})
	}
	equal(t, "input taken", must(b.Client.WriteInput(b.ctx, b.Id, id, strings.NewReader("two\n")))(t), 4)
	check(t, readers.Wait())
	equal(t, "wait", b.wait(id).ExitCode, 5)
	equal(t, "attach from an offset", b.cli("attach", b.Id, id, "--offset", "4"), result{"two\n", "", 5})
	contains(t, "ps", b.ok("ps", b.Id), "exited (5)")

	_, _, _, err := b.attach(&airlockv1.AttachProcessRequest{ProcessId: id, Offset: 9})
	wantError(t, err, apierr.OutOfRange, "which is at 8")
	_, _, _, err = b.attach(&airlockv1.AttachProcessRequest{ProcessId: id, Epoch: 7})
	wantError(t, err, apierr.WrongState, "epoch")
	_, _, _, err = b.attach(&airlockv1.AttachProcessRequest{ProcessId: "nope"})
	wantError(t, err, apierr.NoProcess, "airlock ps")
	_, err = b.Client.WriteInput(b.ctx, b.Id, b.start(&airlockv1.StartProcessRequest{Command: "true"}).Id, strings.NewReader("x"))
	wantError(t, err, apierr.WrongState, "open_stdin")
}

func TestSignals(t *testing.T) {
	beside(t)
	b := newBox(t)
	b.sh("mkfifo /tmp/ready")
	launch := func() string {
		p := b.start(&airlockv1.StartProcessRequest{Command: "trap 'exit 3' TERM; setsid sh -c 'echo >/tmp/ready; exec sleep 999' & wait"})
		b.sh("cat /tmp/ready")
		return p.Id
	}
	sleepers := func() string { return b.sh("pgrep -fc 'sleep [9]99'; :") }

	id := launch()
	b.ok("kill", b.Id, id)
	exit := b.wait(id)
	equal(t, "killed", fmt.Sprintln(exit.ExitCode, exit.Signal, exit.OomKilled, sleepers()), "137 9 false 0\n")

	id = launch()
	b.json("POST", b.path("/processes/"+id+"/signal"), `{"signal": "sigterm", "main_only": true}`)
	equal(t, "trapped", fmt.Sprintln(b.wait(id).ExitCode, sleepers()), "3 1\n")
	b.ok("kill", b.Id, id, "--signal", "15")
	eventually(t, "the child has ended", func() bool { return sleepers() == "0" })
	contains(t, "a bad signal", b.cli("kill", b.Id, id, "-s", "NOPE").stderr, "not a signal")
	b.want("ps -eo stat= | grep -c Z; :", "0")
}

func TestRetriedStartRunsOnce(t *testing.T) {
	beside(t)
	b := newBox(t)
	keyed := client.WithIdempotencyKey(b.ctx, "once")
	req := &airlockv1.ExecRequest{SandboxId: b.Id, Command: "echo x >>/tmp/runs; sleep .3; echo $$; exit 2"}
	answers := make([]string, 4)
	var group errgroup.Group
	for i := range answers {
		group.Go(func() error {
			resp, err := b.Client.Exec(keyed, req)
			answers[i] = fmt.Sprint(resp.GetStdout(), resp.GetExitCode())
			return err
		})
	}
	check(t, group.Wait())
	late := must(b.Client.Exec(keyed, req))(t)
	equal(t, "answers", strings.Join(answers, ""), strings.Repeat(fmt.Sprint(late.Stdout, 2), 4))
	b.want("cat /tmp/runs", "x")
	_, err := b.Client.Exec(keyed, &airlockv1.ExecRequest{SandboxId: b.Id, Command: "true"})
	wantError(t, err, apierr.KeyReused, "another command")

	start := func() any {
		return b.json("POST", b.path("/processes"), `{"command": "cat", "open_stdin": true}`, "Idempotency-Key", "cat")["id"]
	}
	id := start()
	equal(t, "process", start(), id)
	stdin := b.path(fmt.Sprint("/processes/", id, "/stdin"))
	for range 2 {
		equal(t, "input", b.json("POST", stdin, "abc", "Idempotency-Key", "input")["written_bytes"], any("3"))
	}
	b.json("POST", stdin+"?close=true", "def")
	equal(t, "output", b.ok("attach", b.Id, id.(string)), "abcdef")
}

// The stream that started a command is never skipped ahead, and one that was
// attached later never holds it back.
func TestSlowReaders(t *testing.T) {
	b := newBox(t)
	const size = 24 << 20
	if inLab {
		t.Skip("filling every buffer on the way takes too long under nested emulation")
	}
	script := fmt.Sprint("head -c ", size, " /dev/zero; touch /tmp/done")
	owner := must(b.Client.StreamExec(b.ctx, &airlockv1.StreamExecRequest{SandboxId: b.Id, Command: script}))(t)
	id := must(owner.Recv())(t).GetStarted().Id
	eventually(t, "the process stalls", func() bool {
		before := b.process(id).OutputEnd.Offset
		b.sh("sleep .3")
		return before > 0 && b.process(id).OutputEnd.Offset == before
	})
	if buffered := b.process(id).OutputEnd.Offset; buffered > 8<<20 {
		t.Errorf("%d bytes are buffered for a reader that reads nothing", buffered)
	}
	total := 0
	for event := new(airlockv1.ProcessEvent); event.GetExit() == nil; event = must(owner.Recv())(t) {
		total += len(event.GetStdout().GetData())
		equal(t, "gap", event.GetGap(), nil)
	}
	equal(t, "bytes", total, size)

	// What a helper still holds when the command ends comes too.
	owner = must(b.Client.StreamExec(b.ctx, &airlockv1.StreamExecRequest{SandboxId: b.Id, Command: "exec > >(cat); head -c 8M /dev/zero"}))(t)
	total = 0
	for event := new(airlockv1.ProcessEvent); event.GetExit() == nil; event = must(owner.Recv())(t) {
		total += len(event.GetStdout().GetData())
		time.Sleep(time.Duration(len(event.GetStdout().GetData())) * 500 * time.Nanosecond) // 2 MB/s.
	}
	equal(t, "bytes through a helper", total, 8<<20)

	id = b.start(&airlockv1.StartProcessRequest{Command: "read; " + script, OpenStdin: true}).Id
	dead := must(b.Client.AttachProcess(b.ctx, &airlockv1.AttachProcessRequest{SandboxId: b.Id, ProcessId: id}))(t)
	must(dead.Recv())(t)
	must(b.Client.WriteInput(b.ctx, b.Id, id, strings.NewReader("\n")))(t)
	out, missed, _, err := b.attach(&airlockv1.AttachProcessRequest{ProcessId: id})
	check(t, err)
	equal(t, "what a second reader got or was told of", int64(len(out))+missed, size)

	out, missed, _, err = b.attach(&airlockv1.AttachProcessRequest{ProcessId: id})
	check(t, err)
	if kept := len(out); kept < 3<<20 || kept > 4<<20 || int64(kept)+missed != size {
		t.Errorf("%d bytes were kept and %d reported missed, want about 4 MiB kept of %d", kept, missed, size)
	}
	contains(t, "the CLI's word of the gap", b.cli("attach", b.Id, id).stderr, fmt.Sprint(missed, " bytes of output are no longer kept"))
}

func TestCutStreamIsNoSuccess(t *testing.T) {
	beside(t)
	s := private(t)
	for _, service := range []string{"gateway", "worker"} {
		b := s.create(&airlockv1.CreateSandboxRequest{})
		b.sh("mkfifo /tmp/go")
		const script = `printf 'before\342'; read </tmp/go; printf '\202\254after'; exit 7`
		stream := must(b.Client.StreamExec(b.ctx, &airlockv1.StreamExecRequest{SandboxId: b.Id, Command: script, TextOutput: true}))(t)
		id := must(stream.Recv())(t).GetStarted().Id
		event := must(stream.Recv())(t)
		equal(t, "before the cut", event.GetStdout().GetText(), "before")
		events := b.events("GET", b.path("/processes/"+id+"/output"), "")
		cli := b.Command(b.ctx, "attach", b.Id, id)
		cliOut := must(cli.StdoutPipe())(t)
		check(t, cli.Start())
		must(cliOut.Read(make([]byte, 1)))(t)

		s.crash(service)
		if _, err := stream.Recv(); status.Code(err) != codes.Unavailable || apierr.Refused(err) {
			t.Errorf("after killing the %s: got %v, want a transport error", service, err)
		}
		if _, err := io.Copy(io.Discard, events.lines); err == nil {
			t.Errorf("after killing the %s, the HTTP stream ended in good order", service)
		}
		_ = cli.Wait()
		equal(t, "the CLI's status", cli.ProcessState.ExitCode(), 125)

		eventually(t, "the sandbox answers", func() bool { _, err := b.try(&airlockv1.ExecRequest{Command: "true"}); return err == nil })
		b.sh("echo >/tmp/go")
		out, _, exit, err := b.attach(&airlockv1.AttachProcessRequest{ProcessId: id, Epoch: event.Next.Epoch, Offset: event.Next.Offset, TextOutput: true})
		check(t, err)
		equal(t, "after attaching again", fmt.Sprint(out, exit.ExitCode), "€after7")
	}
}

func TestLeavingReleasesTheProcess(t *testing.T) {
	beside(t)
	b := newBox(t)
	ctx, leave := context.WithCancel(b.ctx)
	stream := must(b.Client.StreamExec(ctx, &airlockv1.StreamExecRequest{SandboxId: b.Id, Command: "head -c 8M /dev/zero; exit 6"}))(t)
	id := must(stream.Recv())(t).GetStarted().Id
	leave()
	equal(t, "status", b.wait(id).ExitCode, 6)
}

func TestTooManyCommands(t *testing.T) {
	testenv.NeedFull(t)
	b := newBox(t)
	req := &airlockv1.StartProcessRequest{Argv: []string{"sleep", "999"}}
	var last *airlockv1.Process
	for range 256 {
		last = b.start(req)
	}
	_, err := b.Client.StartProcess(b.ctx, req)
	wantError(t, err, apierr.LimitReached, "256 commands")
	b.ok("kill", b.Id, last.Id)
	b.wait(last.Id)
	b.want("echo room", "room")
}

// eventStream reads server-sent events.
type eventStream struct {
	t     *testing.T
	lines *bufio.Reader
}

func (s *stack) events(method, path, body string, headers ...string) eventStream {
	s.t.Helper()
	resp := must(s.request(method, path, strings.NewReader(body), headers...))(s.t)
	s.t.Cleanup(func() { resp.Body.Close() })
	if resp.StatusCode != http.StatusOK || resp.Header.Get("Content-Type") != "text/event-stream" {
		s.t.Fatalf("%s %s: %s %s", method, path, resp.Status, must(io.ReadAll(resp.Body))(s.t))
	}
	return eventStream{s.t, bufio.NewReader(resp.Body)}
}

func (e eventStream) next() (name, id string, data map[string]any) {
	e.t.Helper()
	for {
		switch field, value, _ := strings.Cut(strings.TrimSuffix(must(e.lines.ReadString('\n'))(e.t), "\n"), ": "); {
		case field == "event":
			name = value
		case field == "id":
			id = value
		case field == "data":
			check(e.t, json.Unmarshal([]byte(value), &data))
		case field == "" && name != "":
			return name, id, data
		}
	}
}

func TestServerSentEvents(t *testing.T) {
	beside(t)
	b := newBox(t)
	field := func(data map[string]any, event, name string) any { return data[event].(map[string]any)[name] }
	events := b.events("POST", b.path("/exec/stream"),
		`{"command": "printf 'a\\n\\nevent: exit\\n' >/tmp/a; cat /tmp/a; read; printf '\\377' >&2; exit 3", "open_stdin": true, "text_output": true}`)
	name, _, data := events.next()
	equal(t, "first event", name, "started")
	process := b.path("/processes/" + field(data, "started", "id").(string))

	// It arrives while the command still runs, and cannot pose as another event.
	name, id, data := events.next()
	equal(t, "output", fmt.Sprint(name, id, field(data, "stdout", "text")), "stdout1:15a\n\nevent: exit\n")
	b.json("POST", process+"/stdin?close=true", "")
	name, _, data = events.next()
	equal(t, "error output", fmt.Sprint(name, field(data, "stderr", "text")), "stderr\uFFFD")
	name, _, data = events.next()
	equal(t, "last event", fmt.Sprint(name, field(data, "exit", "exit_code")), "exit3")
	equal(t, "after it", string(must(io.ReadAll(events.lines))(t)), "")

	events = b.events("GET", process+"/output", "", "Last-Event-ID", id)
	events.next()
	_, _, data = events.next()
	equal(t, "resumed, as bytes", field(data, "stderr", "data"), any("/w=="))
	equal(t, "a refusal is an ordinary answer", b.http("POST", b.path("/exec/stream"), `{"command": "a", "user": "nope"}`).status, 400)
	equal(t, "a bad event id", b.http("GET", process+"/output", "", "Last-Event-ID", "x").status, 400)
}
