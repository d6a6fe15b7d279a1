package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/airlock/airlock/pkg/testenv"
)

// Go's fuzzer cannot reach the parsers in other languages, so each has a script that makes its own seeded inputs.
func TestFuzzParsersInOtherLanguages(t *testing.T) {
	python := inTestBin(t, "python/bin/python")
	beside(t)
	inputs := "1000"
	if os.Getenv("AIRLOCK_TEST_FULL") != "" {
		inputs = "10000"
	}
	dir := t.TempDir()
	check(t, os.CopyFS(dir, os.DirFS("testdata/fuzz_parsers")))
	check(t, testenv.InstallSDKs(t.Context(), dir))
	rewriter := must(filepath.Abs("../deployments/templates/code-interpreter-v1/imports.cjs"))(t)
	for _, args := range [][]string{
		{python, "events.py", inputs},
		{"node", "events.mjs", inputs},
		{"node", "imports.mjs", inputs, rewriter},
	} {
		cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
		cmd.Dir = dir
		if r := finish(t, cmd); r.status != 0 {
			t.Errorf("%s: %s", args[1], r.stderr)
		}
	}
}
