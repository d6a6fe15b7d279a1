package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
)

// The steps share one fleet, and the last two take workers away.
func TestFleet(t *testing.T) {
	f := newFleet(t)
	firstIdentity, egress := must(os.ReadFile(f.IdentityFile("egress-a")))(t), f.Parts["egress-a"].Process
	for _, step := range []struct {
		name string
		run  func(*testing.T, *fleet)
	}{
		{"services are killed", servicesAreKilled},
		{"E2B's signed URLs and watches outlast a gateway", e2bOutlastsAGateway},
		{"a worker restarts and adopts its VMs", workerIsRestarted},
		{"a second machine takes a worker's name", nameIsTakenTwice},
		{"a worker is drained", workerIsDrained},
		{"Postgres and NATS restart", storesRestart},
		{"a worker is cut off and returns", workerIsCutOff},
		{"an older backup is restored", backupIsRestored},
		{"a worker is lost for good", workerIsLost},
		{"the console shows a large fleet", consoleShowsFleet},
	} {
		if !t.Run(step.name, func(t *testing.T) { step.run(t, f.in(t)) }) {
			return
		}
	}
	eventually(t, "an identity is renewed", func() bool { return !bytes.Equal(must(os.ReadFile(f.IdentityFile("egress-a")))(t), firstIdentity) })
	select {
	case <-egress.Done():
		t.Error("its service has ended")
	default:
	}
}

func servicesAreKilled(t *testing.T, f *fleet) {
	h := startHosts(t)
	f.setSecret("KEPT", value, "--host", "api.test")
	b := f.on("a", "--secret", "KEPT")
	rounds, random := 2, rand.New(rand.NewPCG(1, 2))
	if os.Getenv("AIRLOCK_TEST_FULL") != "" {
		rounds = 12
	}
	f.underLoad(func() {
		for round := range rounds {
			for _, role := range []string{"gateway", "scheduler", "broker"} {
				time.Sleep(time.Duration(random.IntN(700)) * time.Millisecond) // Any moment.
				f.restart(fmt.Sprint(role, "-", round%2+1), syscall.SIGKILL)
				f.awaitControlPlane()
			}
		}
	})
	// Either broker serves alone, whichever has made the newest master key.
	for _, broker := range []string{"broker-1", "broker-2"} {
		f.ok("secret", "rotate-master-key")
		f.Parts[broker].Stop(syscall.SIGKILL)
		b.wantCurl(`-H "Authorization: $KEPT" https://api.test/`, "200")
		equal(t, "what arrived without "+broker, h.header("Authorization"), value)
		check(t, f.Parts[broker].Start())
		f.awaitControlPlane()
	}
	// A key that is revoked at one gateway soon fails at the other.
	key := must(f.Client.CreateKey(f.ctx, &airlockv1.CreateKeyRequest{}))(t)
	works := func() bool {
		return f.second.http("GET", b.path(""), "", "Authorization", "Bearer "+key.Secret).status == 200
	}
	equal(t, "a new key works", works(), true)
	f.ok("key", "revoke", key.Id)
	eventually(t, "the other gateway refuses it", func() bool { return !works() })
}

func workerIsRestarted(t *testing.T, f *fleet) {
	b, paused := f.on("a").withMind(), f.on("a").withMind()
	paused.pause()
	vmm := must(f.Host("a").VMM(b.Id))(t).PID()
	f.underLoad(func() {
		for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
			f.restart("worker-a", signal)
			must(insist(f, (*client.Client).Exec, &airlockv1.ExecRequest{SandboxId: b.Id, Command: "true"}))(t)
		}
	})
	equal(t, "its VMM", must(f.Host("a").VMM(b.Id))(t).PID(), vmm)
	equal(t, "the paused one", paused.state(), airlockv1.Sandbox_PAUSED)
	b.tell("a", "a")
	paused.tell("b", "b")
}

func nameIsTakenTwice(t *testing.T, f *fleet) {
	b := f.on("a").withMind()
	f.underLoad(func() {
		check(t, f.AddWorker("twin", f.ok("worker", "token", "a"), f.NATSURL))
		eventually(t, "it is turned away", func() bool {
			return bytes.Contains(must(os.ReadFile(f.Dir+"/logs/worker-twin.log"))(t), []byte("another machine has this worker's name"))
		})
		for range 3 {
			b.pause()
			b.resume()
		}
		check(t, f.Wipe("twin"))
	})
	b.tell("a", "a")
}

