package e2e

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
)

func TestBaseTemplate(t *testing.T) {
	beside(t)
	b := newBox(t)
	equal(t, "state", b.State, airlockv1.Sandbox_RUNNING)
	equal(t, "size", fmt.Sprint(b.Template, b.Cpus, b.MemoryMib, b.DiskMib), "base1 512 8192")
	b.want("id -u; . /etc/os-release; echo $VERSION_ID; nproc", "0\n13\n1")
	b.want(`df --output=size -BG / | tail -n 1 | tr -d ' '`, "8G")
	b.want("python3 -c 'import venv, ensurepip; print(6 * 7)'", "42")
	b.want("git --version >/dev/null && curl --version >/dev/null && test -x /usr/bin/npm && echo ok", "ok")
	if inLab {
		return // The rest only takes time there, and tests nothing of the VMM's.
	}
	b.want("node -p '6 * 7'", "42")
	b.want(`cd /tmp; echo 'int main(void) { return 42; }' >a.c; make -s a; ./a || echo $?`, "42")
	b.want(`cd /tmp; mkdir -p w/demo-1.dist-info; cd w; echo 'x = 42' >demo.py
		printf 'Metadata-Version: 2.1\nName: demo\nVersion: 1\n' >demo-1.dist-info/METADATA
		printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >demo-1.dist-info/WHEEL
		touch demo-1.dist-info/RECORD; python3 -m zipfile -c ../demo-1-py3-none-any.whl *; cd /
		pip install -q /tmp/demo-1-py3-none-any.whl && python3 -c 'import demo; print(demo.x)'`, "42")
}

func TestSandboxesAreApart(t *testing.T) {
	beside(t)
	a, b := newBox(t), newBox(t)
	a.sh("echo mine >/etc/mark; rm /usr/bin/make; sysctl -q kernel.domainname=a.test; sleep 999 >/dev/null 2>&1 &")
	a.want("cat /etc/mark; pgrep -c sleep", "mine\n1")
	b.want("ls /etc/mark /usr/bin/make 2>/dev/null; pgrep -c sleep; sysctl -n kernel.domainname", "/usr/bin/make\n0\n(none)")
}

func TestClonesAreFresh(t *testing.T) {
	s := shared(t)
	check(t, s.FillPool(s.ctx, 4))
	// More at once than the pool holds, so that some hit and some miss.
	sandboxes := make([]*airlockv1.Sandbox, 7)
	var group errgroup.Group
	for i := range sandboxes {
		group.Go(func() (err error) {
			sandboxes[i], err = s.Client.CreateSandbox(s.ctx, &airlockv1.CreateSandboxRequest{Env: map[string]string{"N": fmt.Sprint(i)}})
			return err
		})
	}
	check(t, group.Wait())

	seen, hits := map[string]bool{}, 0
	for i, sb := range sandboxes {
		b := s.own(sb)
		before := time.Now().Unix()
		fields := strings.Fields(b.sh(`echo $EPOCHSECONDS $N $HOSTNAME $(</etc/hostname) $(</etc/machine-id) $SRANDOM$SRANDOM $(</proc/sys/kernel/random/boot_id)`))
		// A guest's clock is set a moment after the host's is read.
		slack := int64(1)
		if inLab {
			slack = 10
		}
		if clock := must(strconv.ParseInt(fields[0], 10, 64))(t); clock < before-slack || clock > time.Now().Unix()+slack {
			t.Errorf("the guest's clock says %d at %d", clock, before)
		}
		equal(t, "variable and hostname", fmt.Sprint(fields[1:4]), fmt.Sprint([]any{i, sb.Id, sb.Id}))
		for _, unique := range append(fields[4:], fmt.Sprint(must(s.VMM(sb.Id))(t).PID())) {
			if seen[unique] {
				t.Errorf("two sandboxes share %s", unique)
			}
			seen[unique] = true
		}
		if sb.PoolHit {
			hits++
		}
	}
	if hits < 4 || hits == len(sandboxes) {
		t.Errorf("%d of %d creates hit a pool of 4", hits, len(sandboxes))
	}
	check(t, s.FillPool(s.ctx, 4))
}

