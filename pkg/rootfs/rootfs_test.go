package rootfs

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"
	"pgregory.net/rapid"

	"github.com/airlock/airlock/pkg/image"
)

type failer interface {
	Helper()
	Fatal(...any)
}

func check(t failer, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// layer reads "dir/", "file=data", "link->target", "twin=>file" and "whiteout!".
func layer(t failer, entries ...string) []byte {
	var archive bytes.Buffer
	out := tar.NewWriter(&archive)
	for _, e := range entries {
		h, data := &tar.Header{Name: e, Mode: 0o644}, ""
		if name, target, ok := strings.Cut(e, "->"); ok {
			h.Typeflag, h.Name, h.Linkname = tar.TypeSymlink, name, target
		} else if name, target, ok := strings.Cut(e, "=>"); ok {
			h.Typeflag, h.Name, h.Linkname = tar.TypeLink, name, target
		} else if name, ok := strings.CutSuffix(e, "!"); ok {
			h.Typeflag, h.Name = tar.TypeChar, name
		} else if strings.HasSuffix(e, "/") {
			h.Typeflag, h.Mode = tar.TypeDir, 0o755
		} else {
			h.Name, data, _ = strings.Cut(e, "=")
		}
		h.Size = int64(len(data))
		check(t, out.WriteHeader(h))
		_, err := io.WriteString(out, data)
		check(t, err)
	}
	check(t, out.Close())
	return archive.Bytes()
}

func newTree(t testing.TB) *Tree {
	tree, err := New(t.TempDir(), 1<<20)
	check(t, err)
	t.Cleanup(func() { tree.Close() })
	return tree
}

// list is in the form that layer reads.
func list(t *testing.T, tree *Tree) string {
	var packed bytes.Buffer
	check(t, WriteParcel(t.Context(), &packed, []Source{{Tree: tree, Path: "/"}}))
	var all []string
	for archive := tar.NewReader(&packed); ; {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return strings.Join(all[1:], " ")
		}
		check(t, err)
		data, _ := io.ReadAll(archive)
		mark := map[byte]string{tar.TypeDir: "/", tar.TypeReg: "=", tar.TypeSymlink: "->", tar.TypeLink: "=>", tar.TypeChar: "!"}[h.Typeflag]
		if h.PAXRecords[XattrRecord+OpaqueXattr] != "" {
			mark += "(opaque)"
		}
		all = append(all, strings.ReplaceAll(h.Name+mark+h.Linkname, "0/root/", "")+string(data))
	}
}

// checkDisk has e2fsck judge the tree's disk.
func checkDisk(t *testing.T, tree *Tree) string {
	e2fsck, err := image.FindProgram("e2fsck")
	check(t, err)
	disk, err := os.Create(filepath.Join(t.TempDir(), "disk"))
	check(t, err)
	defer disk.Close()
	check(t, tree.WriteDisk(t.Context(), disk, "test"))
	out, err := exec.CommandContext(t.Context(), e2fsck, "-fn", disk.Name()).CombinedOutput()
	// The writer leaves a bitmap's padding unset, which only a disk that is written to would read.
	if !bytes.Contains(out, []byte("Pass 5")) || bytes.Count(out, []byte("? no")) > bytes.Count(out, []byte("Padding at end of inode bitmap")) {
		t.Fatalf("e2fsck: %v\n%s", err, out)
	}
	return disk.Name()
}

func TestLayers(t *testing.T) {
	for _, c := range []struct {
		name         string
		dialect      Dialect
		layers, want string
	}{
		{"later files win", Image, "a=1 d/b=1 | a=2 d/ d/c=2", "a=2 d/ d/b=1 d/c=2"},
		{"a file replaces a folder, and back", Image, "d/a=1 f=1 | d=2 f/", "d=2 f/"},
		{"whiteouts", Image, "a=1 d/b=1 c=1 | .wh.a .wh.d .wh.never x/.wh.y", "c=1"},
		{"a whiteout spares its own layer", Image, "d/old=1 | d/new=2 .wh.d", "d/ d/new=2"},
		{"an opaque folder, in either order", Image, "d/old=1 e/old=1 | d/new=2 d/.wh..wh..opq e/.wh..wh..opq e/new=2", "d/ d/new=2 e/ e/new=2"},
		{"a whiteout of a link leaves its target", Image, "d/a=1 l->d | .wh.l", "d/ d/a=1"},
		{"a whiteout of the parent", Image, "d/a=1 | d/.wh... d/.wh..", "d/ d/a=1"},
		{"through links", Image, "usr/lib/ lib->usr/lib abs->/usr | lib/a=1 abs/b=2", "abs->/usr lib->usr/lib usr/ usr/b=2 usr/lib/ usr/lib/a=1"},
		{"nothing leaves the root", Image, "../../a=1 /b=2 up->../../.. up/c=3 h=>../../a", "a=1 b=2 c=3 h=>a up->../../.."},
		{"a file replaces a link, and not its target", Image, "t=1 l->t | l=2", "l=2 t=1"},
		{"a hard link outlives its first name", Image, "a=1 b=>a c=>a | .wh.a", "b=1 c=>b"},
		{"and its replacement", Image, "a=1 b=>a | a=2", "a=2 b=1"},
		{"an image's device 0:0 would hide a file", Image, "a! b=1", "b=1"},
		{"a context has no whiteouts", Plain, "a=1 .wh.a=2", ".wh.a=2 a=1"},
		{"overlayfs's stay", Overlay, "a=1 d! | a! d/ d/n=1", "a! d/(opaque) d/n=1"},
	} {
		t.Run(c.name, func(t *testing.T) {
			tree := newTree(t)
			for entries := range strings.SplitSeq(c.layers, "|") {
				check(t, tree.Apply(t.Context(), bytes.NewReader(layer(t, strings.Fields(entries)...)), c.dialect))
			}
			if got := list(t, tree); got != c.want {
				t.Errorf("got  %s\nwant %s", got, c.want)
			}
			checkDisk(t, tree)
		})
	}
}