func workerIsDrained(t *testing.T, f *fleet) {
	startHosts(t)
	f.ok("volume", "create", "moved")
	running, paused := f.on("a", "--allow", "api.test", "--volume", "moved:/data").withMind(), f.on("a").withMind()
	running.tell("a", "a")
	running.sh("echo moved >/data/f")
	paused.pause()
	f.underLoad(func() {
		f.ok("worker", "drain", "a")
		equal(t, "left on it", f.worker("a").Used.Sandboxes, 0)
		contains(t, "worker ls", f.ok("worker", "ls"), "ready,draining")
	}, apierr.SandboxSuspended)
	equal(t, "the running one", fmt.Sprint(running.state(), " on ", running.worker()), "RUNNING on b")
	equal(t, "the paused one", paused.state(), airlockv1.Sandbox_SUSPENDED)
	running.tell("b", "ab")
	running.want("echo 3 >/proc/sys/vm/drop_caches; cat /data/f", "moved")
	running.wantCurl("https://api.test/", "200")

	// With nowhere to go, a sandbox is left running.
	r := f.cli("worker", "drain", "b")
	equal(t, "a drain of the last worker", r.status, 125)
	contains(t, "its complaint", r.stderr, running.Id)
	running.tell("c", "abc")
	f.ok("worker", "undrain", "a")
	f.ok("worker", "undrain", "b")
	paused.tell("d", "d")
}

func storesRestart(t *testing.T, f *fleet) {
	plain, checkpointed := f.on("a").withMind(), f.on("b", "--checkpoint-every", "5s").withMind()
	checkpointed.awaitCheckpoint()
	words := ""
	for _, away := range []struct {
		stop  func()
		start func() error
	}{{func() { f.Postgres.Stop(syscall.SIGQUIT) }, f.Postgres.Start}, {f.StopNATS, f.StartNATS}} {
		plain.sh("true")
		f.underLoad(func() {
			away.stop()
			words += "x"
			checkpointed.tell("x", words)
			// Long enough to lose a worker, if that time counted.
			plain.want(fmt.Sprint("sleep ", f.lostAfter.Seconds()+2, "; echo waited"), "waited")
			plain.tell("x", words)
			check(t, away.start())
		})
	}
	checkpointed.tell("y", words+"y")
	equal(t, "histories", fmt.Sprint(plain.history(), checkpointed.history()), "[CREATED] [CREATED]")
}

// The gateways can still reach the worker, which is the harder case.
func workerIsCutOff(t *testing.T, f *fleet) {
	h := startHosts(t)
	b, plain := f.on("a", "--checkpoint-every", "5s", "--allow", "api.test"), f.on("a").withMind()
	b.sh(`echo checkpoint >/tmp/copy; (while :; do curl -s -m 2 http://api.test/$(cat /tmp/copy); sleep 0.3; done) >/dev/null 2>&1 &`)
	other := &box{f.second, b.Sandbox}
	other.sh("true") // Both gateways now know where it is.
	b.awaitCheckpoint()
	old := must(f.Host("a").VMM(b.Id))(t)
	var copies []string
	heard := func(path string) func() bool {
		return func() bool {
			for _, r := range h.take() {
				copies = slices.Compact(append(copies, r.URL.Path))
			}
			return len(copies) > 0 && copies[len(copies)-1] == path
		}
	}
	f.underLoad(func() {
		f.cables["a"].cut.Store(true)
		defer f.cables["a"].cut.Store(false)
		b.sh("echo old >/tmp/next; mv /tmp/next /tmp/copy")
		eventually(t, "the old copy is heard", heard("/old"))
		eventually(t, "it runs elsewhere", func() bool { return b.worker() == "b" && b.state() == airlockv1.Sandbox_RUNNING })
		eventually(t, "the new copy is heard", heard("/checkpoint"))
		for _, through := range []*box{b, other} {
			through.want("cat /tmp/copy", "checkpoint")
		}
		must(f.Host("a").VMM(b.Id))(t) // The old one is still there.
		plain.awaitState(airlockv1.Sandbox_LOST)
		equal(t, "the worker", f.worker("a").State, airlockv1.Worker_LOST)
	}, apierr.NotRunning, apierr.SandboxEnded)
	<-old.Done()
	heard("")()
	equal(t, "who acted, in order", fmt.Sprint(copies[slices.Index(copies, "/old"):]), "[/old /checkpoint]")
	plain.tell("a", "a")
	equal(t, "histories", fmt.Sprint(b.history(), plain.history()), "[CREATED RECOVERED RESUMED] [CREATED LOST FOUND]")
}

