package e2e

import (
	"bufio"
	"bytes"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"golang.org/x/crypto/bcrypt"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/mocknet"
)

const registryPassword = "the-registrys-own-password"

// startRegistry runs Debian's build of the CNCF's registry on loopback, and returns its address.
func startRegistry(t *testing.T) string {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	address, dir := listener.Addr().String(), t.TempDir()
	listener.Close()
	hash := must(bcrypt.GenerateFromPassword([]byte(registryPassword), bcrypt.MinCost))(t)
	config := files(t, "htpasswd", "me:"+string(hash)+"\n", "config.yml", fmt.Sprintf("version: 0.1\nstorage: {filesystem: {rootdirectory: %q}}\nhttp: {addr: %q}\nauth: {htpasswd: {realm: test, path: htpasswd}}\n", dir, address))
	cmd := exec.CommandContext(t.Context(), filepath.Join(os.Getenv("AIRLOCK_TEST_BIN"), "docker-registry"), "serve", "config.yml")
	cmd.Dir = config
	check(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	eventually(t, "the registry answers", func() bool {
		resp, err := http.Get("http://" + address + "/v2/")
		return err == nil && resp.Body.Close() == nil
	})
	return address
}

func (s *stack) buildState(id string) airlockv1.Build_State {
	s.t.Helper()
	return must(s.Client.GetBuild(s.ctx, &airlockv1.GetBuildRequest{Id: id}))(s.t).State
}

func TestRegistriesAndTheBuildQueue(t *testing.T) {
	if beside(t); inLab {
		t.Skip("the lab has no registry, and this adds nothing of a VMM's")
	}
	s := unstarted(t, t.TempDir(), append([]string{"AIRLOCK_EGRESS_ALLOW_PRIVATE=127.0.0.1/32", "AIRLOCK_WORKER_NAME=a,b",
		"AIRLOCK_BUILDER_JOBS=1", "AIRLOCK_TEMPLATE_MAX_SIZE=32M", "AIRLOCK_BLOB_GRACE=2s", "AIRLOCK_BUILD_CACHE_RETENTION=5s"}, mocks.Settings...)...)
	check(t, s.Up())
	check(t, s.FillPool(s.ctx, 0))
	registry, login := startRegistry(t), remote.WithAuth(&authn.Basic{Username: "me", Password: registryPassword})
	platformed := func(architecture string) mutate.IndexAddendum {
		return mutate.IndexAddendum{Add: imageOf(t, v1.Config{}, busybox(t), []entry{file("platform", architecture)}), Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: architecture}}}
	}
	index := mutate.AppendManifests(empty.Index, platformed("arm64"), platformed("amd64"))
	check(t, remote.WriteIndex(must(name.ParseReference(registry+"/team/app:1"))(t), index, login))
	check(t, remote.Write(must(name.ParseReference(registry+"/bomb"))(t), imageOf(t, v1.Config{}, []entry{file("zeros", string(make([]byte, 40<<20)))}), login))

	s.fails(building("app", "--image", registry+"/team/app:1"), "wants other credentials")
	cmd := s.Command(s.ctx, building("app", "--image", registry+"/team/app:1", "--memory", "256M", "--username", "me", "--password-stdin")...)
	cmd.Stdin = strings.NewReader(registryPassword + "\n")
	built := finish(t, cmd)
	equal(t, built.stderr, built.status, 0)
	digest := strings.TrimSpace(built.stdout)
	// What the cache has is no way around the registry's own check.
	s.fails(building("app", "--image", registry+"/team/app:1"), "wants other credentials")

	dockerConfig := files(t, "config.json", jsonOf(t, map[string]any{"auths": map[string]any{registry: map[string]string{"username": "me", "password": registryPassword}}}))
	loggedIn := func(args ...string) result {
		cmd := s.Command(s.ctx, building(args...)...)
		cmd.Env = append(cmd.Env, "DOCKER_CONFIG="+dockerConfig)
		return finish(t, cmd)
	}
	byDigest := loggedIn("app", "--memory", "256M", "--dockerfile", files(t, "Dockerfile", fmt.Sprintf("FROM %s/team/app@%s", registry, must(index.Digest())(t))))
	equal(t, "by digest: "+byDigest.stderr, strings.TrimSpace(byDigest.stdout), digest)
	contains(t, "a bomb", loggedIn("app", "--image", registry+"/bomb").stderr, "AIRLOCK_TEMPLATE_MAX_SIZE")
	contains(t, "a missing tag", loggedIn("app", "--image", registry+"/team/app:2").stderr, "manifest unknown")
	for _, dir := range []string{"objects", "logs", "postgres"} {
		for _, path := range filesUnder(filepath.Join(s.Home, dir)) {
			if content, _ := os.ReadFile(path); bytes.Contains(content, []byte(registryPassword)) {
				t.Errorf("%s holds the password", path)
			}
		}
	}

	t.Run("private addresses are refused", func(t *testing.T) {
		s, closed := s.in(t), must(net.Listen("tcp", mocknet.Closed+":0"))(t)
		defer closed.Close()
		go func() {
			if conn, err := closed.Accept(); err == nil {
				t.Error("the closed address was connected to")
				conn.Close()
			}
		}()
		target := strings.Replace(closed.Addr().String(), mocknet.Closed, "closed.test", 1)
		redirecting := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != "/v2/" {
				http.Redirect(w, r, "http://"+target+r.URL.Path, http.StatusTemporaryRedirect)
			}
		}))
		defer redirecting.Close()
		for _, host := range []string{target, closed.Addr().String(), redirecting.Listener.Addr().String()} {
			s.fails(building("app", "--image", host+"/app"), "AIRLOCK_EGRESS_ALLOW_PRIVATE")
		}
	})

	t.Run("a worker fetches once however many ask", func(t *testing.T) {
		s := s.in(t)
		s.ok("worker", "drain", s.of("app").Worker)
		var all sync.WaitGroup
		for range 4 {
			all.Go(func() {
				equal(t, "the platform", s.cli("run", "--template", "app", "--", "cat", "/platform").stdout, "amd64")
			})
		}
		all.Wait()
		for _, pattern := range []string{"/worker/origins", "/workers/b/worker/origins"} {
			equal(t, "disks in "+pattern, len(filesUnder(s.Home+pattern+"/disks")), 1)
		}
	})

	t.Run("builds queue, outlast their client and their builder, and can be cancelled", func(t *testing.T) {
		s := s.in(t)
		cmd := s.Command(s.ctx, building("slow", "--dockerfile", files(t, "Dockerfile", "FROM app\nRUN echo $((6*7))nd; until [ -e /dev/go ]; do sleep 0.1; done"))...)
		lines := bufio.NewScanner(must(cmd.StderrPipe())(t))
		check(t, cmd.Start())
		lines.Scan()
		slow := strings.TrimPrefix(lines.Text(), "Queued ")
		for lines.Scan() && lines.Text() != "42nd" {
		}
		check(t, cmd.Process.Kill())
		_ = cmd.Wait()
		queued := s.ok(building("never", "--detach", "--dockerfile", files(t, "Dockerfile", "FROM app"))...)
		endless := s.ok(building("never", "--detach", "--dockerfile", files(t, "Dockerfile", "FROM app\nRUN echo going; sleep 1000"))...)
		equal(t, "the second", s.buildState(queued), airlockv1.Build_QUEUED)
		s.ok("template", "cancel", queued)

		sandboxOf := func(build, other string) (id string) {
			eventually(t, "the build has a sandbox", func() bool {
				for sb, err := range s.Client.Sandboxes(s.ctx, &airlockv1.ListSandboxesRequest{Label: []string{"airlock.build=" + build}}) {
					if check(t, err); sb.State == airlockv1.Sandbox_RUNNING && sb.Id != other {
						id = sb.Id
					}
				}
				return id != ""
			})
			return id
		}
		before := sandboxOf(slow, "")
		s.crash("builder")
		sandboxOf(endless, "")
		s.ok("template", "cancel", endless)
		equal(t, "its sandboxes", strings.Contains(s.ok("ls"), endless), false)
		s.fails([]string{"template", "log", endless}, "cancelled")
		s.ok("exec", sandboxOf(slow, before), "--", "/bin/busybox", "touch", "/dev/go")
		contains(t, "the slow one", s.ok("template", "log", slow), "sha256:")
		equal(t, "sandboxes left", strings.Contains(s.ok("ls"), "airlock.build"), false)
		s.fails([]string{"template", "get", "never"}, "there is no template")
	})

	t.Run("removing it frees all that nothing needs", func(t *testing.T) {
		s := s.in(t)
		b := s.of("slow")
		s.ok("template", "rm", "app", "slow")
		s.awaitCollection()
		b.suspend()
		b.want("cat /platform", "amd64")
		// A sandbox fetches its template as it reads, so that goes only with the last of them.
		s.ok("rm", b.Id)
		eventually(t, "the store is empty", func() bool { return len(filesUnder(s.Home+"/objects")) == 1 })
		eventually(t, "the workers have only base", func() bool {
			return s.origins()+len(must(filepath.Glob(s.Home+"/workers/b/worker/origins/*/origin.json"))(t)) <= 2
		})
	})
}