func TestOtherSizes(t *testing.T) {
	onHost(t)
	s := shared(t)
	origins := func() int { return len(must(os.ReadDir(s.Home + "/worker/origins"))(t)) }
	before := origins()
	req := &airlockv1.CreateSandboxRequest{Cpus: new(int32(2)), MemoryMib: new(int32(128)), DiskMib: new(int32(65))}
	var pair [2]*airlockv1.Sandbox
	var group errgroup.Group
	for i := range pair {
		group.Go(func() (err error) { pair[i], err = s.Client.CreateSandbox(s.ctx, req); return err })
	}
	check(t, group.Wait())
	for _, sb := range pair {
		equal(t, "pool hit", sb.PoolHit, false)
		s.own(sb).want("nproc; read _ kb _ </proc/meminfo; echo $((kb < 131072)) $(($(df --output=size -m / | tail -n 1) <= 65))", "2\n1 1")
	}
	equal(t, "new origins", origins()-before, 1)

	size := []string{"--cpus", "2", "--memory", "128M", "--disk", "65M"}
	s.ok(append([]string{"pool", "set", "base", "1"}, size...)...)
	defer s.ok(append([]string{"pool", "set", "base", "0"}, size...)...)
	eventually(t, "the pool is full", func() bool {
		return strings.Contains(strings.Join(strings.Fields(s.ok("pool", "ls")), " "), "base 2 128M 65M 1 1")
	})
	equal(t, "pool hit", s.create(req).PoolHit, true)
	equal(t, "new origins", origins()-before, 1)
}

func TestGuestThatDies(t *testing.T) {
	beside(t)
	for name, c := range map[string]struct{ key, reason, console string }{
		"power off": {"o", "powered off", "reboot: "},
		"panic":     {"c", "kernel panicked", "Kernel panic"},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBox(t)
			if !inLab {
				b.sh(`yes $'\e[31m\377 flood' | head -c 40000 >/dev/console`)
			}
			_, err := b.try(&airlockv1.ExecRequest{Command: "echo " + c.key + " >/proc/sysrq-trigger; sleep 999"})
			wantError(t, err, apierr.SandboxEnded, c.reason)

			var sb *airlockv1.Sandbox
			eventually(t, "it shows as failed", func() bool { sb = must(b.get())(t); return sb.State == airlockv1.Sandbox_FAILED })
			contains(t, "reason", sb.Failure.Reason, c.reason)
			contains(t, "console", sb.Failure.Console, c.console)
			if n := len(sb.Failure.Console); n > 16<<10 {
				t.Errorf("the console takes %d bytes", n)
			}
			if shown := b.ok("get", b.Id); strings.Contains(shown, "\x1b") || !strings.Contains(shown, c.reason) {
				t.Errorf("airlock get printed %.300q", shown)
			}
			_, err = b.try(&airlockv1.ExecRequest{Command: "true"})
			wantError(t, err, apierr.NotRunning, c.reason)
			if _, err := b.VMM(b.Id); err == nil {
				t.Error("its VMM still runs")
			}
		})
	}
}

// The emulator's cmpxchg16b panics a kernel too rarely for a test to wait for.
func TestEmulatedKernelAvoidsCX16(t *testing.T) {
	b := newBox(t)
	equal(t, "the kernel uses cx16", slices.Contains(strings.Fields(b.sh("grep ^flags /proc/cpuinfo")), "cx16"), !b.Emulated && !inLab)
}

func TestWordsOnTheConsoleEndNothing(t *testing.T) {
	beside(t)
	b := newBox(t)
	b.sh("echo 'reboot: System halted' >/dev/console; kill 1; kill -HUP 1; kill -INT 1; sleep 4")
	equal(t, "state", must(b.get())(t).State, airlockv1.Sandbox_RUNNING)
}

