package vmmtest

import (
	"bytes"
	"context"
	"crypto/sha256"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/airlock/airlock/pkg/sparse"
)

func hashData(t *testing.T, dir string) string {
	t.Helper()
	h := sha256.New()
	for _, e := range must(os.ReadDir(dir))(t) {
		f := must(os.Open(filepath.Join(dir, e.Name())))(t)
		defer f.Close()
		for _, x := range must(sparse.Extents(f))(t) {
			data := must(io.ReadAll(io.NewSectionReader(f, x.Offset, x.Length)))(t)
			// Reading a hole can make it look like data, so zeros do not count.
			for page := range slices.Chunk(data, sparse.PageSize) {
				if len(bytes.TrimLeft(page, "\x00")) > 0 {
					h.Write(page)
				}
			}
		}
	}
	return string(h.Sum(nil))
}

func (s *suite) clonesAreApart(t *testing.T) {
	before := hashData(t, s.origin)
	a, b := s.restore(t, s.origin), s.restore(t, s.origin)
	sh(t, a, "echo a >/root/origin; echo a >/dev/shm/own; sync")
	want(t, b, "echo 3 >/proc/sys/vm/drop_caches; cat /root/origin; ls /dev/shm", "saved")
	want(t, a, "echo 3 >/proc/sys/vm/drop_caches; cat /root/origin /dev/shm/own", "a\na")
	if hashData(t, s.origin) != before {
		t.Error("a clone changed its origin")
	}
}

const fill = "head -c 2M /dev/urandom >"

func (s *suite) snapshotsAccumulate(t *testing.T) {
	m := s.restore(t, s.origin)
	pid := sh(t, m, fill+"/dev/shm/first; sleep 9999 >/dev/null 2>&1 & echo $!")
	save(t, m, t.TempDir())
	const sums = "md5sum /dev/shm/first /dev/shm/second /root/unsynced"
	expected := sh(t, m, fill+"/dev/shm/second; "+fill+"/root/unsynced; "+sums)
	second := t.TempDir()
	changed := save(t, m, second)
	if exact := must(sparse.ExactHoles(second))(t); changed < 6<<20 || exact && changed > int64(s.hw.MemoryMiB)<<20/4 {
		t.Errorf("%d bytes changed, want the 6 MiB that were written and far less than all memory", changed)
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
