package objects

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, s Store, key string) string {
	t.Helper()
	r, err := s.Open(t.Context(), key)
	if errors.Is(err, fs.ErrNotExist) {
		return "missing"
	}
	check(t, err)
	defer r.Close()
	data, err := io.ReadAll(r)
	check(t, err)
	return string(data)
}

func list(t *testing.T, s Store, prefix string) (keys []string, _ error) {
	for key, err := range s.List(t.Context(), prefix) {
		if err != nil {
			return nil, err
		}
		keys = append(keys, key)
	}
	return keys, nil
}

// suite is what every store must do. absent is a store of its kind that is not there.
func suite(t *testing.T, location, absent string) {
	ctx := t.Context()
	s, err := Open(ctx, location)
	check(t, err)
	file := filepath.Join(t.TempDir(), "file")
	check(t, os.WriteFile(file, []byte("whole"), 0o444))
	for range 2 {
		check(t, errors.Join(s.Put(ctx, "a/b/1", []byte("one")), s.Put(ctx, "ab/2", nil), s.PutFile(ctx, "a/c/3", file)))
	}
	check(t, errors.Join(s.Move(ctx, "a/b/1", "a/d/1"), s.Delete(ctx, "ab/2"), s.Delete(ctx, "ab/2")))
	keys, err1 := list(t, s, "a/")
	none, err2 := list(t, s, "z/")
	has, err3 := s.Has(ctx, "a/d/1")
	had, err4 := s.Has(ctx, "a/b/1")
	check(t, errors.Join(err1, err2, err3, err4))
	slices.Sort(keys)
	got := fmt.Sprintln(keys, none, has, had, read(t, s, "a/d/1"), read(t, s, "a/c/3"), read(t, s, "a/b/1"), read(t, s, "ab/2"))
	if want := "[a/c/3 a/d/1] [] true false one whole missing missing\n"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if err := s.Move(ctx, "a/b/1", "a/e/1"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("moving nothing: %v", err)
	}

	s, err = Open(ctx, absent)
	check(t, err)
	_, err1 = s.Open(ctx, "a/d/1")
	for _, err := range []error{err1, s.Put(ctx, "a/1", nil)} {
		if err == nil || errors.Is(err, fs.ErrNotExist) {
			t.Errorf("a store that is not there gave %v", err)
		}
	}
}

func TestFolder(t *testing.T) {
	dir, outside := filepath.Join(t.TempDir(), "a store"), t.TempDir()
	check(t, errors.Join(InitFolder(dir), InitFolder(dir)))
	suite(t, "file://"+strings.ReplaceAll(dir, " ", "%20"), outside)

	check(t, os.Symlink(outside, filepath.Join(dir, "link")))
	if folder(dir).Put(t.Context(), "link/x", nil) == nil {
		t.Error("a link was followed out of the store")
	}
	if InitFolder(filepath.Dir(dir)) == nil {
		t.Error("a folder in other use was taken")
	}
}

func TestBadLocations(t *testing.T) {
	for _, location := range []string{"", "relative", "file://relative/path", "gs://bucket", "s3://", "s3://key:hush@bucket", "%"} {
		if _, err := Open(t.Context(), location); err == nil || strings.Contains(err.Error(), "hush") {
			t.Errorf("%q gave %v", location, err)
		}
	}
}
