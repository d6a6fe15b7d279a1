package e2e

import (
	"archive/tar"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

func TestTemplateFromAnImage(t *testing.T) {
	beside(t)
	operator := shared(t)
	tenant, s := operator.tenant()
	outside := filepath.Join(t.TempDir(), "outside")
	// CAP_NET_RAW, permitted and effective; and an ACL that lets user 1234 read.
	const capability = "\x01\x00\x00\x02\x00\x20\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
	const acl = "\x02\x00\x00\x00\x01\x00\x06\x00\xff\xff\xff\xff\x02\x00\x04\x00\xd2\x04\x00\x00\x04\x00\x00\x00\xff\xff\xff\xff\x10\x00\x04\x00\xff\xff\xff\xff\x20\x00\x00\x00\xff\xff\xff\xff"
	capable := program(t, "busybox", "opt/capable/cat")
	capable.PAXRecords = map[string]string{"SCHILY.xattr.security.capability": capability}
	image := imageOf(t, v1.Config{Env: []string{"A=1", "B=1", "C=1"}, User: "app", WorkingDir: "/srv/made", Cmd: []string{"serve"}, Labels: map[string]string{"k": "v"}},
		append(busybox(t), file("gone", "x"), file("etc/pki/tls/certs/ca-bundle.crt", "its own"), file("cleared/old", "x"), file("usr/lib/kept", "kept"), symlink("lib", "usr/lib"), capable,
			entry{tar.Header{Name: "owned", Mode: 0o6755, Uid: 70000, Gid: 99}, "linked"}, symlink("etc/hosts", "/nowhere/hosts"),
			entry{tar.Header{Name: "guarded", Mode: 0o640, PAXRecords: map[string]string{"SCHILY.xattr.system.posix_acl_access": acl}}, "by an ACL"}),
		[]entry{
			file(".wh.gone", ""), file("cleared/new", "x"), file("cleared/.wh..wh..opq", ""), file("lib/through", "through"),
			{Header: tar.Header{Name: "twin", Typeflag: tar.TypeLink, Linkname: "owned"}},
			{Header: tar.Header{Name: "null", Typeflag: tar.TypeChar, Mode: 0o666, Devmajor: 1, Devminor: 3}},
			file(strings.Repeat("../", 20)+outside+"/a", "escaped"), symlink("out", outside), file("out/b", "escaped"),
		})
	archive := save(t, image)
	first, _ := s.build("app", "--image", archive, "--tag", "v1", "--memory", "256M")
	_, missing := os.Lstat(outside)
	equal(t, "the image's paths are absent from the host", os.IsNotExist(missing), true)
	equal(t, "what is recorded", jsonOf(t, []any{s.template("app").Config.Cmd, s.template("app:v1").Config.Labels}), `[["serve"],{"k":"v"}]`)

	operator.ok("pool", "set", "app", "1", "--tenant", tenant)
	operator.awaitPool("app", func(p *airlockv1.Pool) bool { return p.Ready > 0 && p.Tenant == tenant })
	b := s.create(&airlockv1.CreateSandboxRequest{Template: "app", Env: map[string]string{"B": "2", "C": "2"}})
	equal(t, "the sandbox", jsonOf(t, []any{b.Template, b.TemplateDigest, b.MemoryMib, b.PoolHit}), jsonOf(t, []any{"app", first, 256, true}))
	defaults := func(b *box) {
		t.Helper()
		equal(t, "its defaults", b.exec(&airlockv1.ExecRequest{Command: "echo $A $B $C $(id -u) $(id -G) $PWD", Env: map[string]string{"C": "3"}}).Stdout, "1 2 3 1234 99 98 /srv/made\n")
	}
	defaults(b)
	b.want("test ! -e /gone && ls /cleared && cat /usr/lib/through", "new\nthrough")
	b.want("stat -c '%a %u %g %h' /twin; stat -c '%F %t %T' /null; [ /twin -ef /owned ]", "6755 70000 99 2\ncharacter special file 1 3")
	b.want("/opt/capable/cat /proc/self/status | grep CapEff; cat /guarded", "CapEff:\t0000000000002000\nby an ACL")
	b.want("cat "+outside+"/a "+outside+"/b; grep -c localhost /etc/hosts", "escapedescaped2")
	b.want("head -qn 2 /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/certs/ca-certificates.crt | sort -u", "-----BEGIN CERTIFICATE-----\nits own")
	must(s.Client.Upload(s.ctx, &airlockv1.WriteFileRequest{SandboxId: b.Id, Path: "note"}, strings.NewReader("mine")))(t)
	b.want("cat note; stat -c ' %u' note", "mine 1234")
	equal(t, "as root", b.exec(&airlockv1.ExecRequest{Command: "id -u; pwd", User: "root"}).Stdout, "0\n/srv/made\n")

	t.Run("an unchanged rebuild is the same version", func(t *testing.T) {
		again, log := s.in(t).build("app", "--image", archive, "--memory", "256M")
		equal(t, "its digest", again, first)
		contains(t, "its log", log, "cached")
	})

	// It has musl, and no shell at all.
	dir := t.TempDir()
	check(t, must(layout.Write(dir, empty.Index))(t).AppendImage(imageOf(t, v1.Config{}, []entry{program(t, "libc.so", "lib/ld-musl-x86_64.so.1")})))
	second, _ := s.build("app", "--image", dir, "--memory", "256M")
	operator.awaitPool("app", func(p *airlockv1.Pool) bool { return p.Ready > 0 })
	bare := s.of("app")
	equal(t, "the pool has rolled over", jsonOf(t, []any{bare.TemplateDigest, bare.PoolHit}), jsonOf(t, []any{second, true}))
	contains(t, "musl", bare.exec(&airlockv1.ExecRequest{Argv: []string{"/lib/ld-musl-x86_64.so.1"}}).Stderr, "musl libc")
	equal(t, "shell text", bare.exec(&airlockv1.ExecRequest{Command: "true"}).ExitCode, 127)

	t.Run("names and tags move", func(t *testing.T) {
		s := s.in(t)
		for _, ref := range []string{"app:v1", "app@" + first, first} {
			equal(t, ref, s.template(ref).Digest, first)
		}
		equal(t, "over HTTP", s.json("GET", "/v1/templates/app:v1", "")["digest"], any(first))
		s.ok("template", "tag", "app:v1", "other:stable")
		equal(t, "a sandbox by digest", s.of("other@"+first).TemplateDigest, first)
		contains(t, "the list", s.ok("template", "ls"), second)
		var listed []string
		for token := ""; len(listed) == 0 || token != ""; {
			page := must(s.Client.ListTemplates(s.ctx, &airlockv1.ListTemplatesRequest{PageSize: 1, PageToken: token}))(t)
			listed, token = append(listed, page.Templates[0].Name), page.NextPageToken
		}
		equal(t, "page by page", strings.Join(listed, " "), "base app app other")
		s.ok("template", "rm", "other:stable")
		s.fails([]string{"create", "--template", "other:stable"}, "there is no template", "app:v1")
		s.fails([]string{"template", "rm", "base"}, "built in")
		s.fails(building("Base", "--image", archive), "lower case")
		s.fails(building("x", "--image", files(t, "a", "b")), "not an OCI layout")
		s.fails(building("x", "--image", files(t, "a.tar", strings.Repeat("text", 500))+"/a.tar"), "not a tar archive")
		equal(t, "a wrong upload", s.http("PUT", "/v1/uploads/"+strings.Repeat("0", 64), "bytes").status, http.StatusBadRequest)
		equal(t, "and it is not there", s.http("GET", "/v1/uploads/"+strings.Repeat("0", 64), "").status, http.StatusNotFound)
	})

	snapshot := b.snapshot()
	s.ok("template", "rm", "app", "other")
	_, err := s.Client.CreateSandbox(s.ctx, &airlockv1.CreateSandboxRequest{Template: first})
	wantError(t, err, apierr.NoTemplate, "choose from: base")
	equal(t, "its pool is gone", strings.Contains(operator.ok("pool", "ls"), tenant), false)
	b.suspend()
	defaults(b)
	children, _ := b.fork(s.ctx, &airlockv1.ForkSandboxRequest{})
	defaults(children[0])
	equal(t, "a child's digest", children[0].TemplateDigest, first)
	defaults(s.create(&airlockv1.CreateSandboxRequest{FromSnapshot: snapshot.Id, BootFromDisk: true}))
}

const server = `import http.server, os, urllib.request
key, later = os.environ["KEY"], os.environ.get("LATER", "unseen")
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = urllib.request.urlopen(urllib.request.Request("https://api.test/", headers={"Authorization": key})).read()
        self.send_response(200); self.end_headers(); self.wfile.write(body + b" " + later.encode())
http.server.HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
`

func TestWarmStart(t *testing.T) {
	h := startHosts(t)
	_, s := shared(t).tenant()
	dir := files(t, "Dockerfile", "FROM base\nWORKDIR /srv\nCOPY server.py .\n", "server.py", server)
	good, _ := s.build("web", "--dockerfile", dir, "--start", "python3 server.py", "--ready-port", "8000", "--ready", "test -e server.py", "--secret-var", "KEY=API", "--ready-timeout", "10m")
	s.setSecret("API", value, "--host", "api.test")
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--template", "web", "--secret", "KEY=API", "--env", "LATER=seen")})
	b.want("curl -s localhost:8000; echo \" $LATER\"", "hello from api.test unseen seen")
	equal(t, "what the host got", h.header("Authorization"), value)
	contains(t, "its processes", s.ok("ps", b.Id), "python3 server.py")
	equal(t, "without the secret", s.of("web").curl("localhost:8000"), "exit 52")
	h.received()

	s.fails(building("web", "--dockerfile", dir, "--start", "echo no database; exit 3", "--ready-port", "8000"), "the start command exited with 3", "no database")
	s.fails(building("web", "--dockerfile", dir, "--ready", "true"), "needs a start command")
	if !inLab {
		s.fails(building("web", "--dockerfile", dir, "--start", `["sleep", "100"]`, "--ready", "echo not yet; false", "--ready-timeout", "1s"), "not ready within 1s", "not yet")
	}
	equal(t, "the version in place", s.template("web").Digest, good)
}

func TestTemplateFromASnapshot(t *testing.T) {
	beside(t)
	_, s := shared(t).tenant()
	b := s.create(&airlockv1.CreateSandboxRequest{Env: map[string]string{"A": "1"}}).withMind()
	b.tell("one", "one")
	b.sh("mv /etc/skel /etc/moved; rm /usr/bin/nano; echo unsynced >/root/file")
	b.pause()
	snapshot := b.snapshot()
	alive, _ := s.build("alive", "--snapshot", snapshot.Id)
	s.fails(building("alive", "--snapshot", snapshot.Id, "--memory", "1G"), "--files-only")
	s.ok("rm", b.Id)
	s.ok("snapshot", "rm", snapshot.Id)

	heir := s.of("alive")
	heir.tell("two", "onetwo")
	heir.want("echo $A; hostname", "1\n"+heir.Id)
	heir.suspend()
	heir.resume()
	equal(t, "its digest", must(heir.get())(t).TemplateDigest, alive)
	s.fails([]string{"create", "--template", "alive", "--memory", "1G"}, "size cannot be changed")

	s.build("files", "--snapshot", heir.snapshot().Id, "--files-only", "--memory", "256M")
	s.of("files").want("cat /root/file; ls -A /etc/moved | grep bashrc; echo $A; [ ! -e /etc/skel -a ! -e /usr/bin/nano ] && ! pgrep python3", "unsynced\n.bashrc\n1")
}
