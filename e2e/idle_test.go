package e2e

import (
	"fmt"
	"os"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

func TestIdleRules(t *testing.T) {
	startHosts(t)
	s := shared(t)
	plain := s.create(&airlockv1.CreateSandboxRequest{})
	equal(t, "the defaults", fmt.Sprint(plain.IdlePause.AsDuration(), plain.IdleSuspend.AsDuration(), plain.ExpireTime), "5m0s 30m0s <nil>")

	unit := map[bool]time.Duration{false: time.Second, true: 10 * time.Second}[inLab]
	rules := fmt.Sprintf(`{"idle_pause": "%gs", "idle_suspend": "%gs"}`, 3*unit.Seconds(), 8*unit.Seconds())
	running := func(script string) *box {
		b := s.allowing([]string{"web.test"})
		b.start(&airlockv1.StartProcessRequest{Command: script})
		b.json("PATCH", b.path(""), rules)
		return b
	}
	awake := map[string]*box{
		"a busy guest": running("while :; do :; done"),
		// One connection and no new processes, so that it is not the CPU that counts.
		"a guest with traffic": running(`mkfifo /run/never; exec 3<>/dev/tcp/web.test/80 4<>/run/never
			while :; do printf 'GET /%0600d HTTP/1.1\r\nHost: web.test\r\n\r\n' 0 >&3; read -t 1 <&4; done`),
		"a command that is waited for": running("mkfifo /run/go"),
	}
	waited := awake["a command that is waited for"]
	done := make(chan error)
	go func() {
		_, err := waited.try(&airlockv1.ExecRequest{Command: "until [ -p /run/go ]; do sleep 1; done; cat /run/go"})
		done <- err
	}()
	never := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--idle-pause", "never", "--idle-suspend", "never")})
	awake["one without rules"] = never

	// The server is the clock: the others have been left alone for longer than it.
	server := running("exec python3 -m http.server 8000")
	for _, state := range []airlockv1.Sandbox_State{airlockv1.Sandbox_PAUSED, airlockv1.Sandbox_SUSPENDED} {
		server.awaitState(state)
		for what, b := range awake {
			equal(t, what, b.state(), airlockv1.Sandbox_RUNNING)
		}
	}
	server.wantCurl("http://127.0.0.1:8000/", "200")
	waited.sh("echo >/run/go")
	check(t, <-done)
	waited.awaitState(airlockv1.Sandbox_PAUSED)
}

func TestDeadlineCanSuspend(t *testing.T) {
	s := shared(t)
	b := s.create(&airlockv1.CreateSandboxRequest{ExpireAction: airlockv1.Sandbox_SUSPEND}).withMind()
	b.json("PATCH", b.path(""), `{"ttl": "1s"}`)
	b.awaitState(airlockv1.Sandbox_SUSPENDED)
	equal(t, "its deadline", must(b.get())(t).ExpireTime, nil)
	b.tell("a", "a")

	b.suspend()
	b.json("PATCH", b.path(""), `{"ttl": "1s", "expire_action": "DELETE"}`)
	eventually(t, "it is deleted in its sleep", func() bool { return b.http("GET", b.path(""), "").status == 404 })
}

func TestCheckpoints(t *testing.T) {
	beside(t)
	s := private(t)
	check(t, s.FillPool(s.ctx, 0))
	interval := map[bool]time.Duration{false: 5 * time.Second, true: 30 * time.Second}[inLab]
	b := s.create(&airlockv1.CreateSandboxRequest{CheckpointInterval: durationpb.New(interval), CheckpointsKept: 1}).withMind()
	without := s.create(&airlockv1.CreateSandboxRequest{})
	checkpointAfter := func(since time.Time) (last *airlockv1.Snapshot) {
		eventually(t, "there is a new checkpoint", func() bool {
			all := b.snapshots()
			if len(all) == 1 {
				last = all[0]
			}
			return last.GetState() == airlockv1.Snapshot_READY && last.CreateTime.AsTime().After(since)
		})
		return last
	}
	checkpointAfter(time.Time{})
	b.tell("a", "a")
	last := checkpointAfter(time.Now())
	equal(t, "a checkpoint", last.Checkpoint, true)
	b.json("PATCH", b.path(""), `{"checkpoint_interval": "3600s"}`)
	b.tell("lost", "alost")

	// The worker goes, and its disk with it.
	s.Supervisor().Kill()
	s.ok("down", "--force")
	check(t, os.RemoveAll(s.Home+"/worker"))
	check(t, s.Up())
	without.awaitState(airlockv1.Sandbox_FAILED)
	b.awaitState(airlockv1.Sandbox_SUSPENDED)
	if from := must(b.get())(t).RecoveredFrom.AsTime(); from.Sub(last.CreateTime.AsTime()).Abs() > time.Second {
		t.Errorf("it says that it went back to %s, and its checkpoint is of %s", from, last.CreateTime.AsTime())
	}
	b.tell("b", "ab")
	s.ok("rm", b.Id)
	equal(t, "checkpoints after it", len(b.snapshots()), 0)
}
