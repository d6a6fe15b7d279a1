package e2e

import (
	"archive/tar"
	"archive/zip"
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/coder/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/testenv"
)

func (h *hosts) serveProtocols() {
	h.HandleFunc("/echo", func(w http.ResponseWriter, r *http.Request) {
		control := http.NewResponseController(w)
		_ = control.EnableFullDuplex()
		for buf := make([]byte, 32<<10); ; {
			n, err := r.Body.Read(buf)
			_, _ = w.Write(buf[:n])
			if control.Flush() != nil || err != nil {
				return
			}
		}
	})
	h.HandleFunc("/socket", func(w http.ResponseWriter, r *http.Request) {
		conn, err := websocket.Accept(w, r, &websocket.AcceptOptions{CompressionMode: websocket.CompressionContextTakeover, CompressionThreshold: 1})
		if err != nil {
			return
		}
		defer conn.CloseNow() //nolint:errcheck // The test is over.
		_, text, _ := conn.Read(r.Context())
		// In frames of a few bytes.
		message, _ := conn.Writer(r.Context(), websocket.MessageText)
		for piece := range slices.Chunk(append(text, r.Header.Get("Authorization")...), 5) {
			_, _ = message.Write(piece)
		}
		message.Close()
		_, _, _ = conn.Read(r.Context())
	})
	server := grpc.NewServer()
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	h.Handle("/grpc.health.v1.Health/", server)
}

// wantTransparent goes by the direct way, or with a placeholder by the broker.
func wantTransparent(t *testing.T, b *box, h *hosts, authorization, echoed string) {
	in, client := b.inside()
	h2 := &http.Client{Transport: &http.Transport{DialContext: in.Dial, TLSClientConfig: in.TLS.Clone(), ForceAttemptHTTP2: true}}
	request := func(method, url string, body io.Reader) *http.Request {
		r := must(http.NewRequestWithContext(b.ctx, method, url, body))(t)
		r.Header.Set("Authorization", authorization)
		return r
	}
	for proto, c := range map[string]*http.Client{"HTTP/1.1": client, "HTTP/2.0": h2} {
		// Each line is answered before the next is sent, so nothing can be buffered.
		r, w := io.Pipe()
		go func() { _, _ = io.WriteString(w, "one\n") }()
		resp := must(c.Do(request("POST", "https://api.test/echo", r)))(t)
		lines := bufio.NewReader(resp.Body)
		equal(t, proto+", streamed", must(lines.ReadString('\n'))(t), "one\n")
		go func() { _, _ = io.Copy(w, noise(4, scaled(24<<20))); w.Close() }()
		equal(t, proto+", large", hashOf(t, lines), hashOf(t, noise(4, scaled(24<<20))))
		equal(t, "the host's protocol", h.take()[0].Proto, proto)

		for _, target := range []string{"/a%2Fb/%7e/../c;x=1?q=a;b&%zz", "/é|[x]^{y}?", "//double//slash"} {
			r := request("PROPFIND", "https://api.test", nil)
			r.URL.Opaque, r.URL.RawQuery, r.URL.ForceQuery = strings.Cut(target, "?")
			if strings.HasPrefix(target, "//") {
				r.URL.Path, r.URL.Opaque = target, ""
			}
			must(c.Do(r))(t).Body.Close()
			h.received("PROPFIND api.test" + target)
		}
	}

	socket, _, err := websocket.Dial(b.ctx, "wss://api.test/socket", &websocket.DialOptions{
		HTTPClient: client, HTTPHeader: http.Header{"Authorization": {authorization}}, CompressionMode: websocket.CompressionContextTakeover,
	})
	check(t, err)
	defer socket.CloseNow() //nolint:errcheck // The test is over.
	check(t, socket.Write(b.ctx, websocket.MessageText, []byte("you sent ")))
	_, text, err := socket.Read(b.ctx)
	equal(t, "WebSocket", fmt.Sprint(string(text), err), "you sent "+echoed+"<nil>")

	conn := must(grpc.NewClient("passthrough:///api.test:443", grpc.WithTransportCredentials(credentials.NewTLS(in.TLS)),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return in.Dial(ctx, "tcp", address) })))(t)
	defer conn.Close()
	ctx, checks := metadata.AppendToOutgoingContext(b.ctx, "authorization", authorization), grpc_health_v1.NewHealthClient(conn)
	must(checks.Check(ctx, &grpc_health_v1.HealthCheckRequest{}))(t)
	_, err = checks.Check(ctx, &grpc_health_v1.HealthCheckRequest{Service: "nope"})
	equal(t, "gRPC's status", status.Code(err), codes.NotFound)
	equal(t, "gRPC's stream", must(must(checks.Watch(ctx, &grpc_health_v1.HealthCheckRequest{}))(t).Recv())(t).Status, grpc_health_v1.HealthCheckResponse_SERVING)
}

