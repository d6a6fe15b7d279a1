package e2e

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/testenv"
)

func TestFaultsOfSnapshots(t *testing.T) {
	// The worker has a disk of its own, which can be filled.
	home := t.TempDir()
	disk := filepath.Join(home, "worker")
	check(t, errors.Join(os.WriteFile(home+"/airlock-home.json", []byte(`{"format": 1}`), 0o644), os.Mkdir(disk, 0o700)))
	check(t, syscall.Mount("tmpfs", disk, "tmpfs", 0, "size=5g"))
	t.Cleanup(func() { check(t, syscall.Unmount(disk, syscall.MNT_DETACH)) })
	s := unstarted(t, home, mocks.Settings...)
	check(t, s.Up())
	check(t, s.FillPool(s.ctx, 0))
	b := s.create(&airlockv1.CreateSandboxRequest{}).withMind()
	words := ""
	goesOn := func(b *box, word string) {
		b.t.Helper()
		words += word
		b.tell(word, words)
	}
	store := s.Home + "/objects"

	t.Run("the store is down", func(t *testing.T) {
		b := b.in(t)
		goesOn(b, "a")
		check(t, os.Rename(store, store+".away"))
		wantError(t, b.trySuspend(), apierr.StoreFailed, "object store")
		equal(t, "after a failed suspend", b.state(), airlockv1.Sandbox_RUNNING)
		contains(t, "get", b.ok("get", b.Id), "problem:")
		goesOn(b, "b")
		contains(t, "a snapshot", b.cli("snapshot", "create", b.Id, "--name", "retried").stderr, "object store")
		b.pause()
		wantError(t, b.trySuspend(), apierr.StoreFailed, "object store")
		equal(t, "after a failed suspend", b.state(), airlockv1.Sandbox_PAUSED)
		check(t, os.Rename(store+".away", store))

		// The failures spoil nothing, and leave name and key free.
		b.ok("snapshot", "create", b.Id, "--name", "retried")
		check(t, b.trySuspend())
		check(t, b.DropCaches())
		goesOn(b, "c")
		b.from("retried").tell("x", "abx")
	})

	t.Run("a disk is full", func(t *testing.T) {
		b := b.in(t)
		chunks := must(filepath.Glob(store + "/*/key-*"))(t)[0]
		check(t, syscall.Mount("tmpfs", chunks, "tmpfs", 0, "size=64k"))
		err := b.trySuspend()
		check(t, syscall.Unmount(chunks, syscall.MNT_DETACH))
		wantError(t, err, apierr.StoreFailed, "no space")
		goesOn(b, "d")

		b.pause()
		check(t, b.DropCaches())
		var st syscall.Statfs_t
		check(t, syscall.Statfs(disk, &st))
		check(t, syscall.Mount("", disk, "", syscall.MS_REMOUNT, fmt.Sprint("nr_blocks=", st.Blocks-st.Bfree+64)))
		err = b.trySuspend()
		check(t, syscall.Mount("", disk, "", syscall.MS_REMOUNT, "size=5g"))
		wantError(t, err, apierr.DiskFull, "free space")
		equal(t, "after a failed suspend", b.state(), airlockv1.Sandbox_PAUSED)
		goesOn(b, "D")

		// New work is refused, and a write waits rather than fails.
		check(t, b.DropCaches())
		check(t, syscall.Statfs(disk, &st))
		check(t, syscall.Mount("", disk, "", syscall.MS_REMOUNT, fmt.Sprint("nr_blocks=", st.Blocks-st.Bfree+64)))
		const write = "head -c 8M /dev/urandom | tee /root/big | cksum >/dev/shm/sum; sync; " +
			"echo 1 >/proc/sys/vm/drop_caches; cksum </root/big | cmp - /dev/shm/sum && echo whole"
		got := b.stalls(write, "disk is full", func() {
			eventually(t, "the worker is unfit", func() bool { return strings.Contains(b.ok("worker", "ls"), "nearly full") })
			contains(t, "create", b.cli("create").stderr, "nearly full")
			check(t, syscall.Mount("", disk, "", syscall.MS_REMOUNT, "size=5g"))
		})
		equal(t, "once there is room", got, "whole")
	})

	t.Run("a chunk is damaged or missing", func(t *testing.T) {
		b := b.in(t)
		for _, harm := range []func(string) error{os.Remove, flipAByte} {
			old := b.chunksOf("key-*", "memory")
			b.suspend()
			snapshot := b.snapshot()
			// The guest cannot run without the memory that it has just been using.
			whole := map[string][]byte{}
			for _, chunk := range b.chunksOf("key-*", "memory") {
				if !slices.Contains(old, chunk) {
					whole[chunk] = must(os.ReadFile(chunk))(t)
					check(t, harm(chunk))
				}
			}
			namesOne := func(what, message string) {
				t.Helper()
				named := regexp.MustCompile(`chunks/[0-9a-f]{64}`).FindString(message)
				if named == "" || !strings.Contains(fmt.Sprint(slices.Collect(maps.Keys(whole))), named) {
					t.Errorf("%s: %q names no harmed chunk", what, message)
				}
			}
			check(t, b.DropCaches())
			_, err := b.try(&airlockv1.ExecRequest{Command: "true"})
			wantError(t, err, apierr.Damaged, "backup")
			namesOne("wake", err.Error())
			equal(t, "after a failed wake", b.state(), airlockv1.Sandbox_SUSPENDED)
			namesOne("create", b.cli("create", "--from", snapshot.Id).stderr)
			other := b.from("retried")
			namesOne("rollback", b.cli("rollback", other.Id, snapshot.Id).stderr)
			other.tell("y", "aby")
			b.ok("rm", other.Id)

			for chunk, content := range whole {
				check(t, os.WriteFile(chunk, content, 0o444))
			}
			goesOn(b, "e")
		}
	})

	t.Run("a failure that takes long to show", func(t *testing.T) {
		testenv.NeedFull(t)
		b := b.in(t)
		check(t, b.DropCaches())
		broker := must(b.Service("broker"))(t)
		broker.Signal(syscall.SIGSTOP)
		defer broker.Signal(syscall.SIGCONT)
		wantError(t, errorOf(b.http("POST", b.path("/rollback"), `{"snapshot": "retried"}`)), apierr.Unavailable, "no key")
		goesOn(b, "s")
	})

	t.Run("a pause outlasts its worker", func(t *testing.T) {
		b := b.in(t)
		b.pause()
		b.crash("worker")
		b.snapshot()
		equal(t, "state", b.state(), airlockv1.Sandbox_PAUSED)
		goesOn(b, "f")
	})

	t.Run("down when the store is too", func(t *testing.T) {
		b := b.in(t)
		vmm := must(b.VMM(b.Id))(t)
		check(t, os.Rename(store, store+".away"))
		r := b.cli("down")
		check(t, os.Rename(store+".away", store))
		equal(t, "status", r.status, 125)
		contains(t, "down", r.stderr, "1 sandboxes were not suspended")
		b.ok("down")
		<-vmm.Done()
	})

	t.Run("another CPU", func(t *testing.T) {
		b := b.in(t)
		cpuinfo := filepath.Join(t.TempDir(), "cpuinfo")
		other := regexp.MustCompile(`(?m)^model\s*:.*$`).ReplaceAll(must(os.ReadFile("/proc/cpuinfo"))(t), []byte("model : 9999"))
		check(t, os.WriteFile(cpuinfo, other, 0o444))
		up := b.Command(b.ctx, "up", "--detach")
		cmd := exec.CommandContext(b.ctx, "unshare", append([]string{"-m", "sh", "-c", `mount --bind "$0" /proc/cpuinfo && exec "$@"`, cpuinfo}, up.Args...)...)
		cmd.Env = up.Env
		equal(t, "up", finish(t, cmd).status, 0)
		check(t, b.Connect())

		_, err := b.try(&airlockv1.ExecRequest{Command: "true"})
		wantError(t, err, apierr.Incompatible, "model 9999")
		contains(t, "resume", b.cli("resume", b.Id).stderr, "--boot-from-disk")
		b.ok("resume", b.Id, "--boot-from-disk")
		b.want("hostname; cat /root/heard; pgrep -f 'read -r [w]ord' || :", b.Id+"\n"+words)
		b.sh("echo again >/dev/shm/mark")
		b.suspend()
		check(t, b.DropCaches())
		b.want("cat /dev/shm/mark /root/heard", "again\n"+words)
	})
}

// errorOf reads an HTTP error, which unlike the Go client's has not been retried.
func errorOf(a answer) error {
	if a.status == http.StatusOK {
		return nil
	}
	reason := regexp.MustCompile(`"reason": ?"(\w+)"`).FindStringSubmatch(a.body)
	return apierr.FromProblem(&airlockv1.Problem{Reason: reason[1], Message: a.body})
}