func compressed(t failer, format string, data []byte) []byte {
	var out bytes.Buffer
	var w io.WriteCloser = gzip.NewWriter(&out)
	switch format {
	case "zstd":
		w, _ = zstd.NewWriter(&out)
	case "xz":
		w, _ = xz.NewWriter(&out)
	}
	_, err := w.Write(data)
	check(t, errors.Join(err, w.Close()))
	return out.Bytes()
}

func TestCompression(t *testing.T) {
	for _, format := range []string{"gzip", "zstd", "xz"} {
		tree, data := newTree(t), compressed(t, format, layer(t, "a=1"))
		check(t, tree.Apply(t.Context(), bytes.NewReader(data), Image))
		if got := list(t, tree); got != "a=1" || !IsArchive(io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data)))) {
			t.Errorf("%s: got %s", format, got)
		}
		if newTree(t).Apply(t.Context(), bytes.NewReader(data[:len(data)-3]), Image) == nil {
			t.Errorf("%s: a cut stream passed", format)
		}
	}
	if text := compressed(t, "gzip", bytes.Repeat([]byte("text"), 500)); IsArchive(io.NewSectionReader(bytes.NewReader(text), 0, int64(len(text)))) {
		t.Error("compressed text counts as an archive")
	}
}

func TestRefusals(t *testing.T) {
	header := func(h tar.Header) []byte {
		var out bytes.Buffer
		check(t, tar.NewWriter(&out).WriteHeader(&h))
		return out.Bytes()
	}
	many := map[string]string{}
	for i := range maxXattrs + 1 {
		many[fmt.Sprint(XattrRecord, "user.", i)] = "x"
	}
	for _, c := range []struct {
		archive []byte
		want    string
	}{
		{compressed(t, "zstd", layer(t, "zeros="+string(make([]byte, 2<<20)))), "AIRLOCK_TEMPLATE_MAX_SIZE"},
		{compressed(t, "gzip", append(layer(t, "a=1"), make([]byte, 2<<20)...)), "AIRLOCK_TEMPLATE_MAX_SIZE"},
		{header(tar.Header{Name: "claims", Size: 1 << 50}), "AIRLOCK_TEMPLATE_MAX_SIZE"},
		{header(tar.Header{Name: "cut", Size: 100}), "unexpected EOF"},
		{header(tar.Header{Name: "a", Uid: 1 << 40}), "owner is out of range"},
		{header(tar.Header{Name: "a", PAXRecords: many}), "extended attributes"},
		{header(tar.Header{Name: "a", Typeflag: 'Z'}), "type 'Z' is unknown"},
		{layer(t, "loop->loop", "loop/a=1"), "too many links"},
		{layer(t, "a=1", "a/b=2"), "not a folder"},
		{layer(t, "h=>/etc/passwd"), "not a file of the image"},
		{layer(t, "d/", "h=>d"), "not a file of the image"},
		{layer(t, ".->/tmp"), "root must be a folder"},
		{layer(t, strings.Repeat("n", 256)+"=1"), "longer than Linux allows"},
		{layer(t, "l->"+strings.Repeat("d/", 2000), "l/"+strings.Repeat("d/", 2000)+"a=1"), "longer than Linux allows"},
		{bytes.Repeat([]byte("text"), 500), "not a tar archive"},
	} {
		if err := newTree(t).Apply(t.Context(), bytes.NewReader(c.archive), Image); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}

func TestDiskKeepsAttributes(t *testing.T) {
	var archive bytes.Buffer
	out := tar.NewWriter(&archive)
	check(t, out.WriteHeader(&tar.Header{Name: "a", Mode: 0o4751, Uid: 70000, Gid: 5, ModTime: time.Unix(0x5f000000, 0), PAXRecords: map[string]string{
		XattrRecord + "user.note": "kept", XattrRecord + OverlayXattrs + "redirect": "/etc", XattrRecord + "com.apple.quarantine": "x",
	}}))
	tree := newTree(t)
	check(t, tree.Apply(t.Context(), &archive, Image))
	debugfs, err := image.FindProgram("debugfs")
	check(t, err)
	shown, err := exec.CommandContext(t.Context(), debugfs, "-R", "stat a", checkDisk(t, tree)).Output()
	check(t, err)
	for text, wanted := range map[string]bool{"04751": true, "70000": true, "mtime: 0x5f000000": true, `user.note (4) = "kept"`: true, "redirect": false, "apple": false} {
		if bytes.Contains(shown, []byte(text)) != wanted {
			t.Errorf("%q should be there: %v\n%s", text, wanted, shown)
		}
	}
}

func TestParcelDigestIgnoresOnlyTimes(t *testing.T) {
	digest := func(h tar.Header) string {
		var archive bytes.Buffer
		check(t, tar.NewWriter(&archive).WriteHeader(&h))
		tree := newTree(t)
		check(t, tree.Apply(t.Context(), &archive, Plain))
		sum, err := ParcelDigest(t.Context(), []Source{{Tree: tree, Path: "/"}})
		check(t, err)
		return sum
	}
	plain := digest(tar.Header{Name: "a"})
	if plain != digest(tar.Header{Name: "a", ModTime: time.Now(), Uid: 7}) || plain == digest(tar.Header{Name: "a", Mode: 0o755}) || plain == digest(tar.Header{Name: "b"}) {
		t.Error("the digest must follow names and modes, and neither times nor owners")
	}
}

func TestGlob(t *testing.T) {
	tree := newTree(t)
	check(t, tree.Apply(t.Context(), bytes.NewReader(layer(t, "a.go=", "d/b.go=", "d/c=", "loops/x->.", "loops/y->.")), Plain))
	if got, err := tree.Glob(t.Context(), "../*/*.go", 100); err != nil || fmt.Sprint(got) != "[/d/b.go]" {
		t.Errorf("got %v, %v", got, err)
	}
	if _, err := tree.Glob(t.Context(), "loops"+strings.Repeat("/*", 30), 1<<20); err == nil {
		t.Error("a billion matches passed")
	}
}

// A map of paths is the model.
func TestLayersMatchAModel(t *testing.T) {
	dir := t.TempDir()
	rapid.Check(t, func(r *rapid.T) {
		tree, err := New(dir, 1<<20)
		check(r, err)
		defer tree.Close()
		model := map[string]string{}
		for n := range rapid.IntRange(1, 12).Draw(r, "layers") {
			folder, name := rapid.SampledFrom([]string{"", "d/", "d/d/", "e/"}).Draw(r, "folder"), rapid.SampledFrom([]string{"a", "b", ".wh.a", ".wh.d", opaqueEntry}).Draw(r, "name")
			if gone, ok := strings.CutPrefix(strings.Replace(name, opaqueEntry, whiteoutPrefix, 1), whiteoutPrefix); ok {
				maps.DeleteFunc(model, func(path, _ string) bool { return strings.HasPrefix(path, folder+gone) })
			} else {
				model[folder+name] = fmt.Sprint(n)
			}
			check(r, tree.Apply(t.Context(), bytes.NewReader(layer(r, fmt.Sprint(folder, name, "=", n))), Image))
		}
		got := map[string]string{}
		for _, entry := range slices.DeleteFunc(strings.Fields(list(t, tree)), func(e string) bool { return strings.HasSuffix(e, "/") }) {
			path, data, _ := strings.Cut(entry, "=")
			got[path] = data
		}
		if !maps.Equal(got, model) {
			r.Fatalf("got %v, want %v", got, model)
		}
	})
}

func FuzzApply(f *testing.F) {
	f.Add(layer(f, "d/a=1", "l->../d", "l/b=2", "h=>d/a", "d/.wh.a", "w!", "d/.wh..wh..opq"), byte(Image))
	f.Add(compressed(f, "gzip", layer(f, "a=1", "b!")), byte(Overlay))
	f.Add(compressed(f, "zstd", layer(f, "a=1")), byte(Plain))
	f.Fuzz(func(t *testing.T, archive []byte, dialect byte) {
		dir := t.TempDir()
		tree, err := New(dir, 1<<20)
		check(t, err)
		defer tree.Close()
		err = tree.Apply(t.Context(), bytes.NewReader(archive), Dialect(dialect%3))
		if left, _ := os.ReadDir(dir); len(left) > 0 || tree.spooled > tree.maxBytes {
			t.Fatalf("it left %v, and spooled %d bytes", left, tree.spooled)
		}
		if disk, _ := Scratch(dir); err == nil {
			defer disk.Close()
			_ = tree.WriteDisk(t.Context(), disk, "test") // It may refuse, but not panic.
		}
	})
}
