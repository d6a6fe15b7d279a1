package e2e

import (
	"bytes"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/johannesboyne/gofakes3"
	"github.com/johannesboyne/gofakes3/backend/s3mem"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
)

// dropCaches leaves the worker nothing of any snapshot.
func (s *stack) dropCaches() {
	for _, entry := range must(filepath.Glob(s.Home + "/worker/cache/*/*"))(s.t) {
		check(s.t, os.RemoveAll(entry))
	}
}

func filesUnder(dir string) (paths []string) {
	_ = filepath.WalkDir(dir, func(path string, d fs.DirEntry, err error) error {
		if err == nil && d.Type().IsRegular() {
			paths = append(paths, path)
		}
		return nil
	})
	return paths
}

func (b *box) trySuspend() error {
	_, err := b.Client.SuspendSandbox(client.WithIdempotencyKey(b.ctx, b.t.Name()), &airlockv1.SuspendSandboxRequest{Id: b.Id})
	return err
}

func TestStorageFollowsWhatChanged(t *testing.T) {
	s := private(t, "AIRLOCK_BLOB_GRACE=1s", "AIRLOCK_WORKER_CACHE=1M")
	check(t, s.FillPool(s.ctx, 0))
	b := s.create(&airlockv1.CreateSandboxRequest{}).withMind()
	if idle := b.snapshot(); idle.AddedBytes > 4<<20 {
		t.Errorf("an idle guest stored %d bytes", idle.AddedBytes)
	}
	const data = 16 << 20
	marker := "marker" + strings.Repeat(b.Id, 2)
	b.tell(marker, marker)
	sum := b.sh(fmt.Sprint("head -c ", data, " /dev/urandom >/root/data; sync; echo 1 >/proc/sys/vm/drop_caches; cksum /root/data"))
	first, second := b.snapshot(), b.snapshot()
	if first.AddedBytes < data || second.AddedBytes > data/2 || second.SizeBytes < data {
		t.Errorf("the first snapshot added %d bytes, and the second %d of its %d", first.AddedBytes, second.AddedBytes, second.SizeBytes)
	}
	for _, path := range filesUnder(s.Home + "/objects") {
		if !strings.Contains(path, "/disks/") && bytes.Contains(must(os.ReadFile(path))(t), []byte(marker)) {
			t.Errorf("%s is not encrypted", path)
		}
	}
	eventually(t, "the cache is within its limit", func() bool { return len(filesUnder(s.Home+"/worker/cache")) == 0 })

	// What it shares with those that go is kept.
	s.ok("secret", "rotate-master-key")
	before := len(filesUnder(s.Home + "/objects"))
	s.ok("rm", b.Id)
	s.ok("snapshot", "rm", b.snapshots()[0].Id, first.Id)
	eventually(t, "garbage has gone", func() bool {
		all := filesUnder(s.Home + "/objects")
		return len(all) < before && !strings.Contains(fmt.Sprint(all), "/trash/")
	})
	heir := s.from(second.Id)
	heir.want("cksum /root/data", sum)
	s.ok("snapshot", "rm", second.Id)
	eventually(t, "the store is empty, origins and all", func() bool { return len(filesUnder(s.Home+"/objects")) == 1 })
	heir.suspend()
	heir.want("cksum /root/data", sum)
}

func TestFaultsOfSnapshots(t *testing.T) {
	s := private(t)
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
		b.dropCaches()
		goesOn(b, "c")
		b.from("retried").tell("x", "abx")
	})

	t.Run("a disk is full", func(t *testing.T) {
		b := b.in(t)
		for dir, kind := range map[string]apierr.Kind{
			must(filepath.Glob(s.Home + "/worker/cache/*"))(t)[0]: apierr.DiskFull,
			must(filepath.Glob(store + "/*/key-*"))(t)[0]:         apierr.StoreFailed,
		} {
			check(t, syscall.Mount("tmpfs", dir, "tmpfs", 0, "size=64k"))
			err := b.trySuspend()
			check(t, syscall.Unmount(dir, syscall.MNT_DETACH))
			wantError(t, err, kind, "space")
			equal(t, "after a failed suspend", b.state(), airlockv1.Sandbox_RUNNING)
			goesOn(b, "d")
		}
	})

	t.Run("a chunk is damaged or missing", func(t *testing.T) {
		b := b.in(t)
		for _, harm := range []func(string) error{
			os.Remove,
			func(path string) error {
				data := must(os.ReadFile(path))(t)
				data[len(data)/2] ^= 1
				return os.WriteFile(path, data, 0o444)
			},
		} {
			old := fmt.Sprint(filesUnder(store))
			b.suspend()
			snapshot := b.snapshot()
			var chunk string
			for _, path := range filesUnder(store) {
				if strings.Contains(path, "/chunks/") && !strings.Contains(old, path) {
					chunk = path
				}
			}
			whole := must(os.ReadFile(chunk))(t)
			check(t, harm(chunk))
			b.dropCaches()
			_, err := b.try(&airlockv1.ExecRequest{Command: "true"})
			wantError(t, err, apierr.Damaged, filepath.Base(chunk))
			equal(t, "after a failed wake", b.state(), airlockv1.Sandbox_SUSPENDED)
			contains(t, "create", b.cli("create", "--from", snapshot.Id).stderr, filepath.Base(chunk))
			other := b.from("retried")
			contains(t, "rollback", b.cli("rollback", other.Id, snapshot.Id).stderr, filepath.Base(chunk))
			other.tell("y", "aby")
			b.ok("rm", other.Id)

			check(t, os.WriteFile(chunk, whole, 0o444))
			goesOn(b, "e")
		}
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
		b.dropCaches()
		b.want("cat /dev/shm/mark /root/heard", "again\n"+words)
	})
}

