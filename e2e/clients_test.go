package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// inTestBin is something that `make test` has put beside the programs.
func inTestBin(t *testing.T, name string) string {
	if inLab {
		t.Skip("the lab has no other clients, and they add nothing of a VMM's")
	}
	return filepath.Join(os.Getenv("AIRLOCK_TEST_BIN"), name)
}

// program runs one of a user's own, after `eval "$(airlock env)"`. It must succeed.
func (s *stack) program(args ...string) string {
	s.t.Helper()
	cmd := exec.CommandContext(s.ctx, "sh", append([]string{"-c", `eval "$("$0" env --current)" && exec "$@"`, inTestBin(s.t, "airlock")}, args...)...)
	cmd.Env = append(slices.Clone(s.Env), "PYTHONDONTWRITEBYTECODE=1")
	for _, name := range []string{"SSL_CERT_FILE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"} {
		if len(compose) > 0 {
			cmd.Env = append(cmd.Env, name+"="+os.Getenv("AIRLOCK_CA_FILE"))
		}
	}
	r := finish(s.t, cmd)
	if r.status != 0 {
		s.t.Fatalf("%q: status %d\n%s%s", args, r.status, r.stdout, r.stderr)
	}
	return strings.TrimSpace(r.stdout)
}

func (s *stack) python(args ...string) string {
	s.t.Helper()
	return s.program(append([]string{inTestBin(s.t, "python/bin/python")}, args...)...)
}

// node runs a copy of a script from testdata, in a folder that has the pinned packages.
func (s *stack) node(script string, args ...string) string {
	s.t.Helper()
	packages := inTestBin(s.t, "npm/node_modules")
	dir := s.t.TempDir()
	// With all the others, since a script may import its neighbours.
	check(s.t, os.CopyFS(dir, os.DirFS("testdata")))
	check(s.t, os.Symlink(packages, dir+"/node_modules"))
	return s.program(append([]string{"node", filepath.Join(dir, script)}, args...)...)
}