func TestAllowedTrafficIsUnchanged(t *testing.T) {
	h := startHosts(t)
	h.serveProtocols()
	echoServer(t, must(net.Listen("tcp4", ":2222"))(t))
	echoServer(t, must(tls.Listen("tcp4", ":6380", mocks.TLS()))(t))
	b := shared(t).allowing([]string{"api.test", "ssh.test:2222", "cache.test:6380", "passthrough pinned.test"})
	wantTransparent(t, b, h, "plain", "plain")

	b.want(`python3 - <<'E'
import socket, ssl
s = socket.create_connection(("ssh.test", 2222)); print(s.recv(9))
s.send(b"\0\377GET"); s.shutdown(socket.SHUT_WR); print(s.makefile("rb").read())
s = ssl.create_default_context().wrap_socket(socket.create_connection(("cache.test", 6380)), server_hostname="cache.test")
print(s.recv(9)); s.send(b"PING\r\n"); print(s.recv(9))
E`, `b'hi\n'`+"\n"+`b'\x00\xffGETbye\n'`+"\n"+`b'hi\n'`+"\n"+`b'PING\r\n'`)
	b.logLines("closed  tcp   ssh.test:2222 sent=5 received=12")

	h.take()
	b.put("/tmp/pinned.pem", string(mocks.RootPEM()))
	b.wantCurl(
		"--cacert /tmp/pinned.pem https://pinned.test/own", "200",
		"https://pinned.test/", "exit 60",
		"--cacert /tmp/pinned.pem --connect-to blocked.test:443:pinned.test:443 https://blocked.test/", tlsRefused,
	)
	h.received("GET pinned.test/own")
}

func (h *hosts) serveFile(path string, data []byte) {
	h.HandleFunc(path, func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(data) })
}

// serveLasting is serveFile for one that may be cached.
func (h *hosts) serveLasting(path string, data []byte) {
	h.HandleFunc(path, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Cache-Control", "max-age=3600")
		_, _ = w.Write(data)
	})
}

func (h *hosts) servePackages(deb []byte) {
	var wheel, tarball bytes.Buffer
	zipped := zip.NewWriter(&wheel)
	for name, text := range map[string]string{
		"demo.py": "x = 42", "demo-1.dist-info/RECORD": "", "demo-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: demo\nVersion: 1\n",
		"demo-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
	} {
		must(io.WriteString(must(zipped.Create(name))(h.t), text))(h.t)
	}
	check(h.t, zipped.Close())
	h.serveFile("/simple/demo/", []byte(`<html><a href="https://files.registry.test/demo-1-py3-none-any.whl">demo</a>`))
	h.serveLasting("/demo-1-py3-none-any.whl", wheel.Bytes())

	gz := gzip.NewWriter(&tarball)
	files := tar.NewWriter(gz)
	check(h.t, errors.Join(files.AddFS(fstest.MapFS{"package/package.json": {Data: []byte(`{"name": "@a/demo", "version": "1.0.0"}`), Mode: 0o644}}), files.Close(), gz.Close()))
	h.serveFile("/npm/", []byte(`{"name": "@a/demo", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0":
		{"name": "@a/demo", "version": "1.0.0", "dist": {"tarball": "https://registry.test/demo.tgz"}}}}`))
	h.serveLasting("/demo.tgz", tarball.Bytes())

	h.Handle("/apt/", http.StripPrefix("/apt/", http.FileServerFS(fstest.MapFS{
		"demo.deb": {Data: deb, ModTime: time.Now()},
		"Packages": {Data: fmt.Appendf(nil, "Package: demo\nVersion: 1\nArchitecture: all\nFilename: demo.deb\nSize: %d\nSHA256: %x\n", len(deb), sha256.Sum256(deb))},
	})))
}

