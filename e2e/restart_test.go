package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/testenv"
)

// withBusyBox gives the guest the program at /usr/local/bin/busybox.
func (b *box) withBusyBox() *box {
	b.t.Helper()
	b.ok("cp", filepath.Join(os.Getenv("AIRLOCK_TEST_BIN"), "busybox"), b.Id+":/usr/local/bin/")
	return b
}

const bootID = "cat /proc/sys/kernel/random/boot_id"

// reboots runs a script whose call must be cut by the reboot that it asks for.
func (b *box) reboots(script string) {
	b.t.Helper()
	before := b.sh(bootID)
	_, err := b.try(&airlockv1.ExecRequest{Command: script + "; sleep 999"})
	wantError(b.t, err, apierr.SandboxEnded, "restarted")
	equal(b.t, script+": it has booted again", b.sh(bootID) != before, true)
}

func TestReboot(t *testing.T) {
	h := startHosts(t)
	_, s := shared(t).tenant()
	s.setSecret("API", value, "--host", "api.test")
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--secret", "API", "--env", "A=1")}).withBusyBox()
	b.reboots("echo x >/root/f; touch /run/stale; sync; busybox reboot -f")
	b.want("cat /root/f; hostname; echo $A; ls -A /run | grep stale || true", "x\n"+b.Id+"\n1")
	b.wantCurl(callWithSecret, "200", "https://other.test/", noSuchHost)
	equal(t, "what the host got", h.header("Authorization"), value)
	if inLab {
		return
	}
	// These write the disk themselves.
	b.reboots("echo y >>/root/f; busybox reboot")
	b.reboots("echo z >>/root/f; reboot")
	b.reboots("sync; echo b >/proc/sysrq-trigger")
	b.want("cat /root/f", "x\ny\nz")
	equal(t, "its history", fmt.Sprint(b.history()), "[CREATED RESTARTED RESTARTED RESTARTED RESTARTED]")
}

func TestRestart(t *testing.T) {
	beside(t)
	b := newBox(t)
	b.start(&airlockv1.StartProcessRequest{Command: "trap 'echo in-order >>/root/f; exit' TERM; touch /run/ready; sleep 999 & wait"})
	b.sh("until [ -e /run/ready ]; do sleep .1; done; echo unsynced >/root/f")
	cut := make(chan error)
	go func() {
		_, err := b.try(&airlockv1.ExecRequest{Command: "touch /run/waits; sleep 999"})
		cut <- err
	}()
	b.sh("until [ -e /run/waits ]; do sleep .1; done")
	b.ok("restart", b.Id)
	wantError(t, <-cut, apierr.SandboxEnded, "restarted")
	b.want("cat /root/f", "unsynced\nin-order")

	_, err := b.try(&airlockv1.ExecRequest{Command: "echo off >/root/f; poweroff"})
	wantError(t, err, apierr.SandboxEnded, "powered off")
	b.awaitState(airlockv1.Sandbox_FAILED)
	b.fails([]string{"exec", b.Id, "true"}, "airlock restart "+b.Id)
	b.do("restart", airlockv1.Sandbox_RUNNING)
	b.want("cat /root/f", "off")
}

func TestAFullDiskBoots(t *testing.T) {
	beside(t)
	b := shared(t).create(&airlockv1.CreateSandboxRequest{DiskMib: new(int32(64)), Env: map[string]string{"A": "1"}})
	b.sh("mkdir /full; cd /full; seq 9000 | xargs touch; cat /dev/zero >1; sync; cat /dev/zero >>1; true")
	b.want("df --output=iavail / | tail -n 1 | tr -d ' '", "0")
	b.ok("restart", b.Id)
	b.want("echo $A; cat /etc/resolv.conf | cut -d' ' -f1; rm -r /full; echo room >/f; cat /f", "1\nnameserver\nroom")
}

func TestAutoRestart(t *testing.T) {
	beside(t)
	b := shared(t).create(&airlockv1.CreateSandboxRequest{AutoRestart: true})
	b.sh("echo kept >/root/f; sync")
	must(b.VMM(b.Id))(t).Kill()
	eventually(t, "it has restarted", func() bool { return fmt.Sprint(b.history()) == "[CREATED FAILED RESTARTED]" })
	b.want("cat /root/f", "kept")
}

func TestAPausedGuestsSnapshotBootsWithItsWrites(t *testing.T) {
	beside(t)
	b := shared(t).create(&airlockv1.CreateSandboxRequest{})
	b.sh("echo unsynced >/root/f")
	b.pause()
	snapshot := b.snapshot().Id
	b.fails([]string{"create", "--from", snapshot, "--disk", "9G"}, "--boot-from-disk")
	b.fails([]string{"create", "--from", snapshot, "--boot-from-disk", "--disk", "1G"}, "can only grow")
	larger := b.own(&airlockv1.Sandbox{Id: b.ok("create", "--from", snapshot, "--boot-from-disk", "--disk", "20G", "--cpus", "2")})
	larger.want("cat /root/f; nproc; "+diskGiB, "unsynced\n2\n20")
}

