package e2e

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

const everything = `ARG FROM_NAME=nothing
FROM ${FROM_NAME} AS tools
RUN mkdir /out && echo built >/out/tool && ln -s /out/tool /link && chown 7:8 /out/tool

FROM nothing.test/at/all AS unused
RUN --mount=type=ssh false

FROM small AS final
ARG GREETING=unset
ARG TARGETARCH
ENV PATH=/opt/bin:$PATH \
    SAID="$GREETING from $TARGETARCH"
WORKDIR /srv
COPY --chown=app:extra --chmod=640 *.txt data ./
COPY --from=tools /link /out/* /opt/
ADD bundle.tar.gz /unpacked/
ADD bundle.tar.gz /
COPY <<EOF /etc/motd
"$GREETING"
EOF
RUN <<'EOF'
rm /removed /srv/b.txt
rm -r /emptied; mkdir /emptied; touch /emptied/new
mkdir /brief; touch /brief/gone /brief/kept
sleep 1000 &
EOF
RUN <<EOF
#!/bin/cat
this is its own program
EOF
SHELL ["/bin/busybox", "env", "VIA=shell", "sh", "-c"]
RUN --mount=type=bind,source=data,target=/mnt/data --mount=type=bind,from=tools,source=/out/tool,target=/mnt/tool \
    --mount=type=cache,target=/var/cache/x --mount=type=tmpfs,target=/scratch \
    echo run >>/var/cache/x/runs; rm /brief/gone; cat /mnt/data/inner /mnt/tool >/seen; echo $VIA >>/seen; ! touch /mnt/data/x
USER app
WORKDIR /home/app/work
CMD ["serve"]
ENTRYPOINT run it
EXPOSE 80 53/udp
VOLUME /data
LABEL team=a
HEALTHCHECK CMD true
STOPSIGNAL SIGINT
RUN --mount=type=cache,target=/var/cache/x id -u >first; cat /var/cache/x/runs >>first

FROM scratch
`

