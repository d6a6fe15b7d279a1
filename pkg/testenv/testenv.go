// Package testenv gives tests the real parts that they run on: the built
// programs, a kernel, the base image and a folder to keep machines in.
package testenv

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/airlock/airlock/pkg/guestkit"
)

// Bin is the folder of the programs under test. `make test` and the lab name it
// in AIRLOCK_TEST_BIN; under a bare `go test` they are built here.
var Bin = sync.OnceValues(func() (string, error) {
	if dir := os.Getenv("AIRLOCK_TEST_BIN"); dir != "" {
		return dir, nil
	}
	mod, err := exec.CommandContext(context.Background(), "go", "env", "GOMOD").Output()
	if err != nil {
		return "", err
	}
	root := filepath.Dir(strings.TrimSpace(string(mod)))
	dir := filepath.Join(root, ".build/test-bin")
	if out, err := exec.CommandContext(context.Background(), "make", "-C", root, "build", "BIN="+dir).CombinedOutput(); err != nil {
		return "", fmt.Errorf("make build: %w\n%s", err, out)
	}
	return dir, nil
})

// Config is the environment's settings, with the agent under test.
func Config() (guestkit.Config, error) {
	bin, err := Bin()
	if err != nil {
		return guestkit.Config{}, err
	}
	c, err := guestkit.FromEnv(os.Stderr)
	c.MayDownload = false
	c.Agent = filepath.Join(bin, "airlock-agent")
	return c, err
}

// Kit prepares what guests boot from, for one value of AIRLOCK_VMM.
func Kit(t testing.TB, vmm string) *guestkit.Kit {
	t.Helper()
	NeedRoot(t)
	c, err := Config()
	if err != nil {
		t.Fatal(err)
	}
	c.VMM = vmm
	kit, err := guestkit.Prepare(t.Context(), c)
	if err != nil {
		t.Fatal(err)
	}
	return kit
}

// NeedRoot fails a test that cannot run, rather than let it pass by skipping.
func NeedRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Fatal("this test needs root; `make test` uses sudo")
	}
}

// NeedFull skips a slow test, except under `make test-full`.
func NeedFull(t testing.TB) {
	t.Helper()
	if os.Getenv("AIRLOCK_TEST_FULL") == "" {
		t.Skip("slow; `make test-full` runs it")
	}
}
