package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/testenv"
)

// TestUpgrade stores data with each release's programs, and upgrades to today's in both documented ways.
func TestUpgrade(t *testing.T) {
	onHost(t)
	if inLab {
		t.Skip("the lab's host has only today's programs, kernel and base template")
	}
	serveTheWitness(t)
	today := must(testenv.Bin())(t)
	for _, commit := range releasedCommits(t) {
		release := must(filepath.Abs(filepath.Join("../.build/releases", commit, "bin")))(t)
		if _, err := os.Stat(release); err != nil {
			t.Fatalf("the release %s is not built; `make releases` builds it: %v", commit, err)
		}
		t.Run(commit[:7], func(t *testing.T) {
			t.Run("rolling", func(t *testing.T) { upgradeAFleet(t, release, today) })
			t.Run("down and up", func(t *testing.T) { upgradeAStack(t, release, today) })
		})
	}
}

func releasedCommits(t *testing.T) (commits []string) {
	list := must(os.ReadFile("../tools/compat/releases"))(t)
	for line := range strings.Lines(string(list)) {
		line, _, _ = strings.Cut(line, "#")
		commits = append(commits, strings.Fields(line)...)
	}
	if len(commits) == 0 {
		t.Fatal("tools/compat/releases lists no commit")
	}
	return commits
}

// upgradeAFleet replaces one service at a time, in the order of docs/operating.md, so old and new ones meet.
func upgradeAFleet(t *testing.T, release, today string) {
	beside(t)
	f := startFleet(t, []string{"a"}, testenv.Programs(release))
	f.allowTimeForAnUpgrade()
	f.second.allowTimeForAnUpgrade()
	check(t, f.AddBuilder("1"))
	f.UsePrograms(release)
	data := storeWithRelease(f.stack, release)
	runningVMM := must(f.Host("a").VMM(data.running.Id))(t).PID()
	pausedVMM := must(f.Host("a").VMM(data.paused.Id))(t).PID()

	for _, name := range []string{
		"scheduler-1", "scheduler-2", "broker-1", "broker-2", "gateway-1", "gateway-2",
		"worker-a", "egress-a", "builder-1",
	} {
		t.Log("upgrading", name)
		part := f.Parts[name]
		wantProgramFrom(t, part.Process.PID(), release)
		check(t, part.Upgrade(today))
		wantProgramFrom(t, part.Process.PID(), today)
		f.awaitControlPlane()
		data.awaitSecretInjected()
		check(t, f.cycle())
		if name == "scheduler-2" {
			// Today's schedulers give the release's worker the orders that move memory.
			data.moveThroughTheStore()
		}
	}

	equal(t, "the running sandbox's VMM", must(f.Host("a").VMM(data.running.Id))(t).PID(), runningVMM)
	equal(t, "the paused sandbox's VMM", must(f.Host("a").VMM(data.paused.Id))(t).PID(), pausedVMM)
	equal(t, "the running sandbox", data.running.state(), airlockv1.Sandbox_RUNNING)
	equal(t, "the paused sandbox", data.paused.state(), airlockv1.Sandbox_PAUSED)
	equal(t, "the running sandbox's history", fmt.Sprint(data.running.history()), "[CREATED]")
	check(t, f.Host("a").DropCaches())
	data.wantWhole()
	data.wantReleasedClientsToWork()
}

// upgradeAStack does as docs/stack.md says: install the new programs, then `airlock down` and `airlock up`.
func upgradeAStack(t *testing.T, release, today string) {
	beside(t)
	s := private(t, testenv.Programs(release), "AIRLOCK_LISTEN="+testenv.FreeAddress())
	s.allowTimeForAnUpgrade()
	s.ok("pool", "set", "base", "0")
	data := storeWithRelease(s, release)
	wantProgramFrom(t, must(s.Service("worker"))(t).PID(), release)

	s.UsePrograms(today)
	s.ok("down")
	<-s.Supervisor().Done()
	check(t, s.DropCaches())
	check(t, s.Up())

	wantProgramFrom(t, must(s.Service("worker"))(t).PID(), today)
	eventually(t, "the tenant's client has connected again", func() bool {
		_, err := data.running.get()
		return err == nil
	})
	equal(t, "the sandbox that was running", data.running.state(), airlockv1.Sandbox_SUSPENDED)
	data.wantWhole()
}

// allowTimeForAnUpgrade replaces the usual deadline, since one upgrade does the work of several tests.
func (s *stack) allowTimeForAnUpgrade() {
	ctx, cancel := context.WithTimeout(s.t.Context(), 8*patience)
	s.t.Cleanup(cancel)
	s.ctx = ctx
}

func wantProgramFrom(t *testing.T, pid int, bin string) {
	t.Helper()
	running := must(os.Readlink(fmt.Sprintf("/proc/%d/exe", pid)))(t)
	equal(t, "the program that runs", running, must(filepath.EvalSymlinks(filepath.Join(bin, "airlockd")))(t))
}