func backupIsRestored(t *testing.T, f *fleet) {
	steady, moved := f.on("a").withMind(), f.on("b").withMind()
	woken := f.on("b").withMind()
	woken.suspend()
	deadline := time.Now().Add(f.lostAfter / 2)
	steady.json("PATCH", steady.path(""), fmt.Sprintf(`{"expire_time": %q}`, deadline.Format(time.RFC3339)))
	generation := func() int64 {
		return must(strconv.ParseInt(must(f.Postgres.Query(f.ctx, "SELECT generation FROM sandboxes WHERE id = '"+moved.Id+"'"))(t), 10, 64))(t)
	}
	check(t, f.Postgres.Backup(f.ctx))
	steady.json("PATCH", steady.path(""), `{"ttl": "3600s"}`)
	woken.tell("a", "a")
	var later, unwanted *box
	f.underLoad(func() {
		moved.suspend()
		moved.tell("a", "a")
		later, unwanted = f.on("a").withMind(), f.on("b")
	})
	used, movedTo, wokenOn := generation(), moved.worker(), woken.worker()
	time.Sleep(time.Until(deadline))
	f.cables["a"].cut.Store(wokenOn == "a")
	f.cables["b"].cut.Store(wokenOn == "b")
	for _, name := range []string{"scheduler-1", "scheduler-2"} {
		f.Parts[name].Stop(syscall.SIGTERM)
	}
	check(t, errors.Join(f.Postgres.Restore(f.ctx), f.Parts["scheduler-1"].Start(), f.Parts["scheduler-2"].Start()))
	f.awaitControlPlane()

	// The record takes this one for suspended, and resumes it before its worker is heard.
	must(insist(f, (*client.Client).ResumeSandbox, &airlockv1.ResumeSandboxRequest{Id: woken.Id}))(t)
	f.cables[wokenOn].cut.Store(false)
	for range 2 { // Each scheduler is asked in turn.
		eventually(t, "the newer VMs are reported", func() bool { return len(f.worker("a").UnknownSandboxes)+len(f.worker("b").UnknownSandboxes) == 4 })
	}
	f.restart("worker-a", syscall.SIGKILL)
	must(insist(f, (*client.Client).Exec, &airlockv1.ExecRequest{SandboxId: steady.Id, Command: "true"}))(t)
	steady.tell("a", "a")
	contains(t, "worker ls", f.ok("worker", "ls"), later.Id)
	moved.awaitState(airlockv1.Sandbox_FAILED)
	f.ok("worker", "adopt", movedTo, moved.Id)
	f.ok("worker", "adopt", "a", later.Id)
	f.ok("worker", "discard", "b", unwanted.Id)
	woken.suspend()
	f.ok("worker", "adopt", wokenOn, woken.Id)
	woken.tell("b", "ab")
	later.tell("b", "b")
	moved.tell("b", "ab")
	f.underLoad(func() {
		moved.suspend()
		moved.tell("c", "abc")
	})
	equal(t, "its next generation is new", generation() > used, true)
	equal(t, "a deadline that the backup has wrong", must(steady.get())(t).ExpireTime, nil)
}

func workerIsLost(t *testing.T, f *fleet) {
	suspended, checkpointed, plain := f.on("b").withMind(), f.on("b", "--checkpoint-every", "5s").withMind(), f.on("b").withMind()
	suspended.tell("a", "a")
	suspended.suspend()
	checkpointed.tell("b", "b")
	checkpointed.awaitCheckpoint()
	saved := plain.snapshot()
	f.ok("volume", "create", "kept")
	writer := f.on("b", "--volume", "kept:/data")
	writer.sh("echo committed >/data/f")
	f.ok("volume", "commit", writer.Id)
	f.underLoad(func() {
		check(t, f.Wipe("b"))
		wiped := time.Now()
		plain.awaitState(airlockv1.Sandbox_LOST)
		_, err := plain.try(&airlockv1.ExecRequest{Command: "true"})
		wantError(t, err, apierr.NotRunning, "lost")
		suspended.tell("x", "ax")
		eventually(t, "it runs elsewhere", func() bool { return checkpointed.worker() == "a" && checkpointed.state() == airlockv1.Sandbox_RUNNING })
		checkpointed.tell("y", "by")
		from := must(checkpointed.get())(t).RecoveredFrom
		equal(t, "it says from when", from != nil && from.AsTime().Before(wiped), true)

		f.fails([]string{"rm", writer.Id}, "--discard-uncommitted")
		f.ok("rm", "--discard-uncommitted", writer.Id)
		f.withVolumes("kept:/data").want("cat /data/f", "committed")

		f.ok("worker", "rm", "b")
		equal(t, "once its worker is removed", plain.state(), airlockv1.Sandbox_FAILED)
		f.ok("rollback", plain.Id, saved.Id)
		plain.tell("z", "z")
	}, apierr.NotRunning, apierr.SandboxEnded)
	contains(t, "a token for its name", f.cli("worker", "token", "b").stderr, "has been removed")
	check(t, f.Parts["worker-b"].Start())
	<-f.Parts["worker-b"].Process.Done()
	contains(t, "its return", string(must(os.ReadFile(f.Dir+"/logs/worker-b.log"))(t)), "removed")
}
