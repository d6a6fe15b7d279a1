// Package vmmtest is the one suite that every driver passes, on real VMs.
package vmmtest

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/guestkit"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/sparse"
)

// patience is for events that must come. The lab is slow.
const patience = 5 * time.Minute

type suite struct {
	kit *guestkit.Kit
	hw  machine.Hardware
	dir string
	// origin is a saved machine with the file /root/origin.
	origin string
	// host is in hostDir, and has the layers of all that is saved.
	host    *machine.Host
	hostDir string
}

// Run tests the kit's driver.
func Run(t *testing.T, kit *guestkit.Kit) {
	s := &suite{kit: kit, hw: kit.Hardware(1, 256, 128), dir: t.TempDir()}
	// The path has a comma and a space, which VMMs' options trip over.
	s.hostDir = filepath.Join(s.dir, "machines, here")
	s.openHost(t)
	t.Cleanup(func() { check(t, s.host.Clear()) })
	if !t.Run("BootAndSave", s.bootAndSave) {
		return
	}
	t.Run("PauseAndResume", s.pauseAndResume)
	t.Run("ClonesAreApart", s.clonesAreApart)
	t.Run("SnapshotsBuildOnEachOther", s.snapshotsAccumulate)
	t.Run("InterruptedSnapshotSpoilsNothing", s.interruptedSnapshot)
	t.Run("FreedMemoryGoesBack", s.freedMemory)
	t.Run("PagingOut", s.pagingOut)
	t.Run("GuestsThatOutgrowTheHost", s.outgrowing)
	t.Run("Confinement", s.confinement)
	t.Run("ControlLinkIsOneWay", s.controlLink)
	t.Run("Adoption", s.adoption)
	t.Run("MemoryAndDiskComeWhenRead", s.lazyRestore)
	t.Run("SyncedBytesOutliveTheViewServer", s.serverDeath)
	t.Run("Probe", func(t *testing.T) { check(t, kit.Probe(t.Context(), kit.Driver, t.TempDir(), patience)) })
	t.Run("Endings", s.endings)
	t.Run("FailedStartLeavesNothing", s.failedStart)
}

func must[T any](v T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		check(t, err)
		return v
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func bounded(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

func (s *suite) openHost(t *testing.T) {
	t.Helper()
	s.host = must(machine.OpenHost(t.Context(), s.hostDir, s.kit.Driver))(t)
	s.host.HardwareOf = func(string) (machine.Hardware, error) { return s.hw, nil }
}

func (s *suite) restore(t *testing.T, saved string) *machine.Machine {
	t.Helper()
	m := must(s.host.Restore(bounded(t), s.hw, saved, false))(t)
	t.Cleanup(func() { check(t, m.Destroy()) })
	return m
}

func sh(t *testing.T, m *machine.Machine, script string) string {
	t.Helper()
	out, err := m.Exec(bounded(t), &airlockv1.ExecRequest{Command: script})
	if err != nil {
		t.Fatalf("%s: %v\nconsole:\n%s", script, err, m.Console())
	}
	return strings.TrimSpace(out)
}

func want(t *testing.T, m *machine.Machine, script, output string) {
	t.Helper()
	if got := sh(t, m, script); got != output {
		t.Errorf("%s printed %q, want %q", script, got, output)
	}
}

// save returns a new folder with the machine, which carries on, and how many
// bytes of its memory had changed.
func save(t *testing.T, m *machine.Machine, dir string) (changed int64) {
	t.Helper()
	check(t, os.MkdirAll(dir, 0o700))
	check(t, m.Pause(bounded(t)))
	for _, e := range must(m.Save(bounded(t), dir))(t) {
		if e.Offset%sparse.PageSize != 0 || e.Length%sparse.PageSize != 0 {
			t.Errorf("the extent %v is not of whole pages", e)
		}
		changed += e.Length
	}
	check(t, m.Resume(bounded(t)))
	return changed
}

func awaitEnd(t *testing.T, m *machine.Machine) {
	t.Helper()
	select {
	case <-m.Done():
	case <-time.After(patience):
		t.Fatalf("the VM did not end; console:\n%s", m.Console())
	}
}