// A host that goes down takes every process with it.
func TestDisksOutliveTheirHost(t *testing.T) {
	beside(t)
	s := private(t, "AIRLOCK_LISTEN="+testenv.FreeAddress())
	check(t, s.FillPool(s.ctx, 0))
	b := s.create(&airlockv1.CreateSandboxRequest{})
	b.sh("echo kept >/root/f; sync")
	doomed := []*confine.Process{s.Supervisor(), must(s.Service("worker"))(t), must(s.ViewServer())(t), must(s.VMM(b.Id))(t)}
	for _, p := range doomed {
		p.Kill()
	}
	// As if the host had gone down before it wrote the last change of the record.
	records := must(filepath.Glob(s.MachinesDir() + "/*/machine.json"))(t)
	equal(t, "the records", len(records), 1)
	check(t, errors.Join(os.Remove(records[0]), os.WriteFile(records[0], nil, 0o600)))
	check(t, s.Up())
	b.awaitState(airlockv1.Sandbox_FAILED)
	s.ok("down")
	<-s.Supervisor().Done()
	check(t, s.Up())
	s.ok("restart", b.Id)
	b.want("cat /root/f; echo again >>/root/f; sync", "kept")

	// From the store, with nothing of it left on the worker.
	must(s.VMM(b.Id))(t).Kill()
	b.awaitState(airlockv1.Sandbox_FAILED)
	s.ok("worker", "drain", "local")
	equal(t, "left after a drain", fmt.Sprint(s.leftovers()), "[]")
	s.ok("worker", "undrain", "local")
	check(t, s.DropCaches())
	s.ok("restart", b.Id)
	b.want("cat /root/f", "kept\nagain")
}

// diskGiB prints the size of the root, to the GiB above.
const diskGiB = "df -BG --output=size / | tail -n 1 | tr -dc 0-9"

func TestResize(t *testing.T) {
	beside(t)
	_, s := shared(t).tenant("--cpus", "2")
	b := s.create(&airlockv1.CreateSandboxRequest{}).withMind()
	b.tell("a", "a")
	before := b.snapshot().Id
	s.ok("resize", b.Id, "--disk", "12G")
	b.tell("b", "ab")
	// It reaches past the old end.
	b.want("fallocate -l 11G /fill; echo last >>/fill; echo far >/root/far; sync; "+diskGiB, "12")
	b.suspend()
	b.want("echo 3 >/proc/sys/vm/drop_caches; tail -c 5 /fill; rm /fill", "last")

	s.fails([]string{"resize", b.Id, "--disk", "10G"}, "can only grow")
	s.fails([]string{"resize", b.Id, "--memory", "1G", "--disk", "13G"}, "--restart")
	s.fails([]string{"resize", b.Id, "--cpus", "3", "--restart"}, "quota")
	s.fails([]string{"resize", b.Id, "--memory", "200G", "--restart"}, "large enough")
	sb := must(b.get())(t)
	equal(t, "its size after the refusals", fmt.Sprint(sb.Cpus, sb.MemoryMib, sb.DiskMib), "1 512 12288")
	b.tell("c", "abc")

	s.ok("rollback", b.Id, before)
	b.tell("d", "ad")
	b.want(diskGiB, "12")

	s.ok("resize", b.Id, "--cpus", "2", "--memory", "768M", "--restart")
	b.want("cat /root/heard; echo; nproc; awk '/MemTotal/ {print ($2 > 600000)}' /proc/meminfo", "ad\n2\n1")
	s.fails([]string{"rollback", b.Id, before}, "--boot-from-disk")
}

func TestStartCommandRunsAtEveryBoot(t *testing.T) {
	h := startHosts(t)
	_, s := shared(t).tenant()
	dir := files(t, "Dockerfile", "FROM base\nEXPOSE 8000\nENTRYPOINT [\"sh\", \"-c\"]\n"+
		`CMD ["curl -s https://start.test/ >>/fetched; echo . >>/fetched; exec python3 -m http.server"]`)
	s.build("web", "--dockerfile", dir, "--start-entrypoint", "--allow", "start.test", "--ready-timeout", "10m")
	h.received("GET start.test/")
	b := s.of("web")
	b.want("curl -s localhost:8000/../fetched -o /dev/null; cat /fetched", "hello from start.test.")
	b.suspend()
	s.ok("resume", b.Id, "--boot-from-disk")
	// The build's rules are not the sandbox's.
	b.want("curl -s localhost:8000 -o /dev/null && cat /fetched", "hello from start.test.\n.")
	h.received()

	b.sh("ln -s /bin/false /usr/local/bin/python3")
	r := s.cli("restart", b.Id)
	equal(t, "the status of a restart whose start command fails", r.status, 0)
	contains(t, "its warning", r.stderr, "the start command exited with 1")
	b.want("echo mendable", "mendable")
}
