package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/testenv"
)

// crash kills a service, and waits until the supervisor has started another.
func (s *stack) crash(service string) {
	s.t.Helper()
	old := must(s.Service(service))(s.t)
	old.Kill()
	eventually(s.t, service+" is restarted", func() bool {
		p, err := s.Service(service)
		return err == nil && p.PID() != old.PID()
	})
}

// persist repeats a create with one idempotency key, as its errors say to.
func (s *stack) persist(req *airlockv1.CreateSandboxRequest) (*airlockv1.Sandbox, error) {
	keyed := client.WithIdempotencyKey(s.ctx, s.t.Name())
	for {
		sb, err := s.Client.CreateSandbox(keyed, req)
		if status.Code(err) != codes.Unavailable {
			return sb, err
		}
	}
}

func TestFaults(t *testing.T) {
	beside(t)
	s := private(t)
	check(t, s.FillPool(s.ctx, 0))
	keeper := must(s.Client.CreateSandbox(s.ctx, &airlockv1.CreateSandboxRequest{}))(t)
	equal(t, "pool hit without a pool", keeper.PoolHit, false)
	(&box{s, keeper}).sh("echo kept >/dev/shm/mark")
	stillWorks := func(s *stack) {
		s.t.Helper()
		eventually(s.t, "the old sandbox answers", func() bool {
			resp, err := (&box{s, keeper}).try(&airlockv1.ExecRequest{Command: "cat /dev/shm/mark"})
			return err == nil && resp.Stdout == "kept\n"
		})
	}

	for _, service := range []string{"gateway", "scheduler", "worker", "postgres", "egress"} {
		t.Run("restart of the "+service, func(t *testing.T) {
			s := s.in(t)
			s.crash(service)
			stillWorks(s)
			s.own(must(s.persist(&airlockv1.CreateSandboxRequest{}))(t)).want("echo new", "new")
		})
	}

	t.Run("commands need neither scheduler nor database", func(t *testing.T) {
		s := s.in(t)
		stillWorks(s)
		scheduler := must(s.Service("scheduler"))(t)
		scheduler.Signal(syscall.SIGSTOP)
		defer scheduler.Signal(syscall.SIGCONT)
		(&box{s, keeper}).want("cat /dev/shm/mark", "kept")
	})

	for i, service := range []string{"worker", "scheduler"} {
		t.Run("crash of the "+service+" during a create", func(t *testing.T) {
			testenv.NeedFull(t)
			s := s.in(t)
			req := slowSize(t)
			req.DiskMib = new(int32(128 + i))
			var sb *airlockv1.Sandbox
			created := make(chan error)
			go func() {
				var err error
				sb, err = s.persist(req)
				created <- err
			}()
			s.awaitCreating("test=" + t.Name())
			eventually(t, "its VM is starting", func() bool { return len(s.Cgroups().Children()) > 1 })
			s.crash(service)
			check(t, <-created)
			s.own(sb).want("echo made", "made")
			equal(t, "sandboxes made", len(s.list("test="+t.Name())), 1)
		})
	}

	t.Run("delete during a create", func(t *testing.T) {
		s := s.in(t)
		req := slowSize(t)
		req.DiskMib = new(int32(200))
		created := make(chan error)
		go func() { _, err := s.persist(req); created <- err }()
		s.ok("rm", s.awaitCreating("test="+t.Name()))
		wantError(t, <-created, apierr.NoSandbox, "deleted")
		equal(t, "VMs", len(s.Cgroups().Children()), 1)
	})

	t.Run("a VMM that is killed", func(t *testing.T) {
		b := s.in(t).create(&airlockv1.CreateSandboxRequest{})
		must(b.VMM(b.Id))(t).Kill()
		eventually(t, "it shows as failed", func() bool { return must(b.get())(t).State == airlockv1.Sandbox_FAILED })
		contains(t, "reason", must(b.get())(t).Failure.Reason, "SIGKILL")
	})

	t.Run("a create that fails", func(t *testing.T) {
		s := s.in(t)
		for _, state := range must(filepath.Glob(s.Home + "/worker/origins/*/state"))(t) {
			check(t, os.WriteFile(state, []byte("damaged"), 0o444))
		}
		_, err := s.persist(&airlockv1.CreateSandboxRequest{})
		wantError(t, err, apierr.StartFailed, "nothing of it is left")
		equal(t, "sandboxes", len(s.list()), 1)
		equal(t, "VMs", len(s.Cgroups().Children()), 1)
		// The damaged origin was dropped, and the key is free again.
		s.own(must(s.persist(&airlockv1.CreateSandboxRequest{}))(t)).want("echo healed", "healed")
	})

	t.Run("death of the supervisor", func(t *testing.T) {
		s := s.in(t)
		s.Supervisor().Kill()
		check(t, s.Up())
		stillWorks(s)
	})

	s.ok("rm", keeper.Id)
	equal(t, "left after deleting all", fmt.Sprint(s.leftovers()), "[]")

	last := &box{s, must(s.Client.CreateSandbox(s.ctx, &airlockv1.CreateSandboxRequest{}))(t)}
	last.withMind().tell("a", "a")
	vmm := must(s.VMM(last.Id))(t)
	s.Supervisor().Kill()
	s.ok("down")
	<-vmm.Done()
	equal(t, "left after down without a supervisor", fmt.Sprint(s.leftovers()), "[]")
	check(t, s.Up())
	last.tell("b", "ab")
}
