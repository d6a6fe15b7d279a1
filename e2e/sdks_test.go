package e2e

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/testenv"
)

// Each scenario is a function in testdata/sdk.py and in testdata/sdk.mjs. It gets a sandbox, and returns what it saw.
var sdkScenarios = []struct {
	name  string
	flaky bool
	want  string
}{
	{name: "commands", want: `[3, "out\n", "err\n", "a b; $x\n", "1 /tmp\n", "FED", 0, [124, true], ["aaaaa", true],
		"the command ended with status 2\nwhy"]`},
	{name: "streaming", want: `["first\n€\u2028\ufffd", [255, 0, 10]]`},
	{name: "processes", want: `["one\n", "two\n", 143, 0]`},
	{name: "terminal", want: `["24 80", "50 132", 7]`},
	{name: "files", want: `["\ufeffé\r\n", [0, 255], [7, 384, "FILE"], ["a &?#%+.txt", "b"], [true, false], "é",
		"\ufeffé\r\n", ["STARTED", "CREATED"], 1500]`},
	{name: "ports", want: `["served"]`},
	{name: "rules", want: `[["sdk.test"], 1, ["sdk.test"], ["bad.test"], [], "REFUSED"]`},
	{name: "errors", want: `[["NotFoundError", "TEMPLATE_NOT_FOUND", false, true],
		["NotFoundError", "FILE_NOT_FOUND", false, true], ["InvalidArgumentError", "INVALID_ARGUMENT", false, true],
		["InvalidArgumentError", "", false, true], ["AuthenticationError", "UNAUTHENTICATED", false, true],
		["UnavailableError", "", false, true], ["LimitError", "TOO_LARGE", false, true],
		["InvalidArgumentError", "INVALID_ARGUMENT", false, true]]`},
	{name: "interruptions", want: `[137, "SANDBOX_SUSPENDED", true, 5]`},
	{name: "branches", flaky: true, want: `[1, 3, ["before", "before"], "after", "before", 0]`},
	{name: "volumes", flaky: true, want: `[["kept"], "VOLUME_IN_USE", "42\n", []]`},
	{name: "output", flaky: true, want: `[true, false, "once\n", true]`},
	{name: "input", flaky: true, want: `[true]`},
	{name: "transfers", flaky: true, want: `[true, true, ["copy"]]`},
}

func TestSDKs(t *testing.T) {
	onHost(t)
	python := inTestBin(t, "python/bin/python")
	beside(t)
	toSync := exec.Command("sed", "-E", "-f", "../tools/sdk/python/to-sync.sed", "testdata/sdk.py")
	dir := files(t,
		"with_asyncio.py", string(must(os.ReadFile("testdata/sdk.py"))(t)),
		"without.py", string(must(toSync.Output())(t)),
		"sdk.mjs", string(must(os.ReadFile("testdata/sdk.mjs"))(t)))
	check(t, testenv.InstallSDKs(t.Context(), dir))

	for _, sdk := range []struct{ name, program, script string }{
		{"Python", python, "without.py"},
		{"asyncio", python, "with_asyncio.py"},
		{"TypeScript", "node", "sdk.mjs"},
	} {
		t.Run(sdk.name, func(t *testing.T) {
			_, s := shared(t).tenant()
			b := s.create(&airlockv1.CreateSandboxRequest{})
			for _, scenario := range sdkScenarios {
				t.Run(scenario.name, func(t *testing.T) {
					s := s.in(t)
					proxy, url := s.throughFlakyProxy()
					if !scenario.flaky {
						url = s.Access.URL
					}
					script := filepath.Join(dir, sdk.script)
					saw := s.program("env", "AIRLOCK_URL="+url, sdk.program, script, scenario.name, b.Id, t.TempDir())
					if got, want := plainJSON(t, saw), plainJSON(t, scenario.want); got != want {
						t.Errorf("it saw %s\nwant   %s", got, want)
					}
					equal(t, "met faults", proxy.lostAnswers.Load() > 0, scenario.flaky)
				})
			}
			equal(t, "sandboxes left", len(s.list()), 1)
		})
	}
}

func plainJSON(t *testing.T, text string) string {
	t.Helper()
	var value any
	check(t, json.Unmarshal([]byte(text), &value))
	return string(must(json.Marshal(value))(t))
}

// runPythonOf runs the Python blocks of a page as one program, with the wheel installed.
func (s *stack) runPythonOf(page string) string {
	s.t.Helper()
	var program strings.Builder
	for _, rest := range strings.Split(string(must(os.ReadFile(page))(s.t)), "```python\n")[1:] {
		block, _, _ := strings.Cut(rest, "```")
		program.WriteString(block)
	}
	dir := files(s.t, "page.py", program.String())
	inTestBin(s.t, "")
	check(s.t, testenv.InstallSDKs(s.ctx, dir))
	return s.python(dir + "/page.py")
}

func TestThePythonInTheREADME(t *testing.T) {
	beside(t)
	_, s := shared(t).tenant()
	equal(t, "printed", s.runPythonOf("../README.md"), "42")
	equal(t, "sandboxes left", len(s.list()), 0)
}

func TestTheTutorial(t *testing.T) {
	h := serveWheels(t)
	git := h.serveGit()
	work := files(t,
		"requirements.txt", "cycler\n",
		"calc.py", "def add(a, b):\n    return a - b\n",
		"test_calc.py", "import unittest, cycler, calc\n"+
			"class Test(unittest.TestCase):\n    def test_add(self): self.assertEqual(calc.add(2, 3), 5)\n")
	git("--git-dir=repo.git", "--work-tree", work, "add", ".")
	git("--git-dir=repo.git", "--work-tree", work, "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-m", "Add")

	_, s := shared(t).tenant()
	s.setSecret("GIT_TOKEN", value, "--host", "example.com")
	said := s.runPythonOf("../docs/tutorial.md")
	kept := s.list()
	if len(kept) != 1 {
		t.Fatalf("%d sandboxes are left, want one", len(kept))
	}
	contains(t, "printed", said, "kept "+kept[0].Id)
	s.own(kept[0]).want("tail -1 /work/repo/calc.py", "return a + b")
}
