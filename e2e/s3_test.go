package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/johannesboyne/gofakes3"
	"github.com/johannesboyne/gofakes3/backend/s3mem"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

func TestS3(t *testing.T) {
	beside(t)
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

func TestAStoreIsReachedThroughTheProxy(t *testing.T) {
	beside(t)
	if inLab {
		t.Skip("it starts no sandbox")
	}
	var asked atomic.Pointer[string]
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		asked.Store(new(r.Method + " " + r.Host))
		w.WriteHeader(http.StatusForbidden)
	}))
	t.Cleanup(proxy.Close)
	private(t, "AIRLOCK_BLOB_URL=s3://sandboxes?endpoint=https://store.test", "AIRLOCK_BLOB_GRACE=4s",
		"HTTPS_PROXY="+proxy.URL, "NO_PROXY=localhost",
		"AWS_ACCESS_KEY_ID=test", "AWS_SECRET_ACCESS_KEY=test", "AWS_EC2_METADATA_DISABLED=true")
	eventually(t, "a collection calls the proxy", func() bool { return asked.Load() != nil })
	equal(t, "its request", *asked.Load(), "CONNECT store.test:443")
}
