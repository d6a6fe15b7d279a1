package e2e

import (
	"fmt"
	"os"
	"slices"
	"testing"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/cgroup"
)

func TestOvercommittedGuestsAllGrowAndNoneIsKilled(t *testing.T) {
	const guestMiB, grownMiB = 512, 150
	realMiB := 1024
	if os.Getenv("AIRLOCK_TEST_FULL") != "" {
		realMiB = 4096
	}
	beside(t)
	s := private(t, fmt.Sprint("AIRLOCK_WORKER_MEMORY=", realMiB, "M"), "AIRLOCK_WORKER_OVERCOMMIT=4")
	s.ctx = t.Context() // Each wait has a limit of its own.
	check(t, s.FillPool(s.ctx, 0))
	// Past this the kernel would kill.
	check(t, s.Cgroups().Create(cgroup.Limits{MilliCPUs: 1e6, MemoryBytes: int64(realMiB) << 20, Threads: 1e5}))

	_, err := s.Client.CreateSandbox(s.ctx, &airlockv1.CreateSandboxRequest{MemoryMib: new(int32(2 * realMiB))})
	wantError(t, err, apierr.Invalid, fmt.Sprint(realMiB, " MiB of memory"))

	var all []*box
	for range 4 * realMiB / guestMiB {
		all = append(all, s.create(&airlockv1.CreateSandboxRequest{IdlePause: durationpb.New(0)}))
	}
	_, err = s.Client.CreateSandbox(s.ctx, &airlockv1.CreateSandboxRequest{})
	wantError(t, err, apierr.NoCapacity, "no worker has room")
	// The file is in its memory alone.
	data := fmt.Sprintf("cat $(yes /run/seed | head -n %d)", grownMiB)
	for _, b := range all {
		b.sh("mkfifo /run/go; head -c 1M /dev/urandom >/run/seed")
		b.start(&airlockv1.StartProcessRequest{Command: "read </run/go; " + data + " >/dev/shm/data; touch /run/grown"})
	}
	for _, b := range all {
		equal(t, "the state of an idle one", b.state(), airlockv1.Sandbox_RUNNING)
	}

	// A call fails if its sandbox is suspended meanwhile, or cannot be woken yet.
	succeeds := func(b *box, script string) func() bool {
		return func() bool {
			resp, err := b.try(&airlockv1.ExecRequest{Command: script})
			if b.state() == airlockv1.Sandbox_FAILED {
				t.Fatalf("%s has failed: %v", b.Id, must(b.get())(t).Failure)
			}
			return err == nil && resp.ExitCode == 0
		}
	}
	for _, b := range all {
		eventually(t, "it has begun to grow", succeeds(b, "[ -e /dev/shm/data ] || echo >/run/go"))
	}
	eventually(t, "some are suspended", func() bool {
		return slices.ContainsFunc(all, func(b *box) bool { return b.state() == airlockv1.Sandbox_SUSPENDED })
	})
	for _, b := range all {
		eventually(t, "it has grown", succeeds(b, "until [ -e /run/grown ]; do sleep 0.2; done"))
	}
	for _, b := range all {
		eventually(t, "it has all its data", succeeds(b, data+" | cmp - /dev/shm/data"))
	}
	equal(t, "the kernel has killed one", s.Cgroups().OOMKilled(), false)
}

func TestAPausedSandboxGivesItsMemoryBack(t *testing.T) {
	beside(t)
	s := private(t)
	check(t, s.FillPool(s.ctx, 0))
	b := s.create(&airlockv1.CreateSandboxRequest{})
	const sum = "md5sum /dev/shm/data /root/data"
	want := b.sh("head -c 1M /dev/urandom >/root/data; cat $(yes /root/data | head -n 100) >/dev/shm/data; " + sum)
	pageOut := func() {
		t.Helper()
		b.pause()
		before := s.Cgroups().PrivateBytes()
		eventually(t, "the host has 100 MiB back", func() bool { return before-s.Cgroups().PrivateBytes() > 100<<20 })
		equal(t, "its state", b.state(), airlockv1.Sandbox_PAUSED)
	}
	pageOut()
	b.want(sum+"; cp /dev/shm/data /dev/shm/copy", want)

	// The next worker takes it over, pages it out again, and can still store it.
	s.crash("worker")
	eventually(t, "it answers", func() bool {
		_, err := b.try(&airlockv1.ExecRequest{Command: "true"})
		return err == nil
	})
	pageOut()
	b.suspend()
	b.want(sum+"; cmp /dev/shm/data /dev/shm/copy", want)
}
