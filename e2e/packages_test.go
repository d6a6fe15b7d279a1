package e2e

import (
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/testenv"
)

func TestIDsMayBeShortened(t *testing.T) {
	beside(t)
	_, s := shared(t).tenant()
	b := s.create(&airlockv1.CreateSandboxRequest{})
	s.ok("cp", files(t, "a", "text")+"/a", b.Id[:1]+":")
	equal(t, "a command's own words stay", s.ok("exec", b.Id[:1], "--", "sh", "-c", "cat a; echo $0", b.Id[:1]), "text"+b.Id[:1])
	contains(t, "completions", s.ok("__complete", "exec", b.Id[:2]), b.Id+"\tbase, running")
	contains(t, "the version", s.ok("--version"), s.json("GET", "/v1/server", "")["version"].(string))
	// Ids have 32 letters, so some two soon start alike.
	seen := map[byte]bool{b.Id[0]: true}
	for b = s.create(&airlockv1.CreateSandboxRequest{}); !seen[b.Id[0]]; b = s.create(&airlockv1.CreateSandboxRequest{}) {
		seen[b.Id[0]] = true
		b.suspend()
	}
	s.fails([]string{"rm", b.Id[:1]}, "starts several ids")
	s.ok("rm", b.Id[:15])
	s.fails([]string{"get", b.Id[:15]}, "there is no sandbox")
}

func TestPackages(t *testing.T) {
	testenv.NeedFull(t)
	inTestBin(t, "")
	dir := t.TempDir()
	run := func(s *stack, script string) string {
		cmd := exec.CommandContext(s.ctx, "sh", "-ec", script, must(filepath.Abs(".."))(t))
		cmd.Dir, cmd.Env = dir, slices.Clone(s.Env)
		r := finish(t, cmd)
		equal(t, script+"\n"+r.stderr, r.status, 0)
		return strings.TrimSpace(r.stdout)
	}
	s := unstarted(t, dir+"/home", mocks.Settings...)
	// There is no network here, so it borrows the tools that build the SDKs.
	s.Env = append(s.Env, "TOOLS="+inTestBin(t, ""))
	run(s, `git -c safe.directory='*' clone -q "file://$0" clone; make -s -C clone dist TEST_BIN="$TOOLS"
		test -s clone/dist/airlock_sdk-*.whl; test -s clone/dist/airlock-sdk-*.tgz
		mv clone/bin built; mkdir tarball; tar -xf clone/dist/*.tar.gz -C tarball --strip-components 1; dpkg-deb -x clone/dist/*.deb deb
		dpkg --compare-versions "$(dpkg-deb -f clone/dist/*.deb Version)" gt 0; rm -r clone
		test -s deb/usr/share/bash-completion/completions/airlock; grep -q '^ExecStart=/usr/bin/airlock up' deb/lib/systemd/system/airlock.service`)
	for _, bin := range []string{"built", "tarball/bin", "deb/usr/bin"} {
		equal(t, bin, run(s, "PATH=$PWD/"+bin+":$PATH; airlock up --detach >&2; airlock run -- python3 -c 'print(6 * 7)'; airlock down >&2"), "42")
	}
}
