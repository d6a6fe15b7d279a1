package e2e

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/testenv"
)

func (b *box) snapshot() *airlockv1.Snapshot {
	b.t.Helper()
	return must(b.Client.CreateSnapshot(b.ctx, &airlockv1.CreateSnapshotRequest{SandboxId: b.Id}))(b.t)
}

func (b *box) snapshots() (all []*airlockv1.Snapshot) {
	for snapshot, err := range b.Client.Snapshots(b.ctx, b.Id) {
		all = append(all, must(snapshot, err)(b.t))
	}
	return all
}

func (s *stack) from(snapshot string) *box {
	s.t.Helper()
	return s.create(&airlockv1.CreateSandboxRequest{FromSnapshot: snapshot})
}

// fork returns the children that were made, and the errors of the others.
func (b *box) fork(ctx context.Context, req *airlockv1.ForkSandboxRequest) (children []*box, failures []error) {
	b.t.Helper()
	req.Id = b.Id
	for _, child := range must(b.Client.ForkSandbox(ctx, req))(b.t).Children {
		if child.GetSandbox() != nil {
			children = append(children, b.own(child.GetSandbox()))
		} else {
			failures = append(failures, apierr.FromProblem(child.GetProblem()))
		}
	}
	return children, failures
}

func TestSnapshotsAndRollback(t *testing.T) {
	h := startHosts(t)
	s := shared(t)
	s.setSecret("PAST", value, "--host", "api.test")
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--allow", "old.test", "--secret", "PAST", "--env", "A=1", "--env", "B=1")}).withMind()
	b.tell("a", "a")
	talker := b.start(&airlockv1.StartProcessRequest{Command: "echo once; exec sleep infinity"})
	name := "after-a." + b.Id
	id := s.ok("snapshot", "create", b.Id, "--name", name)
	equal(t, "its source", b.state(), airlockv1.Sandbox_RUNNING)
	contains(t, "the name again", s.cli("snapshot", "create", b.Id, "--name", name).stderr, "choose another name")
	contains(t, "ls", s.ok("snapshot", "ls"), id+"  "+name)
	b.tell("b", "ab")
	b.pause()
	whilePaused := b.snapshot()
	equal(t, "after a snapshot", b.state(), airlockv1.Sandbox_PAUSED)

	b.json("PATCH", b.path(""), `{"egress": {"allow": ["new.test"]}, "secrets": {}}`)
	s.ok("rollback", b.Id, name)
	b.tell("c", "ac")
	b.want("hostname; echo ${PAST-none}", b.Id+"\nnone")
	b.wantCurl("http://old.test/", "exit 6", "https://api.test/", "exit 6", "http://new.test/", "200")
	h.received("GET new.test/")
	_, _, _, err := b.attach(&airlockv1.AttachProcessRequest{ProcessId: talker.Id, Offset: 5, Epoch: 1})
	wantError(t, err, apierr.WrongState, "epoch 2")

	// Also forwards, and from the other states.
	b.suspend()
	whileSuspended := b.snapshot()
	equal(t, "after a snapshot", b.state(), airlockv1.Sandbox_SUSPENDED)
	s.ok("rollback", b.Id, whilePaused.Id)
	b.tell("d", "abd")
	must(b.VMM(b.Id))(t).Kill()
	b.awaitState(airlockv1.Sandbox_FAILED)
	contains(t, "a failed sandbox's suspend", s.cli("suspend", b.Id).stderr, "has failed")
	s.ok("rollback", b.Id, whileSuspended.Id)
	b.tell("e", "ace")

	s.ok("rm", b.Id)
	heir := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--from", name, "--env", "B=2")})
	s.ok("snapshot", "rm", name)
	heir.tell("f", "af")
	heir.want("hostname; echo $A $B ${PAST-none}", heir.Id+"\n1 2 none")
	heir.wantCurl("http://old.test/", "exit 6")
	equal(t, "its snapshot", must(heir.get())(t).FromSnapshot, id)
	heir.suspend()
	heir.tell("g", "afg")
	equal(t, "left of the source", len(b.snapshots()), 2)
	contains(t, "a deleted snapshot", s.cli("create", "--from", name).stderr, "snapshot ls")
	contains(t, "another size", s.cli("create", "--from", whilePaused.Id, "--cpus", "2").stderr, "leave them out")
}

