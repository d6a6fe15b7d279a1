package cache

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
)

func TestCache(t *testing.T) {
	dir := t.TempDir()
	var perEntry int64
	beyond := func(dirs []string, _ int64) int64 { return perEntry * int64(len(dirs)) }
	stale := filepath.Join(dir, "1-an-earlier-boot", "x")
	c, err := Open(dir, "", 5<<19, beyond)
	if err = errors.Join(err, os.MkdirAll(stale, 0o700)); err != nil {
		t.Fatal(err)
	}
	fills := 0
	get := func(name string) *Entry {
		e, err := c.Get(t.Context(), name, func(dir string) error {
			fills++
			return os.WriteFile(filepath.Join(dir, "data"), make([]byte, 1<<20), 0o600)
		})
		if err != nil {
			t.Error(err)
		}
		return e
	}
	want := func(names string) {
		t.Helper()
		if got := fmt.Sprint(slices.Sorted(slices.Values(c.Names())), fills); got != names {
			t.Errorf("got %s, want %s", got, names)
		}
	}
	var callers sync.WaitGroup
	for range 8 {
		callers.Go(func() { get("a").Release() })
	}
	callers.Wait()
	held := get("a")
	get("b").Release()
	get("c").Release()
	want("[a c] 3") // The oldest is in use.
	held.Release()
	get("d").Release()
	want("[a d] 4")
	if _, err := c.Get(t.Context(), "e", func(string) error { return os.ErrInvalid }); err == nil {
		t.Error("a failed fill made an entry")
	}
	if c, err = Open(dir, "", 5<<19, beyond); err != nil {
		t.Fatal(err)
	}
	want("[a d] 4")
	if _, err := os.Stat(stale); err == nil {
		t.Error("what an earlier boot left is still there")
	}
	perEntry = 1 << 20
	c.Trim()
	want("[d] 4")
	if c, err = Open(dir, "a rebuilt image", 5<<19, beyond); err != nil {
		t.Fatal(err)
	}
	want("[] 4")
}
