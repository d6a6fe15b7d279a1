package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

// vmmVersion is what the program that runs the sandbox says of itself.
func (b *box) vmmVersion() string {
	b.t.Helper()
	program := fmt.Sprintf("/proc/%d/exe", must(b.VMM(b.Id))(b.t).PID())
	return strings.Fields(string(must(exec.Command(program, "--version").Output())(b.t)))[1]
}

func TestUpgradingFirecrackerStrandsNoSandbox(t *testing.T) {
	older := os.Getenv("AIRLOCK_TEST_OLDER_FIRECRACKER")
	if older == "" {
		t.Skip("it needs two versions of Firecracker, which `make lab OLDER_FIRECRACKER_DIR=...` has")
	}
	s := private(t, "AIRLOCK_FIRECRACKER_DIR="+older)
	check(t, s.FillPool(s.ctx, 0))
	b := s.create(&airlockv1.CreateSandboxRequest{}).withMind()
	b.tell("a", "a")
	before := b.vmmVersion()
	b.suspend()
	check(t, s.Down())

	s.Env = slices.DeleteFunc(s.Env, func(pair string) bool { return strings.HasPrefix(pair, "AIRLOCK_FIRECRACKER_DIR=") })
	s.Env = append(s.Env, "AIRLOCK_FIRECRACKER_DIR="+os.Getenv("AIRLOCK_FIRECRACKER_DIR"))
	check(t, s.Up())
	b.tell("b", "ab")
	b.suspend()
	b.tell("c", "abc")
	equal(t, "the version that it resumed on", b.vmmVersion(), before)
	s.ok("restart", b.Id)
	equal(t, "it is on "+before+" after a restart", b.vmmVersion() == before, false)
}
