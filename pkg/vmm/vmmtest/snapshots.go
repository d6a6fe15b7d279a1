package vmmtest

import (
	"context"
	"crypto/sha256"
	"io"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/sparse"
)

const dropCaches = "echo 3 >/proc/sys/vm/drop_caches; "

func (s *suite) hashData(t *testing.T, dir string) string {
	t.Helper()
	h := sha256.New()
	h.Write(must(os.ReadFile(filepath.Join(dir, machine.StateFile)))(t))
	for _, pin := range layer.PinsIn(dir) {
		l := must(s.host.Layers().Read(pin))(t)
		defer l.Close()
		must(io.Copy(h, io.NewSectionReader(l, 0, l.Size())))(t)
	}
	return string(h.Sum(nil))
}

func (s *suite) clonesAreApart(t *testing.T) {
	before := s.hashData(t, s.origin)
	a, b := s.restore(t, s.origin), s.restore(t, s.origin)
	sh(t, a, "echo a >/root/origin; echo a >/dev/shm/own; sync")
	want(t, b, "echo 3 >/proc/sys/vm/drop_caches; cat /root/origin; ls /dev/shm", "saved")
	want(t, a, "echo 3 >/proc/sys/vm/drop_caches; cat /root/origin /dev/shm/own", "a\na")
	if s.hashData(t, s.origin) != before {
		t.Error("a clone changed its origin")
	}
}

const fill = "head -c 2M /dev/urandom >"

func (s *suite) snapshotsAccumulate(t *testing.T) {
	m := s.restore(t, s.origin)
	pid := sh(t, m, fill+"/dev/shm/first; sleep 9999 >/dev/null 2>&1 & echo $!")
	sh(t, m, "head -c 40M /dev/zero | tr '\\0' x >/dev/shm/ballast")
	save(t, m, t.TempDir())
	const sums = "md5sum /dev/shm/first /dev/shm/second /root/unsynced"
	expected := sh(t, m, fill+"/dev/shm/second; "+fill+"/root/unsynced; "+sums)
	second := t.TempDir()
	changed := save(t, m, second)
	if exact := must(sparse.ExactHoles(second))(t); changed < 4<<20 || exact && changed > 20<<20 {
		t.Errorf("%d bytes changed, want the 4 MiB written since the last save and none of the 40 before it", changed)
	}
	check(t, m.Destroy())

	restored := s.restore(t, second)
	want(t, restored, sums, expected)
	want(t, restored, "cat /proc/"+pid+"/comm", "sleep")
}

func (s *suite) interruptedSnapshot(t *testing.T) {
	m := s.restore(t, s.origin)
	expected := sh(t, m, fill+"/dev/shm/data; md5sum /dev/shm/data")
	check(t, m.VM().Pause(bounded(t)))
	// Ever later deadlines, until one capture gets through.
	for wait := time.Millisecond; ; wait *= 4 {
		dir := t.TempDir()
		memory := must(sparse.Create(filepath.Join(dir, "memory"), m.Spec().MemoryBytes()))(t)
		ctx, cancel := context.WithTimeout(t.Context(), wait)
		_, err := m.VM().Snapshot(ctx, filepath.Join(dir, "state"), memory)
		cancel()
		memory.Close()
		if err == nil {
			break
		}
		if wait > patience {
			t.Fatal(err)
		}
	}
	saved := t.TempDir()
	save(t, m, saved)
	want(t, s.restore(t, saved), "md5sum /dev/shm/data", expected)
}
