package vmmtest

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/vmm"
)

func (s *suite) pagingOut(t *testing.T) {
	m := must(s.host.Restore(bounded(t), s.hw, s.origin, false))(t)
	t.Cleanup(func() { check(t, m.Destroy()) })
	check(t, m.Keep("paged"))
	const sums = "md5sum /dev/shm/kept /root/kept"
	expected := sh(t, m, "head -c 48M /dev/zero >/dev/shm/big; "+fill+"/dev/shm/kept; cp /dev/shm/kept /root; "+sums)
	if err := m.PageOut(bounded(t)); !errors.Is(err, vmm.ErrNotPaused) {
		t.Errorf("paging out a running VM: got %v, want ErrNotPaused", err)
	}

	// A call that is open lasts through it.
	sh(t, m, "mkfifo /dev/shm/go /dev/shm/waiting")
	answer := make(chan string, 1)
	go func() {
		out, err := m.Exec(bounded(t), &airlockv1.ExecRequest{Command: "echo >/dev/shm/waiting; cat /dev/shm/go"})
		if err != nil {
			out = err.Error()
		}
		answer <- out
	}()
	sh(t, m, "cat /dev/shm/waiting")
	check(t, m.Pause(bounded(t)))
	before := must(m.Usage())(t)
	check(t, m.PageOut(bounded(t)))
	after := must(m.Usage())(t)
	t.Logf("the VMM had %d MiB, then %d", before.MemoryBytes>>20, after.MemoryBytes>>20)
	if before.MemoryBytes-after.MemoryBytes < 48<<20 || after.CPU < before.CPU {
		t.Errorf("its usage went from %+v to %+v", before, after)
	}
	unrun := t.TempDir()
	save(t, m, unrun)
	want(t, m, "echo through >/dev/shm/go; "+sums, expected)
	if got := <-answer; got != "through\n" {
		t.Errorf("the open call gave %q", got)
	}
	s.wantOfClone(t, unrun, sums, expected)

	// No new VMM starts, and then the host's process ends.
	expected = sh(t, m, fill+"/dev/shm/kept; "+sums)
	s.host.HardwareOf = func(string) (machine.Hardware, error) {
		return machine.Hardware{Root: "/missing", Modules: "/missing"}, nil
	}
	check(t, m.Pause(bounded(t)))
	if m.PageOut(bounded(t)) == nil || m.Resume(bounded(t)) == nil || m.Ended() {
		t.Fatal("want two errors and a machine that lives on, where no VMM can start")
	}
	between := t.TempDir()
	must(m.Save(bounded(t), between))(t)
	m = s.adoptAnew(t, m, true)
	want(t, m, dropCaches+sums, expected)
	s.wantOfClone(t, between, sums, expected)

	// It moves from an earlier process's view server to ours.
	m = s.adoptAnew(t, m, false)
	sh(t, m, "echo late >/root/late; sync")
	check(t, m.Pause(bounded(t)))
	check(t, m.PageOut(bounded(t)))
	check(t, m.Resume(bounded(t)))
	want(t, m, dropCaches+"cat /root/late; "+sums, "late\n"+expected)

	// Its layers do not pile up.
	space := snapshot.Private(nil, "store", "key", make([]byte, 32))
	m.OfferKeys(func(context.Context) (*snapshot.Space, error) { return space, nil })
	for i := range 3 {
		sh(t, m, fmt.Sprint("echo ", i, " >>/dev/shm/rounds"))
		check(t, m.Pause(bounded(t)))
		check(t, m.PageOut(bounded(t)))
		check(t, m.Resume(bounded(t)))
	}
	depth := func() int { return s.host.Layers().Depth(filepath.Join(m.Spec().Dir, machine.MemoryPin)) }
	for ctx := bounded(t); depth() > 4; {
		if !daemon.Sleep(ctx, 100*time.Millisecond) {
			t.Fatalf("its memory has %d layers", depth())
		}
	}
	want(t, m, "cat /dev/shm/rounds; "+sums, "0\n1\n2\n"+expected)
}

// adoptAnew opens the host again, and resumes the one machine that was kept.
func (s *suite) adoptAnew(t *testing.T, m *machine.Machine, newNetwork bool) *machine.Machine {
	t.Helper()
	m.Release()
	check(t, s.host.Close())
	s.openHost(t)
	found := must(s.host.Recover())(t)
	if len(found) != 1 || found[0].Machine == nil || found[0].NewNetwork != newNetwork {
		t.Fatalf("recovered %+v, want one machine, with NewNetwork %v", found, newNetwork)
	}
	check(t, found[0].Machine.Resume(bounded(t)))
	return found[0].Machine
}

func (s *suite) wantOfClone(t *testing.T, saved, script, output string) {
	t.Helper()
	clone := s.restore(t, saved)
	want(t, clone, script, output)
	check(t, clone.Destroy())
}

// outgrowing has no worker and no scheduler, so only the host's own guard can make room.
func (s *suite) outgrowing(t *testing.T) {
	const guests, grownMiB = 3, 48
	var all []*machine.Machine
	for range guests {
		m := s.restore(t, s.origin)
		check(t, m.Keep("growing"))
		sh(t, m, "head -c 1M /dev/urandom >/root/seed")
		all = append(all, m)
	}
	limit := s.host.PrivateBytes() + 2*grownMiB<<20
	guarding, stop := context.WithCancel(t.Context())
	var guard sync.WaitGroup
	defer guard.Wait()
	defer stop()
	guard.Go(func() { s.host.GuardMemory(guarding, limit) })

	data := fmt.Sprintf("cat $(yes /root/seed | head -n %d)", grownMiB)
	var growing errgroup.Group
	for _, m := range all {
		growing.Go(func() error {
			_, err := m.Exec(bounded(t), &airlockv1.ExecRequest{Command: data + " >/dev/shm/data"})
			return err
		})
	}
	check(t, growing.Wait())
	for _, m := range all {
		sh(t, m, data+" | cmp - /dev/shm/data")
	}
	if held := s.host.PrivateBytes(); held > limit {
		t.Errorf("the guests hold %d MiB, and the limit is %d", held>>20, limit>>20)
	}

	// One that is nobody's yet cannot be paged out, and must not keep the others standing still.
	for _, m := range all[1:] {
		check(t, m.Destroy())
	}
	// It may outgrow the limit as it boots.
	starting, err := s.host.Boot(bounded(t), s.kit.Hardware(1, 512, 128), must(s.kit.Boot(t.TempDir()))(t))
	if err == nil {
		_, _ = starting.Try(bounded(t), &airlockv1.ExecRequest{Command: "tail /dev/zero"}) // Its end is the point.
		err = errors.Join(starting.Fault(), starting.Destroy())
	}
	if !apierr.NoCapacity.Has(err) {
		t.Errorf("the VM that was starting ended with %v", err)
	}
	want(t, all[0], "echo runs", "runs")
}
