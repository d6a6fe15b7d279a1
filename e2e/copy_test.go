package e2e

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"
)

// describeTree lists all that a copy must keep.
func describeTree(t *testing.T, top string) string {
	var b strings.Builder
	check(t, filepath.Walk(top, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		fmt.Fprintf(&b, "%q %v %d", strings.TrimPrefix(path, top), info.Mode(), info.ModTime().UnixNano())
		if info.Mode().IsRegular() {
			fmt.Fprintf(&b, " %q %d", must(os.ReadFile(path))(t), info.Sys().(*syscall.Stat_t).Nlink)
		}
		target, _ := os.Readlink(path)
		fmt.Fprintln(&b, target)
		return nil
	}))
	return b.String()
}

func TestCopyKeepsTrees(t *testing.T) {
	b := newBox(t)
	t.Chdir(t.TempDir())
	check(t, errors.Join(
		os.MkdirAll("tree/sub/empty", 0o750), os.WriteFile("tree/sub/run", []byte("#!"), 0o755), os.WriteFile("tree/none", nil, 0o400),
		os.Link("tree/sub/run", "tree/hard"), os.Symlink("sub/run", "tree/relative"), os.Symlink("/no/where", "tree/dangling"),
		os.Chtimes("tree/sub/run", time.Time{}, time.Unix(1e9, 123456789)), os.Chmod("tree/sub", 0o555),
	))
	for _, name := range oddNames {
		check(t, os.WriteFile("tree/"+name, []byte(name), 0o644))
	}
	want := describeTree(t, "tree")

	equal(t, "cp prints nothing", b.cli("cp", "tree", b.Id+":/work/as-this"), result{})
	b.want("cd /work/as-this; stat -c '%a %Y' sub/run; readlink dangling", "755 1000000000\n/no/where")
	b.ok("cp", b.Id+":/work/as-this", "back")
	equal(t, "there and back", describeTree(t, "back"), want)

	b.ok("cp", "tree", b.Id+":", "--user", "user")
	b.ok("cp", "tree/sub/.", b.Id+":/work")
	b.ok("cp", "tree/none", b.Id+":/made/")
	b.ok("cp", "-L", "tree/relative", b.Id+":/made/named")
	b.want("stat -c %U ~user/tree/sub/run ~user/tree/relative; ls /work /made | tr '\n' ' '; cat /made/named", "user\nuser\n/made: named none  /work: as-this empty run #!")
	for range 2 { // The second time over the first.
		b.ok("cp", b.Id+":/home/user/tree", "into/")
		equal(t, "into a folder", describeTree(t, "into/tree"), want)
	}
	b.ok("cp", b.Id+":/home/user/tree/\xff\xfe", ".")
	equal(t, "one file", string(must(os.ReadFile("\xff\xfe"))(t)), "\xff\xfe")

	for args, words := range map[string]string{
		"missing ID:/x": "missing: no such file", "ID:/missing made/": "no such file", "a b": "ID:PATH", "ID:/a ID:/b": "ID:PATH",
		"nope:/a .": "no sandbox", "tree ID:/made/none": "is a folder in the archive",
	} {
		r := b.cli(append([]string{"cp"}, strings.Fields(strings.ReplaceAll(args, "ID", b.Id))...)...)
		equal(t, args, r.status, 125)
		contains(t, args, r.stderr, words)
	}
	if _, err := os.Stat("made"); err == nil {
		t.Error("a copy of nothing made its destination")
	}

	terminal := must(pty.Start(b.Command(b.ctx, "cp", b.Id+":/usr/bin/bash", "bash")))(t)
	defer terminal.Close()
	shown, _ := io.ReadAll(terminal) // It ends with EIO.
	contains(t, "progress on a terminal", string(shown), "MiB (")
}

// Archives that no honest agent would send are in the tests of pkg/filetree.
func TestCopyOutStaysInItsDestination(t *testing.T) {
	b := newBox(t)
	t.Chdir(t.TempDir())
	outside := t.TempDir()
	b.sh("mkdir /out; cd /out; ln -s " + outside + " trap; ln -s " + outside + "/file plain; cp /bin/true suid; chmod 6755 suid; mknod null c 1 3")
	r := b.cli("cp", b.Id+":/out", ".")
	equal(t, "status", r.status, 0)
	contains(t, "warning", r.stderr, `left out "out/null"`)
	equal(t, "mode", must(os.Stat("out/suid"))(t).Mode(), 0o755)

	// The links of the first copy now lie in wait for the second.
	b.sh("cd /out; rm trap plain; mkdir trap; echo x >trap/planted; echo x >plain")
	equal(t, "a folder over a link", b.cli("cp", b.Id+":/out", ".").status, 125)
	equal(t, "a folder over a link, at the top", b.cli("cp", b.Id+":/out/trap", "out").status, 125)
	equal(t, "a file replaces a link", must(os.Lstat("out/plain"))(t).Mode().IsRegular(), true)
	equal(t, "a link as the destination", b.cli("cp", b.Id+":/out/trap/.", "out/trap").status, 125)
	check(t, syscall.Mkfifo("pipe", 0o600))
	equal(t, "a pipe as the destination", b.cli("cp", b.Id+":/out/plain", "pipe").status, 125)
	equal(t, "a device as the destination", b.cli("cp", "out/plain", b.Id+":/dev/null").status, 125)
	equal(t, "files outside", len(must(os.ReadDir(outside))(t)), 0)
}
