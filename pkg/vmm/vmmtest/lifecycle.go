package vmmtest

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/cgroup"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/vmm"
)

func (s *suite) bootAndSave(t *testing.T) {
	host := s.host
	// The VM must outlive the context of its start.
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	m, err := host.Boot(ctx, s.hw, must(s.kit.Boot(s.dir))(t))
	cancel()
	check(t, err)
	defer func() { check(t, m.Destroy()) }()
	check(t, m.Configure(bounded(t), machine.Identity{Hostname: "origin"}))
	want(t, m, "echo $EUID $HOSTNAME; nproc; echo saved >/root/origin", "0 origin\n1")

	if _, err := m.Save(t.Context(), t.TempDir()); !errors.Is(err, vmm.ErrNotPaused) {
		t.Errorf("saving a running VM: got %v, want ErrNotPaused", err)
	}
	s.origin = filepath.Join(s.dir, "origin")
	save(t, m, s.origin)
	want(t, m, "cat /root/origin", "saved")
}

func (s *suite) pauseAndResume(t *testing.T) {
	m := s.restore(t, s.origin)
	for range 2 {
		check(t, m.VM().Pause(bounded(t)))
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	if m.AwaitAgent(ctx) == nil {
		t.Error("a paused guest answered")
	}
	for range 2 {
		check(t, m.VM().Resume(bounded(t)))
	}
	want(t, m, "cat /root/origin", "saved")
}

func (s *suite) adoption(t *testing.T) {
	first, dir := s.host, s.hostDir
	start := func(owner string) *machine.Machine {
		m := must(first.Restore(bounded(t), s.hw, s.origin, false))(t)
		if owner != "" {
			check(t, m.Keep(owner))
		}
		return m
	}
	kept, ended, stray := start("kept"), start("ended"), start("")
	sh(t, kept, "echo before >/dev/shm/mark")
	ended.VM().Kill()
	for _, m := range []*machine.Machine{kept, ended, stray} {
		m.Release()
	}
	check(t, first.Close())

	s.openHost(t)
	found := map[string]*machine.Machine{}
	for _, r := range must(s.host.Recover())(t) {
		found[string(r.Owner)] = r.Machine
		if (r.Disk == nil) == (r.Machine == nil) {
			t.Fatalf("%s has the machine %v and the disk %v, want one of them", r.Owner, r.Machine, r.Disk)
		}
		if r.Disk != nil {
			check(t, r.Disk.Remove())
		}
	}
	m := found[`"kept"`]
	if gone, listed := found[`"ended"`]; len(found) != 2 || m == nil || !listed || gone != nil {
		t.Fatalf("recovered %v, want one live and one ended machine", found)
	}
	awaitEnd(t, stray)
	sh(t, m, "echo adopted >/root/mark; sync")
	want(t, m, "cat /dev/shm/mark", "before")
	saved := t.TempDir()
	save(t, m, saved)
	check(t, m.Destroy())
	wantNothingLeft(t, dir)
	want(t, s.restore(t, saved), dropCaches+"cat /dev/shm/mark /root/mark", "before\nadopted")
}

func (s *suite) endings(t *testing.T) {
	for name, c := range map[string]struct{ script, reason string }{
		"power off": {"echo o >/proc/sysrq-trigger", "powered off"},
		"panic":     {"echo c >/proc/sysrq-trigger", "kernel panicked: sysrq triggered crash"},
	} {
		t.Run(name, func(t *testing.T) {
			m := s.restore(t, s.origin)
			_, _ = m.Exec(bounded(t), &airlockv1.ExecRequest{Command: c.script}) // It may never answer.
			awaitEnd(t, m)
			if !strings.Contains(m.Reason(), c.reason) {
				t.Errorf("reason %q, want %q; console:\n%s", m.Reason(), c.reason, m.Console())
			}
		})
	}
	t.Run("kill", func(t *testing.T) {
		m := s.restore(t, s.origin)
		m.VM().Kill()
		m.VM().Kill()
		awaitEnd(t, m)
		if !strings.Contains(m.Reason(), "SIGKILL") {
			t.Errorf("reason %q does not name the signal", m.Reason())
		}
		if m.VM().Pause(bounded(t)) == nil {
			t.Error("a killed VM was paused")
		}
		check(t, m.Destroy())
	})
}

func (s *suite) failedStart(t *testing.T) {
	host, dir := s.host, s.hostDir
	damaged := t.TempDir()
	for _, name := range []string{machine.MemoryPin, machine.DiskPin} {
		check(t, os.Link(filepath.Join(s.origin, name), filepath.Join(damaged, name)))
	}
	garbage := filepath.Join(damaged, "state")
	check(t, os.WriteFile(garbage, []byte("neither a kernel nor a state"), 0o444))
	kernel := must(s.kit.Boot(t.TempDir()))(t)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()

	for name, start := range map[string]func() (*machine.Machine, error){
		"damaged state":  func() (*machine.Machine, error) { return host.Restore(bounded(t), s.hw, damaged, false) },
		"missing origin": func() (*machine.Machine, error) { return host.Restore(bounded(t), s.hw, t.TempDir(), false) },
		"cancelled":      func() (*machine.Machine, error) { return host.Restore(cancelled, s.hw, s.origin, false) },
		"bad kernel": func() (*machine.Machine, error) {
			return host.Boot(bounded(t), s.hw, vmm.Kernel{Path: garbage, Initrd: kernel.Initrd})
		},
		"missing disk": func() (*machine.Machine, error) {
			hw := s.hw
			hw.Root += ".missing"
			return host.Boot(bounded(t), hw, kernel)
		},
	} {
		_, err := start()
		if err == nil || errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("%s: got %v, want a prompt failure", name, err)
		}
		wantNothingLeft(t, dir)
	}
}

// wantNothingLeft needs no look at processes or namespaces: a cgroup can only go
// once its processes have, and those held the namespaces.
func wantNothingLeft(t *testing.T, dir string) {
	t.Helper()
	for _, e := range must(os.ReadDir(dir))(t) {
		if e.Name() != "lock" {
			t.Errorf("%s is left", e.Name())
		}
	}
	if left := must(cgroup.Top(machine.CgroupName(dir)))(t).Children(); len(left) > 0 {
		t.Errorf("the cgroups %v are left", left)
	}
}