func TestDockerfile(t *testing.T) {
	beside(t)
	tenant, s := shared(t).tenant()
	s.build("small", "--memory", "256M", "--image", save(t, imageOf(t, v1.Config{Env: []string{"OLD=kept"}}, append(busybox(t), file("removed", "x"), file("emptied/old", "x")))))
	var bundle bytes.Buffer
	zipped := gzip.NewWriter(&bundle)
	must(zipped.Write(tarOf(t, entry{tar.Header{Name: "tmp/file", Mode: 0o600, Uid: 5}, "unpacked"})))(t)
	check(t, zipped.Close())
	dir := files(t, "Dockerfile", everything, ".dockerignore", "secret.txt\r\ndata/*.log\r\n", "a.txt", "a", "b.txt", "b", "secret.txt", "s",
		"data/inner", "inner\n", "data/x.log", "x", "bundle.tar.gz", bundle.String())
	build := func(text string) (digest, log string) {
		t.Helper()
		check(t, os.WriteFile(dir+"/Dockerfile", []byte(text), 0o644))
		return s.build("app", "--dockerfile", dir, "--target", "final", "--build-arg", "FROM_NAME=small", "--build-arg", "GREETING=hi")
	}
	first, log := build(everything)
	contains(t, "the log", log, "this is its own program")
	b := s.of("app")
	b.want(`echo $OLD, $SAID, ${GREETING:-no arg}, ${PATH%%:*}, $PWD; stat -c %U .; cat first`, "kept, hi from amd64, no arg, /opt/bin, /home/app/work\napp\n1234\nrun")
	b.want(`cd /srv; stat -c '%n %a %U %G' *`, "a.txt 640 app extra\ninner 640 app extra")
	b.want(`stat -c '%n %F %u' /opt/* /unpacked/tmp/file; cat /etc/motd /seen`, "/opt/link regular file 7\n/opt/tool regular file 7\n/unpacked/tmp/file regular file 5\n\"hi\"\ninner\nbuilt\nshell")
	b.want(`ls /emptied /brief; for f in /removed /mnt /scratch /var/cache/x /.airlock*; do [ ! -e $f ] || echo $f; done`, "/brief:\nkept\n\n/emptied:\nnew")
	b.want("stat -c %a /tmp /tmp/file", "1777\n600")
	c := s.template("app").Config
	equal(t, "what is recorded", jsonOf(t, []any{c.Cmd, c.Entrypoint[len(c.Entrypoint)-1], c.ExposedPorts, c.Volumes, c.Labels, c.Healthcheck, c.StopSignal}),
		`[["serve"],"run it",["53/udp","80/tcp"],["/data"],{"team":"a"},["CMD-SHELL","true"],"SIGINT"]`)

	// Saved on Windows, and checked out anew.
	check(t, os.Chtimes(dir+"/a.txt", time.Now(), time.Now().Add(time.Hour)))
	again, log := build("\uFEFF" + strings.ReplaceAll(everything, "\n", "\r\n"))
	equal(t, "the same version", again, first)
	equal(t, "sandboxes started", strings.Count(log, "started the sandbox"), 0)
	steps := strings.Count(log, "cached")

	changed, log := build(strings.Replace(everything, "id -u >first", "echo changed >first", 1))
	equal(t, "steps cached", strings.Count(log, "cached"), steps-1)
	s.of("app@"+changed).want("cat first", "changed\nrun")

	t.Run("on a template that has a layer", func(t *testing.T) {
		s := s.in(t)
		s.build("more", "--dockerfile", files(t, "Dockerfile", "FROM app\nRUN rm first && touch second\n"))
		b := s.of("more")
		b.want("ls; ls /brief; test ! -e /removed", "second\nkept")
		if inLab {
			s.own(must(s.Client.CreateSandbox(s.ctx, &airlockv1.CreateSandboxRequest{FromSnapshot: b.snapshot().Id}))(t)).want("cat /opt/tool", "built")
		}
	})

	t.Run("builds take turns at the tenant's quota", func(t *testing.T) {
		s := s.in(t)
		shared(t).ok("tenant", "set", tenant, "--sandboxes", fmt.Sprint(len(s.json("GET", "/v1/sandboxes", "")["sandboxes"].([]any))+1))
		var builds []string
		for _, name := range []string{"one", "two"} {
			builds = append(builds, s.ok(building(name, "--detach", "--dockerfile", files(t, "Dockerfile", "FROM small\nRUN touch "+name))...))
		}
		for _, id := range builds {
			contains(t, id, s.ok("template", "log", id), "sha256:")
		}
	})

	t.Run("failures", func(t *testing.T) {
		s := s.in(t)
		for text, words := range map[string][]string{
			"FROM small\n\nRUN echo some output; exit 7":                                    {"at line 3", "RUN echo some output", "exited with 7", "| some output"},
			"FROM small\nCOPY secret.txt /":                                                 {"at line 2", `no "secret.txt"`},
			"FROM small\nCOPY ../../../etc/passwd /":                                        {"at line 2", "the context has no"},
			"FROM small\nRUN --mount=type=ssh true":                                         {"line 2", "not supported"},
			"FROM small\nARG P=\"" + strings.Repeat("1 ", 20000) + "\"\nEXPOSE $P $P $P $P": {"at line 3", "more ports"},
			"FROM small\nRUN true\nFLY away":                                                {"line 3", "unknown instruction"},
			"FROM small\nRUN --mount=type=secret,id=X,required true":                        {"at line 2", "--secret X=NAME"},
		} {
			check(t, os.WriteFile(dir+"/Dockerfile", []byte(text), 0o644))
			s.fails(building("app", "--dockerfile", filepath.Join(dir, "Dockerfile")), words...)
		}
		equal(t, "the version in place", s.template("app").Digest, changed)
		equal(t, "sandboxes left by builds", strings.Contains(s.ok("ls"), "airlock.build"), false)
	})
}

func TestBuildsReachOnlyWhatIsAllowed(t *testing.T) {
	h := startHosts(t)
	_, s := shared(t).tenant()
	s.setSecret("TOKEN", value, "--host", "api.test")
	text := fmt.Sprintf(`FROM base
ADD --checksum=sha256:%x https://files.test/greeting /opt/
RUN --mount=type=secret,id=T curl -fsS -H "Authorization: $(cat /run/secrets/T)" https://api.test/ >/opt/answer
RUN --network=none ! curl -s https://files.test/offline
`, sha256.Sum256([]byte("hello from files.test")))
	flags := []string{"--allow", "files.test", "--secret", "T=TOKEN"}
	s.build(append(flags, "online", "--dockerfile", files(t, "Dockerfile", text))...)
	requests := h.take()
	equal(t, "requests", len(requests), 2)
	equal(t, "what the host got", requests[1].Header.Get("Authorization"), value)
	b := s.of("online")
	b.want("cat /opt/greeting /opt/answer; env | grep -c airlock_secret; [ ! -e /run/secrets ]", "hello from files.testhello from api.test0")
	equal(t, "the build's rules are not the template's", b.curl("https://files.test/"), "exit 6")

	s.fails(building("online", "--dockerfile", files(t, "Dockerfile", "FROM base\nRUN curl -sS https://denied.test/")), "line 2", "--allow 'denied.test'")
	h.received()
}