func TestS3(t *testing.T) {
	if inLab {
		t.Skip("the template's image would take the lab too long to upload")
	}
	backend := s3mem.New()
	check(t, backend.CreateBucket("sandboxes"))
	api := gofakes3.New(backend).Server()
	var onUpload atomic.Pointer[func()]
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if hook := onUpload.Load(); hook != nil && r.Method == http.MethodPut {
			(*hook)()
		}
		api.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	s := private(t, "AIRLOCK_BLOB_URL=s3://sandboxes/some/prefix?endpoint="+server.URL,
		"AWS_ACCESS_KEY_ID=test", "AWS_SECRET_ACCESS_KEY=test", "AWS_EC2_METADATA_DISABLED=true")
	check(t, s.FillPool(s.ctx, 0))
	b := s.create(&airlockv1.CreateSandboxRequest{}).withMind()

	// during holds the uploads of an action back, and does something meanwhile.
	during := func(action func() error, meanwhile func()) error {
		reached, release, done := make(chan struct{}), make(chan struct{}), make(chan error)
		note := sync.OnceFunc(func() { close(reached) })
		onUpload.Store(new(func() { note(); <-release }))
		go func() { done <- action() }()
		select {
		case <-reached:
		case err := <-done:
			t.Fatalf("nothing was uploaded: %v", err)
		}
		func() {
			defer close(release)
			meanwhile()
		}()
		return <-done
	}
	check(t, during(func() error {
		_, err := s.Client.CreateSnapshot(s.ctx, &airlockv1.CreateSnapshotRequest{SandboxId: b.Id, Name: "empty"})
		return err
	}, func() {
		b.tell("a", "a") // The source does not wait for the upload.
		equal(t, "the snapshot", b.snapshots()[0].State, airlockv1.Snapshot_CREATING)
	}))

	words := "a"
	for _, service := range []string{"worker", "scheduler"} {
		check(t, during(func() error {
			_, err := s.Client.SuspendSandbox(s.ctx, &airlockv1.SuspendSandboxRequest{Id: b.Id})
			return err
		}, func() {
			equal(t, "state", b.state(), airlockv1.Sandbox_SUSPENDING)
			s.crash(service)
		}))
		equal(t, "left after a suspend that the "+service+" died in", fmt.Sprint(b.state(), s.leftovers()), "SUSPENDED []")
		words += "b"
		b.tell("b", words)
	}

	// A worker that stays away leaves the sandbox as it was.
	worker := must(s.Service("worker"))(t)
	wantError(t, during(func() error {
		return errorOf(b.http("POST", b.path("/suspend"), ""))
	}, func() { worker.Signal(syscall.SIGSTOP) }), apierr.Unavailable, "did not answer")
	equal(t, "state", b.state(), airlockv1.Sandbox_RUNNING)
	worker.Kill()
	eventually(t, "its worker is back", func() bool { _, err := b.try(&airlockv1.ExecRequest{Command: "true"}); return err == nil })
	b.tell("c", words+"c")

	s.ok("down")
	check(t, os.RemoveAll(s.Home+"/worker"))
	check(t, s.Up())
	b.tell("d", words+"cd")
	s.from("empty").tell("x", "x")
	equal(t, "a local store", len(filesUnder(s.Home+"/objects")), 0)
}

// errorOf reads an HTTP error, which unlike the Go client's has not been retried.
func errorOf(a answer) error {
	if a.status == http.StatusOK {
		return nil
	}
	reason := regexp.MustCompile(`"reason": ?"(\w+)"`).FindStringSubmatch(a.body)
	return apierr.FromProblem(&airlockv1.Problem{Reason: reason[1], Message: a.body})
}