func TestToolsTrustTheGateway(t *testing.T) {
	if inLab {
		t.Skip("package managers take too long under nested emulation")
	}
	h := startHosts(t)
	b := shared(t).allowing([]string{"registry.test", "*.registry.test"})
	b.sh(`cd /tmp; mkdir -p p/DEBIAN p/opt; echo 42 >p/opt/x
		printf 'Package: demo\nVersion: 1\nArchitecture: all\nMaintainer: a@example.com\nDescription: d\n' >p/DEBIAN/control; dpkg-deb -b p p.deb
		date -s '-1 minute'`)
	h.servePackages([]byte(must(b.download(&airlockv1.ReadFileRequest{Path: "/tmp/p.deb"}))(t)))

	tools := map[string]struct{ script, want string }{
		"pip":    {"pip install -qi https://registry.test/simple demo; python3 -c 'import demo; print(demo.x)'", "42"},
		"npm":    {"npm install --silent --no-audit --registry https://registry.test/npm/ @a/demo; ls node_modules/@a", "demo"},
		"apt":    {"echo 'deb [trusted=yes] https://registry.test/apt/ ./' >/etc/apt/sources.list; apt-get -qq update; apt-get -qq install demo >/dev/null; cat /opt/x", "42"},
		"Python": {`python3 -c 'import urllib.request as u; print(u.urlopen("https://registry.test").status)'`, "200"},
		"Node":   {`node -e 'fetch("https://registry.test").then(r => console.log(r.status))'`, "200"},
		// The CLI is a Go program, and gets as far as an answer that is not gRPC.
		"Go":                           {"AIRLOCK_URL=https://registry.test AIRLOCK_API_KEY=x /opt/airlock ls 2>&1 | grep -o 'hello from'", "hello from"},
		"after update-ca-certificates": {"update-ca-certificates >/dev/null; curl -s https://registry.test", "hello from registry.test"},
	}
	b.ok("cp", b.Command(b.ctx).Path, b.Id+":/opt/")
	twin := b.allowing([]string{"registry.test", "*.registry.test"})
	for name, c := range tools {
		t.Run(name, func(t *testing.T) {
			if !slices.Contains([]string{"pip", "npm", "apt"}, name) {
				b.in(t).want("set -e; "+c.script, c.want)
				return
			}
			for _, b := range []*box{b, twin} {
				t.Run(b.Id, func(t *testing.T) {
					t.Parallel()
					b.in(t).want("set -e; "+c.script, c.want)
				})
			}
		})
	}
	t.Run("two sandboxes fetch each package once", func(t *testing.T) {
		onHost(t) // Elsewhere they may be on two workers.
		var fetched []string
		for _, r := range h.take() {
			if ending := filepath.Ext(r.URL.Path); slices.Contains([]string{".whl", ".tgz", ".deb"}, ending) && r.Header.Get("If-Modified-Since") == "" {
				fetched = append(fetched, ending)
			}
		}
		slices.Sort(fetched)
		equal(t, "fetched", fmt.Sprint(fetched), "[.deb .tgz .whl]")
		eventually(t, "the logs have three hits", func() bool {
			return strings.Count(b.ok("egress", "log", b.Id)+b.ok("egress", "log", twin.Id), " cached ") == 3
		})
	})

	t.Run("Java", func(t *testing.T) {
		testenv.NeedFull(t)
		javac, err := exec.LookPath("javac")
		if err != nil {
			t.Skip("this host has no JDK to lend the guest")
		}
		b, dir, bin := b.in(t), t.TempDir(), filepath.Dir(must(filepath.EvalSymlinks(javac))(t))
		check(t, os.WriteFile(dir+"/Get.java", []byte(`class Get { public static void main(String[] a) throws Exception {
			new java.net.URL("https://registry.test").openStream().transferTo(System.out); } }`), 0o644))
		must(exec.Command(bin+"/javac", dir+"/Get.java").Output())(t)
		must(exec.Command(bin+"/jlink", "--add-modules", "java.base,jdk.crypto.ec", "--output", dir+"/jre").Output())(t)
		b.ok("cp", dir, b.Id+":/java")
		b.want("/java/jre/bin/java -Xshare:off -cp /java Get", "hello from registry.test")
	})
}
