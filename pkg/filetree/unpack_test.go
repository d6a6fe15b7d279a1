package filetree

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"
)

// archive reads lines of "f NAME", "d NAME", "s NAME TARGET" and "h NAME TARGET".
func archive(script string) []byte {
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	kinds := map[string]byte{"f": tar.TypeReg, "d": tar.TypeDir, "s": tar.TypeSymlink, "h": tar.TypeLink, "c": tar.TypeChar}
	for line := range strings.Lines(script) {
		fields := append(strings.Fields(line), "", "", "")
		h := &tar.Header{Typeflag: kinds[fields[0]], Name: fields[1], Linkname: fields[2], Mode: 0o6777}
		if h.Typeflag == tar.TypeReg {
			h.Size = 4
		}
		if w.WriteHeader(h) == nil && h.Size > 0 {
			_, _ = w.Write([]byte("evil"))
		}
	}
	_ = w.Close()
	return out.Bytes()
}

// outside describes all below top but the destination.
func outside(t *testing.T, top string) string {
	var b strings.Builder
	err := filepath.Walk(top, func(path string, info fs.FileInfo, err error) error {
		if path == top+"/dir/dest" && info.IsDir() {
			return filepath.SkipDir
		}
		if err != nil || path == top+"/dir/dest" || path == top+"/dir" {
			return err
		}
		data, _ := os.ReadFile(path)
		fmt.Fprintln(&b, path, info.Mode(), info.ModTime(), info.Sys().(*syscall.Stat_t).Nlink, string(data))
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return b.String()
}

// unpackBeside unpacks into dir/dest, and fails if anything else has changed.
func unpackBeside(t *testing.T, script string) error {
	top := t.TempDir()
	if err := errors.Join(os.MkdirAll(top+"/dir/sibling", 0o700), os.WriteFile(top+"/dir/sibling/file", []byte("mine"), 0o600)); err != nil {
		t.Fatal(err)
	}
	before := outside(t, top)
	_, err := Unpack(bytes.NewReader(archive(strings.ReplaceAll(script, "TOP", top))), Target{Dir: top + "/dir", Only: "dest"})
	if after := outside(t, top); after != before {
		t.Fatalf("the archive\n%s\nchanged\n%s\ninto\n%s", script, before, after)
	}
	return err
}

var hostile = []string{
	"f sibling/file",
	"f ../new",
	"f dest/../sibling/file",
	"f TOP/new",
	"d .",
	"s dest TOP/dir/sibling\nf dest/file",
	"s dest sibling\nd dest",
	"s dest/link ../sibling\nf dest/link/file",
	"s dest/link ../sibling\nd dest/link",
	"s dest/link ..\nf dest/link/sibling/new/deep",
	"d dest/a\ns dest/a ../sibling\nf dest/a/file",
	"h dest/hard sibling/file",
	"h dest/hard ../dir/sibling/file",
	"s dest/link ../sibling\nh dest/hard dest/link/file",
	"f dest/" + strings.Repeat("a/", 3000) + "b",
}

func TestHostileArchivesAreRefused(t *testing.T) {
	for _, script := range hostile {
		if err := unpackBeside(t, script); !errors.Is(err, ErrBadArchive) {
			t.Errorf("%.80q: got %v, want ErrBadArchive", script, err)
		}
	}
	for _, script := range []string{"s dest/link ../sibling/file\nf dest/link", "s dest/a ../sibling/file\nh dest/b dest/a\nf dest/b", "c dest/null"} {
		if err := unpackBeside(t, script); err != nil {
			t.Errorf("%q is harmless, but got %v", script, err)
		}
	}
}

func FuzzUnpack(f *testing.F) {
	for _, script := range hostile {
		f.Add(script)
	}
	f.Fuzz(func(t *testing.T, script string) {
		// Should Unpack ever be wrong, it must still stay in the test's own folder.
		if strings.Contains(script, " /") || strings.Count(script, "..") > 1 {
			t.Skip()
		}
		_ = unpackBeside(t, script)
	})
}

func TestBrokenArchivesReplaceNoFile(t *testing.T) {
	unplugged, whole := errors.New("unplugged"), archive("f file")
	for name, c := range map[string]struct {
		r    io.Reader
		want error
	}{
		"cut short":     {bytes.NewReader(whole[:514]), ErrBadArchive},
		"sender failed": {io.MultiReader(bytes.NewReader(whole[:514]), iotest.ErrReader(unplugged)), unplugged},
	} {
		dir := t.TempDir()
		if err := os.WriteFile(dir+"/file", []byte("old"), 0o600); err != nil {
			t.Fatal(err)
		}
		_, err := Unpack(c.r, Target{Dir: dir})
		entries, _ := os.ReadDir(dir)
		if data, _ := os.ReadFile(dir + "/file"); !errors.Is(err, c.want) || string(data) != "old" || len(entries) != 1 {
			t.Errorf("%s: got %v, %q and %v", name, err, data, entries)
		}
	}
	for _, size := range []int{0, 1024, 1536} {
		if _, err := Unpack(bytes.NewReader(whole[:size]), Target{Dir: t.TempDir()}); !errors.Is(err, ErrBadArchive) {
			t.Errorf("cut between blocks, at %d: got %v", size, err)
		}
	}
	if _, err := Unpack(io.MultiReader(bytes.NewReader(whole), iotest.ErrReader(unplugged)), Target{Dir: t.TempDir()}); !errors.Is(err, unplugged) {
		t.Errorf("a failure after the last entry: got %v", err)
	}
}