func TestDeadline(t *testing.T) {
	b := shared(t).create(&airlockv1.CreateSandboxRequest{Ttl: durationpb.New(time.Hour)})
	b.sh("true")
	equal(t, "deadline after use", must(b.get())(t).ExpireTime.AsTime(), b.ExpireTime.AsTime())
	move := func(ttl *durationpb.Duration) *airlockv1.Sandbox {
		return must(b.Client.UpdateSandbox(b.ctx, &airlockv1.UpdateSandboxRequest{
			Id: b.Id, Sandbox: &airlockv1.Sandbox{Ttl: ttl}, UpdateMask: &fieldmaskpb.FieldMask{Paths: []string{"ttl"}},
		}))(t)
	}
	equal(t, "cleared deadline", move(nil).ExpireTime, nil)
	vmm := must(b.VMM(b.Id))(t)
	move(durationpb.New(time.Second))
	eventually(t, "it is deleted", func() bool { _, err := b.get(); return apierr.NoSandbox.Has(err) })
	<-vmm.Done()
}

func TestIdempotency(t *testing.T) {
	s := shared(t)
	req := &airlockv1.CreateSandboxRequest{Labels: map[string]string{"test": t.Name()}}
	keyed := client.WithIdempotencyKey(s.ctx, t.Name())
	ids := make([]string, 5)
	var group errgroup.Group
	for i := range ids {
		group.Go(func() error {
			sb, err := s.Client.CreateSandbox(keyed, req)
			ids[i] = sb.GetId()
			return err
		})
	}
	check(t, group.Wait())
	equal(t, "ids", strings.Join(ids, ""), strings.Repeat(ids[0], 5))
	equal(t, "sandboxes", len(s.list("test="+t.Name())), 1)
	_, err := s.Client.CreateSandbox(keyed, &airlockv1.CreateSandboxRequest{})
	wantError(t, err, apierr.KeyReused, "another request")

	remove := &airlockv1.DeleteSandboxRequest{Id: ids[0]}
	for range 2 {
		must(s.Client.DeleteSandbox(client.WithIdempotencyKey(s.ctx, t.Name()+"/delete"), remove))(t)
	}
	_, err = s.Client.DeleteSandbox(s.ctx, remove)
	wantError(t, err, apierr.NoSandbox, ids[0])
	_, err = s.Client.CreateSandbox(keyed, req)
	wantError(t, err, apierr.NoSandbox, "since been deleted")
}

func (s *stack) list(labels ...string) (all []*airlockv1.Sandbox) {
	s.t.Helper()
	for sb, err := range s.Client.Sandboxes(s.ctx, &airlockv1.ListSandboxesRequest{Label: labels, PageSize: 2}) {
		check(s.t, err)
		all = append(all, sb)
	}
	return all
}

// slowSize takes a boot, which leaves time to interfere with its create.
func slowSize(t *testing.T) *airlockv1.CreateSandboxRequest {
	return &airlockv1.CreateSandboxRequest{MemoryMib: new(int32(256)), DiskMib: new(int32(128)), Labels: map[string]string{"test": t.Name()}}
}

func (s *stack) awaitCreating(label string) string {
	s.t.Helper()
	var found []*airlockv1.Sandbox
	eventually(s.t, "the sandbox is listed", func() bool { found = s.list(label); return len(found) > 0 })
	equal(s.t, "state", found[0].State, airlockv1.Sandbox_CREATING)
	return found[0].Id
}

func TestCreateOutlivesItsCaller(t *testing.T) {
	s := shared(t)
	req := slowSize(t)
	req.DiskMib = new(int32(129))
	keyed := client.WithIdempotencyKey(s.ctx, t.Name())
	impatient, leave := context.WithCancel(keyed)
	go func() { _, _ = s.Client.CreateSandbox(impatient, req) }()
	id := s.awaitCreating("test=" + t.Name())
	leave()

	b := s.own(must(s.Client.CreateSandbox(keyed, req))(t))
	equal(t, "id", b.Id, id)
	b.want("echo here", "here")
}
