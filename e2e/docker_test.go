package e2e

import (
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

// bundles says where each family keeps its roots.
var bundles = map[string]string{
	"debian": "etc/ssl/certs/ca-certificates.crt",
	"alpine": "etc/ssl/cert.pem",
	"fedora": "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
}

// serveImages makes the mock hosts a registry. Each image has BusyBox, the guest's own curl, and a bundle where its family does.
func (h *hosts) serveImages(b *box) {
	t := h.t
	curl := filepath.Join(t.TempDir(), "curl.tar")
	b.sh("tar -chf /curl.tar --hard-dereference /usr/bin/curl $(ldd /usr/bin/curl | grep -o '/[^ ]*') 2>/dev/null")
	b.ok("cp", b.Id+":/curl.tar", curl)
	layer := must(tarball.LayerFromFile(curl))(t)
	images := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	h.Handle("/v2/", images)
	direct := httptest.NewServer(images)
	defer direct.Close()
	for family, bundle := range bundles {
		image := imageOf(t, v1.Config{}, busybox(t), []entry{file(bundle, "its own\n")})
		ref := must(name.ParseReference(direct.Listener.Addr().String() + "/" + family))(t)
		check(t, remote.Write(ref, must(mutate.AppendLayers(image, layer))(t)))
	}
}

const composeProject = `services:
  store:
    image: registry.test/alpine
    command: sh -c 'echo stored >/tmp/index.html; exec busybox httpd -f -h /tmp'
  web:
    image: registry.test/alpine
    command: sh -c 'until curl -sf store >/tmp/index.html; do busybox sleep 1; done; exec busybox httpd -f -h /tmp'
    ports: ["8080:80"]
    restart: always
`

func TestDocker(t *testing.T) {
	s, h := withMirror(t)
	s.ok("template", "install", "docker", "--build-arg", "BASE=mirrored")
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--template", "docker", "--allow", "registry.test", "--allow", "good.test")})
	h.serveImages(b)
	b.want("sudo -u user docker info -f '{{.Driver}}'", "overlay2")
	b.want("docker run -q --rm registry.test/debian sh -c 'curl -s https://good.test/; curl -s https://other.test/; echo \" $?\"'", "hello from good.test 6")
	b.want("docker run --rm --cgroupns host registry.test/debian cat /proc/self/cgroup | cut -d/ -f2,3", "workload/containers")

	for family, bundle := range bundles {
		b.put("/build/Dockerfile", "FROM registry.test/"+family+"\nRUN curl -s https://good.test/ >/got"+
			" && curl -s --cacert /"+bundle+" https://good.test/ >>/got\n")
		// The image is as it would have been anywhere.
		b.want("docker build -q -t built /build >/dev/null; c=$(docker create built sh); for f in got "+bundle+"; do docker cp $c:/$f - | tar -xO; done",
			"hello from good.testhello from good.testits own")
	}

	b.put("/app/compose.yaml", composeProject)
	b.sh("cd /app; docker compose up -d")
	answers := func(b *box) {
		t.Helper()
		link := s.ok("preview", b.Id, "8080", "--public")
		eventually(t, "the project answers", func() bool { return string(must(io.ReadAll(s.visit(link).Body))(t)) == "stored\n" })
	}
	answers(b)
	const started = "docker inspect -f '{{.State.StartedAt}}' app-web-1"
	since := b.sh(started)
	asked := make(chan struct{})
	h.Handle("/wait", http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		close(asked)
		<-r.Context().Done()
	}))
	waiting := b.start(&airlockv1.StartProcessRequest{Command: "docker exec app-web-1 curl -s http://good.test/wait"})
	<-asked
	children, _ := b.fork(b.ctx, &airlockv1.ForkSandboxRequest{})
	const curlWasReset = 56
	equal(t, "a container's connection in a fork", children[0].wait(waiting.Id).ExitCode, curlWasReset)
	b.suspend()
	for _, b := range []*box{children[0], b} {
		answers(b)
		b.want(started+"; docker exec app-web-1 curl -s https://good.test/", since+"\nhello from good.test")
	}

	s.ok("restart", b.Id)
	b.sh("cd /app; docker compose up -d")
	answers(b)
}

func TestDockerInstalledByHand(t *testing.T) {
	s, h := withMirror(t)
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--template", "mirrored", "--memory", "1G", "--allow", "*.test", "--allow", "deb.debian.org")})
	b.install("docker.io docker-cli")
	h.serveImages(b)
	b.start(&airlockv1.StartProcessRequest{Argv: []string{"dockerd"}})
	b.want("until docker version >/dev/null 2>&1; do sleep 1; done; docker info -f '{{.Driver}}'", "overlay2")
	b.want("docker run -q --rm registry.test/fedora curl -s https://good.test/", "hello from good.test")
}

// runc alone is quick enough for every run, and for the lab. It is what Docker starts containers with.
func TestOneContainer(t *testing.T) {
	startHosts(t)
	b := shared(t).allowing([]string{"good.test"}).withBusyBox()
	b.ok("cp", filepath.Join(os.Getenv("AIRLOCK_TEST_BIN"), "runc"), b.Id+":/usr/sbin/")
	b.put("/spec.jq", `.root.readonly = false | .process.terminal = false | .linux.cgroupsPath = "/docker/one"
		| .linux.namespaces -= [{type: "network"}, {type: "cgroup"}]
		| .mounts += [{destination: "/usr", type: "bind", source: "/usr", options: ["rbind", "ro"]}]
		| .process.args = ["sh", "-c", "cat /proc/self/cgroup; curl -s https://good.test/"]`)
	// Its root is an overlay in Docker's folder, as overlay2 makes one.
	b.sh(`set -e; cd /var/lib/docker; mkdir -p image/etc/ssl/certs upper work bundle/rootfs
		cp /etc/resolv.conf image/etc; cp -P /bin /lib /lib64 image; echo own >image/etc/ssl/certs/ca-certificates.crt
		mount -t overlay -o lowerdir=image,upperdir=upper,workdir=work overlay bundle/rootfs
		cd bundle; runc spec; jq -f /spec.jq config.json >changed; mv changed config.json`)
	b.want("runc run --bundle /var/lib/docker/bundle one", "0::/workload/containers/docker/one\nhello from good.test")
	const roots = "cat /var/lib/docker/bundle/rootfs/etc/ssl/certs/ca-certificates.crt"
	b.want(roots, "own")
	// So does BuildKit, which keeps its containers until it has made their layers.
	b.sh("cd /var/lib/docker/bundle; rm config.json; runc spec; jq -f /spec.jq config.json >changed; mv changed config.json")
	b.want("runc run --keep --bundle /var/lib/docker/bundle two | tail -1; echo; "+roots+"; runc delete two", "hello from good.test\nown")

	// A further process, as `docker exec` starts one, gets the variables too, unless it has its own.
	b.sh(`set -e; cd /var/lib/docker/bundle; rm config.json; runc spec
		jq -f /spec.jq config.json | jq '.process.args = ["sleep", "3600"]' >changed; mv changed config.json
		jq '.process | .env += ["PIP_CERT=own"] | .args = ["printenv", "PIP_CERT", "SSL_CERT_FILE"]' config.json >/process.json
		runc --root /run/moby run --detach --bundle . three </dev/null >/dev/null 2>&1`)
	b.want("runc --root /run/moby exec --process /process.json three", "own\n/etc/ssl/certs/ca-certificates.crt")
}
