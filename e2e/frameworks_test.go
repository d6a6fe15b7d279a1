package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/testenv"
)

// framework is the folder in which tools/setup/test-frameworks has installed one.
func framework(t *testing.T, name string) string {
	testenv.NeedFull(t)
	dir := inTestBin(t, "frameworks/"+name)
	if _, err := os.Stat(dir + "/installed"); err != nil {
		t.Skip("it is not installed; `make test-full` does that, given Python 3.12 or micromamba")
	}
	return dir
}

// slowTenant has time for a whole suite.
func slowTenant(t *testing.T) *stack {
	_, s := shared(t).tenant()
	return s.slowlyIn(t)
}

// pytest checks the counts too, since a suite that skips its tests also succeeds.
func (s *stack) pytest(environment, file, counts string) {
	s.t.Helper()
	report := s.program("env", "OPENAI_AGENTS_DISABLE_TRACING=1", "LANGSMITH_TRACING=false",
		"XDG_DATA_HOME="+s.t.TempDir(), "XDG_CACHE_HOME="+s.t.TempDir(),
		environment+"/bin/python", "-m", "pytest", "-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider",
		"-o", "asyncio_mode=auto", "--basetemp", s.t.TempDir(), "testdata/frameworks/"+file)
	summary := report[strings.LastIndex(report, "\n")+1:]
	s.t.Log(summary)
	if !strings.HasPrefix(summary, counts) || strings.Contains(summary, "skipped") {
		s.t.Errorf("want %s:\n%s", counts, report)
	}
}

func TestFrameworksInPython(t *testing.T) {
	for name, counts := range map[string]string{
		"openai":    "7 passed",
		"langchain": "86 passed",
		"inspect":   "42 passed, 8 xfailed",
		"oldest":    "5 passed",
	} {
		t.Run(name, func(t *testing.T) {
			environment := framework(t, name)
			s := slowTenant(t)
			s.pytest(environment, "test_"+name+".py", counts)
			equal(t, "sandboxes left", s.ok("ls", "--json"), "[]")
		})
	}
}

func TestFrameworksInJavaScript(t *testing.T) {
	for _, name := range []string{"computesdk", "oldest"} {
		t.Run(name, func(t *testing.T) {
			packages := framework(t, "npm") + "/node_modules"
			s := slowTenant(t)
			script := name + ".mjs"
			dir := files(t, script, string(must(os.ReadFile("testdata/frameworks/"+script))(t)))
			check(t, os.Symlink(packages, dir+"/node_modules"))
			s.program("node", filepath.Join(dir, script))
			equal(t, "sandboxes left", s.ok("ls", "--json"), "[]")
		})
	}
}

func TestInspectComposeTask(t *testing.T) {
	environment := framework(t, "inspect")
	s, h := withMirror(t)
	b := s.create(&airlockv1.CreateSandboxRequest{})
	h.serveImages(b)
	s.ok("rm", b.Id)
	s.pytest(environment, "test_inspect_compose.py::test_without_the_template", "1 passed")
	s.ok("template", "install", "docker", "--build-arg", "BASE=mirrored")
	s.pytest(environment, "test_inspect_compose.py::test_two_services", "1 passed")
	equal(t, "sandboxes left", s.ok("ls", "--json"), "[]")
}
