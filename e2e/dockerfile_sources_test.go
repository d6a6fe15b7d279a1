package e2e

import (
	"net/http/cgi"
	"os/exec"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
)

func TestDockerfileSources(t *testing.T) {
	h := startHosts(t)
	_, s := shared(t).tenant()
	forge := files(t, "repo/top", "top", "repo/docs/page", "page")
	git := func(args ...string) string {
		args = append([]string{"-C", forge + "/repo", "-c", "user.name=a", "-c", "user.email=a@example.com"}, args...)
		return strings.TrimSpace(string(must(exec.Command("git", args...).Output())(t)))
	}
	git("init", "-q", "-b", "main")
	git("add", ".")
	git("commit", "-qm", "first")
	git("clone", "-q", "--bare", ".", "../app.git")
	h.Handle("/git/", &cgi.Handler{Path: git("--exec-path") + "/git-http-backend", Root: "/git",
		Env: []string{"GIT_PROJECT_ROOT=" + forge, "GIT_HTTP_EXPORT_ALL=1"}})

	image := imageOf(t, v1.Config{OnBuild: []string{"COPY trigger /", "ENV TRIGGERED=yes"}}, busybox(t))
	s.build("parent", "--image", save(t, image), "--memory", "128M")
	// No instruction of its own reads the context.
	s.build("child", "--dockerfile", files(t, "Dockerfile", "FROM parent\n", "trigger", "pulled"))
	equal(t, "the triggers that it passes on", len(s.template("child").Config.OnBuild), 0)

	dir := files(t, "a/x.txt", "", "a/b/y.txt", "", "a/b/z.log", "", "c/w.log", "", "Dockerfile", `FROM child AS first
COPY --parents a/./**/*.txt c/w.log /parents/
COPY --exclude=**/*.log --chmod=go-rx,u+X a /excluded/
ADD --checksum=`+git("rev-parse", "HEAD")+` https://forge.test/git/app.git#main:docs /docs
ONBUILD COPY --from=first --parents --exclude=**/y.txt /parents/./**/*.txt /again/
FROM first
`)
	s.build("sources", "--dockerfile", dir, "--allow", "forge.test")
	b := s.of("sources")
	b.want("cat /trigger /docs/page; echo $TRIGGERED", "pulledpageyes")
	b.want("echo $(busybox find /parents /excluded /again /docs -type f | busybox sort)",
		"/again/x.txt /docs/page /excluded/b/y.txt /excluded/x.txt /parents/b/y.txt /parents/c/w.log /parents/x.txt")
	b.want("busybox stat -c %a /excluded/b /excluded/x.txt", "700\n600")
	s.fails(building("sources", "--dockerfile", files(t, "a", "", "Dockerfile", "FROM child\nCOPY --chmod=u+q a /\n")), "line 2", "not a mode")
}