func TestFork(t *testing.T) {
	startHosts(t)
	s := shared(t)
	parent := s.create(&airlockv1.CreateSandboxRequest{
		Env: map[string]string{"A": "1", "B": "1"}, Labels: map[string]string{"a": "1"}, Ttl: durationpb.New(time.Hour),
		Egress: &airlockv1.EgressPolicy{Allow: []string{"web.test"}},
	}).withMind()
	parent.tell("p", "p")
	cached := parent.sh("echo '192.0.2.1 mine.test' >>/etc/hosts; getent hosts web.test | cut -d' ' -f1")
	keyed := client.WithIdempotencyKey(s.ctx, "step-"+parent.Id)
	must(s.Client.Exec(keyed, &airlockv1.ExecRequest{SandboxId: parent.Id, Command: "true"}))(t)
	count := max(3, scaled(8))
	req := &airlockv1.ForkSandboxRequest{Count: new(int32(count)), Env: map[string]string{"B": "2"}, Labels: map[string]string{"of": parent.Id}}
	children, failures := parent.fork(client.WithIdempotencyKey(s.ctx, parent.Id), req)
	if len(children) != count {
		t.Fatal(failures)
	}

	seen, memory := map[string]bool{}, map[string]bool{}
	for i, b := range append(children, parent) {
		for _, own := range strings.Fields(b.sh("head -c 16 /dev/urandom | base64; cat /etc/machine-id /etc/hostname")) {
			equal(t, own+" is another's too", seen[own], false)
			seen[own] = true
		}
		b.tell(fmt.Sprint(i), fmt.Sprint("p", i))
		if b != parent {
			maps := must(os.ReadFile(fmt.Sprintf("/proc/%d/maps", must(b.VMM(b.Id))(t).PID())))(t)
			memory[string(regexp.MustCompile(`(?m)(\d+) +\S*/(memory|base|[a-z2-7]{26})$`).FindSubmatch(maps)[1])] = true
		}
	}
	equal(t, "files that the children map as their memory", len(memory), 1)
	first := children[0]
	first.want("echo $A $B; getent hosts $(hostname) mine.test | tr -s ' '", "1 2\n127.0.1.1 "+first.Id+"\n192.0.2.1 mine.test")
	first.wantCurl("--resolve web.test:443:"+cached+" https://web.test/", "200")
	must(s.Client.Exec(keyed, &airlockv1.ExecRequest{SandboxId: first.Id, Command: "true"}))(t)
	equal(t, "what it inherits", fmt.Sprint(first.ParentId, first.Labels["a"], first.ExpireTime.AsTime()), fmt.Sprint(parent.Id, "1", parent.ExpireTime.AsTime()))

	again, _ := parent.fork(client.WithIdempotencyKey(s.ctx, parent.Id), req)
	equal(t, "a retry", fmt.Sprint(again[0].Id, len(s.list("of="+parent.Id)), len(parent.snapshots())), fmt.Sprint(first.Id, count, 0))

	s.ok("rm", children[1].Id, parent.Id)
	grandchild := s.own(&airlockv1.Sandbox{Id: s.ok("fork", first.Id, "--ttl", "never")})
	s.ok("rm", first.Id)
	grandchild.suspend()
	grandchild.tell("g", "p0g")
	equal(t, "its deadline", must(grandchild.get())(t).ExpireTime, nil)
	children[2].tell("x", "p2x")
}

func TestForkExample(t *testing.T) {
	if inLab {
		t.Skip("the lab has no copy of the manual")
	}
	s := shared(t)
	cmd := exec.CommandContext(s.ctx, "../docs/examples/fork.sh")
	cmd.Env = append(s.Command(s.ctx).Env, "PATH="+must(testenv.Bin())(t)+":"+os.Getenv("PATH"))
	r := finish(t, cmd)
	same := regexp.MustCompile(`pid \d+, total weight \d+`).FindString(r.stdout)
	equal(t, r.stdout+r.stderr, fmt.Sprint(r.status, strings.Count(r.stdout, same), strings.Count(r.stdout, " boxes"), strings.Count(r.stdout, "2000 items")), "0 5 3 2")
}

func TestTwoWorkers(t *testing.T) {
	beside(t)
	s := private(t, "AIRLOCK_WORKER_NAME=a,b", "AIRLOCK_WORKER_MEMORY=1100M")
	check(t, s.FillPool(s.ctx, 0))
	parent := s.create(&airlockv1.CreateSandboxRequest{}).withMind()
	parent.tell("p", "p")
	children, failures := parent.fork(s.ctx, &airlockv1.ForkSandboxRequest{Count: new(int32(4))})
	if len(children) != 3 {
		t.Fatal(failures)
	}
	wantError(t, failures[0], apierr.NoCapacity, "no worker has room")
	var near, far []*box
	for _, child := range children {
		if child.tell("c", "pc"); child.Worker == parent.Worker {
			near = append(near, child)
		} else {
			far = append(far, child)
		}
	}
	if len(near) != 1 {
		t.Fatalf("%d children are beside their parent, want one", len(near))
	}

	// Its room is free for others, and it waits for some.
	parent.suspend()
	filler := s.create(&airlockv1.CreateSandboxRequest{})
	_, err := parent.try(&airlockv1.ExecRequest{Command: "true"})
	wantError(t, err, apierr.NoCapacity, "no worker has room")
	s.ok("rm", far[0].Id, far[1].Id)
	parent.tell("q", "pq")
	equal(t, "its new worker", must(parent.get())(t).Worker, far[0].Worker)

	// Its cached chunks outweigh an empty worker.
	s.ok("rm", near[0].Id, filler.Id)
	must(s.Client.ForkSandbox(s.ctx, &airlockv1.ForkSandboxRequest{Id: parent.Id}))(t)
	parent.suspend()
	parent.tell("r", "pqr")
	equal(t, "its worker", must(parent.get())(t).Worker, far[0].Worker)
}

func TestLargeGuest(t *testing.T) {
	// The kernel lies below the gap at 3 GiB, and fills memory from above it. Only
	// more than a GiB of data reaches both sides.
	mib := 8
	if !inLab {
		testenv.NeedFull(t)
		mib = 1400
	}
	s := shared(t)
	b := s.create(&airlockv1.CreateSandboxRequest{MemoryMib: new(int32(4096))})
	const sums = "cksum /dev/shm/first /dev/shm/second"
	fill := func(name string, mib int) {
		b.sh(fmt.Sprintf(`python3 -c 'import sys
for i in range(%d * 256): sys.stdout.buffer.write((b"%.4s" + i.to_bytes(4)) * 512)' >/dev/shm/%[2]s`, mib, name))
	}
	fill("first", mib)
	b.snapshot()
	fill("second", mib/8)
	want := b.sh(sums)
	second := b.snapshot()
	s.ok("rm", b.Id)
	check(t, s.DropCaches())
	s.from(second.Id).want(sums, want)
}
