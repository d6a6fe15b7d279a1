package e2e

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rawtext"
)

func (b *box) upload(req *airlockv1.WriteFileRequest, r io.Reader) (*airlockv1.FileInfo, error) {
	req.SandboxId = b.Id
	return b.Client.Upload(b.ctx, req, r)
}

func (b *box) put(path, text string) {
	b.t.Helper()
	must(b.upload(&airlockv1.WriteFileRequest{Path: path}, strings.NewReader(text)))(b.t)
}

func (b *box) download(req *airlockv1.ReadFileRequest) (string, error) {
	var out bytes.Buffer
	req.SandboxId = b.Id
	_, err := b.Client.Download(b.ctx, req, &out)
	return out.String(), err
}

func (b *box) files(rest, path string) string {
	return b.path("/files" + rest + "?path=" + url.QueryEscape(path))
}

func TestFilesOfEverySize(t *testing.T) {
	beside(t)
	b := shared(t).create(&airlockv1.CreateSandboxRequest{MemoryMib: new(int32(128)), DiskMib: new(int32(512))})
	for _, size := range []int{0, 19_000, 128 << 10, scaled(140 << 20)} {
		want := hashOf(t, noise(3, size))
		info := must(b.upload(&airlockv1.WriteFileRequest{Path: "/data/grpc"}, noise(3, size)))(t)
		equal(t, "size", info.SizeBytes, int64(size))
		resp := must(b.request("GET", b.files("", "/data/grpc"), nil))(t)
		equal(t, "length", resp.ContentLength, int64(size))
		equal(t, fmt.Sprint(size, " bytes in by gRPC and out by HTTP"), hashOf(t, resp.Body), want)
		resp.Body.Close()
		if size > 1<<20 {
			continue
		}
		resp = must(b.request("PUT", b.files("", "/data/http"), noise(3, size)))(t)
		resp.Body.Close()
		equal(t, "as the guest sees it", b.sh("sha256sum </data/http | cut -c1-64"), want)
		equal(t, "out by gRPC", hashOf(t, strings.NewReader(must(b.download(&airlockv1.ReadFileRequest{Path: "/data/http"}))(t))), want)
	}
}

func TestFailedUploadsLeaveTheOldFile(t *testing.T) {
	beside(t)
	b := shared(t).create(&airlockv1.CreateSandboxRequest{Cpus: new(int32(2)), MemoryMib: new(int32(128)), DiskMib: new(int32(64))})
	b.put("/data/f", "old")
	intact := func(after string) {
		t.Helper()
		eventually(t, "nothing partial is left after "+after, func() bool { return b.sh("ls -A /data") == "f" })
		b.want("cat /data/f", "old")
	}
	broken := func() io.Reader { return io.MultiReader(noise(1, 1<<20), iotest.ErrReader(errors.New("unplugged"))) }

	if _, err := b.upload(&airlockv1.WriteFileRequest{Path: "/data/f"}, broken()); err == nil {
		t.Error("a broken upload succeeded")
	}
	intact("a broken gRPC upload")
	if resp, err := b.request("PUT", b.files("", "/data/f"), broken()); err == nil {
		resp.Body.Close()
		t.Error("a broken upload succeeded")
	}
	intact("a broken HTTP upload")

	ctx, cancel := context.WithCancel(b.ctx)
	stream := must(b.Client.WriteFile(ctx))(t)
	check(t, stream.Send(&airlockv1.WriteFileRequest{SandboxId: b.Id, Path: "/data/f", Data: []byte("new")}))
	eventually(t, "the upload has begun", func() bool { return b.sh("ls -A /data") != "f" })
	b.want("cat /data/f", "old")
	cancel()
	intact("a cancelled upload")

	b.sh("fallocate -l $(($(df --output=avail -k / | tail -n 1) - 2048))K /filler")
	_, err := b.upload(&airlockv1.WriteFileRequest{Path: "/data/f"}, noise(1, 1<<30))
	wantError(t, err, apierr.DiskFull, "disk is full")
	intact("a full disk")
	b.put("/data/f", "there is room again")
}

func TestConcurrentWrites(t *testing.T) {
	beside(t)
	b := newBox(t)
	size := scaled(400_000)
	whole := map[[32]byte]bool{}
	var group errgroup.Group
	for i := range 6 {
		contents := bytes.Repeat([]byte{byte('a' + i)}, size+i)
		whole[sha256.Sum256(contents)] = true
		group.Go(func() error {
			_, err := b.upload(&airlockv1.WriteFileRequest{Path: "/new/deep/f"}, bytes.NewReader(contents))
			return err
		})
	}
	for reads := 0; reads < 6; {
		if got, err := b.download(&airlockv1.ReadFileRequest{Path: "/new/deep/f"}); !apierr.NoFile.Has(err) {
			equal(t, "a read gave one writer's whole file", err == nil && whole[sha256.Sum256([]byte(got))], true)
			reads++
		}
	}
	check(t, group.Wait())
	b.want("ls -A /new/deep", "f")
}

func TestWriteSetsModeAndOwner(t *testing.T) {
	beside(t)
	b := newBox(t)
	info := b.json("PUT", b.files("", "a/b/run.sh")+"&user=user&mode=750", "#!/bin/sh")
	equal(t, "answer", fmt.Sprintln(info["path"], info["mode"], info["uid"], info["type"]), "/home/user/a/b/run.sh 0750 1000 FILE\n")
	b.want("cd /home/user; stat -c '%U %a' a a/b a/b/run.sh", "user 755\nuser 755\nuser 750")

	b.sh("ln -s a/b/run.sh /home/user/link")
	b.put("/home/user/link", "through")
	b.want("cd /home/user; stat -c '%F' link; stat -c '%U %a' a/b/run.sh; cat a/b/run.sh", "symbolic link\nuser 750\nthrough")
	b.put("/etc/debian_version", "the template's")
	b.want("cat /etc/debian_version", "the template's")

	for range 2 {
		b.json("PUT", b.files("", "/tmp/once"), "first", "Idempotency-Key", "write")
		b.sh("echo -n ' and more' >>/tmp/once")
	}
	b.want("cat /tmp/once", "first and more and more")
	equal(t, "the key with other bytes", b.http("PUT", b.files("", "/tmp/once"), "other", "Idempotency-Key", "write").status, http.StatusConflict)
}

func TestRanges(t *testing.T) {
	beside(t)
	b := newBox(t)
	b.put("/f", "0123456789")
	for header, want := range map[string]string{
		"bytes=2-4": "206 bytes 2-4/10 234", "bytes=7-": "206 bytes 7-9/10 789", "bytes=-2": "206 bytes 8-9/10 89",
		"bytes=8-99": "206 bytes 8-9/10 89", "bytes=-99": "206 bytes 0-9/10 0123456789", "bytes=0-1,4-5": "200  0123456789",
	} {
		a := b.http("GET", b.files("", "/f"), "", "Range", header)
		equal(t, header, fmt.Sprint(a.status, " ", a.header.Get("Content-Range"), " ", a.body), want)
	}
	for _, header := range []string{"bytes=10-", "bytes=11-12"} {
		equal(t, header, b.http("GET", b.files("", "/f"), "", "Range", header).status, http.StatusRequestedRangeNotSatisfiable)
	}
	equal(t, "gRPC range", must(b.download(&airlockv1.ReadFileRequest{Path: "/f", Offset: 3, Length: new(int64(2))}))(t), "34")
	b.json("PUT", b.files("", "/f")+"&offset=8", "abc")
	b.want("cat /f", "01234567abc")

	b.json("PUT", b.files("", "/proc/sys/kernel/domainname")+"&offset=0", "example.test")
	equal(t, "a file of no stated size", b.http("GET", b.files("", "/proc/sys/kernel/domainname"), "").body, "example.test\n")
	equal(t, "a file of a wrong stated size", b.http("GET", b.files("", "/sys/class/net/lo/mtu"), "").body, "65536\n")
}

var oddNames = []string{
	"with space", "new\nline", "\xff\xfe", "%41%", "a+b&c=d?#", "-rf", "é€😀", `"quo'te\`, "$(reboot)", "\x1b[31m", "...", "a:b", strings.Repeat("n", 255),
}

func TestAnyName(t *testing.T) {
	beside(t)
	b := newBox(t)
	for _, name := range oddNames {
		b.json("PUT", b.files("", "/odd/"+name), name)
		encoded := rawtext.Encode("/odd/" + name)
		equal(t, "by gRPC", must(b.download(&airlockv1.ReadFileRequest{Path: encoded}))(t), name)
		equal(t, "stat", b.json("GET", b.files("/stat", "/odd/"+name), "")["path"], any(encoded))
		equal(t, "by its encoded name over HTTP", b.http("GET", b.files("", encoded), "").body, name)
	}
	sorted := slices.Sorted(slices.Values(oddNames))
	equal(t, "as the guest sees them", b.cli("exec", b.Id, "-e", "LC_ALL=C", "--", "ls", "-A", "--zero", "/odd").stdout, strings.Join(sorted, "\x00")+"\x00")

	var listed []string
	for info, err := range b.Client.Files(b.ctx, &airlockv1.ListFilesRequest{SandboxId: b.Id, Path: "/odd", PageSize: 3}) {
		check(t, err)
		listed = append(listed, must(rawtext.Decode(info.Name))(t))
		must(b.Client.MoveFile(b.ctx, &airlockv1.MoveFileRequest{SandboxId: b.Id, Path: info.Path, Destination: "/moved/" + info.Name}))(t)
	}
	equal(t, "listed while being moved away", fmt.Sprintf("%q", listed), fmt.Sprintf("%q", sorted))
	for _, name := range oddNames {
		b.json("DELETE", b.files("", "/moved/"+name), "")
	}
	b.want("rmdir /odd /moved && echo empty", "empty")
}

func TestFolders(t *testing.T) {
	beside(t)
	b := newBox(t)
	for range 2 {
		equal(t, "mkdir", b.json("POST", b.path("/files/mkdir"), `{"path": "/a/b", "mode": "1777", "user": "user"}`)["mode"], any("1777"))
	}
	b.sh("cd /a; echo x >b/f; ln b/f b/hard; ln -s b link; mkfifo pipe; chown user b/f; chmod 4755 b/f; touch -d @1000 b/f")
	var kinds []string
	for _, f := range b.json("GET", b.files("/list", "/a"), "")["files"].([]any) {
		f := f.(map[string]any)
		kinds = append(kinds, fmt.Sprint(f["name"], "=", f["type"], f["link_target"]))
	}
	equal(t, "list", fmt.Sprint(kinds), "[b=FOLDER link=LINKb pipe=SPECIAL]")
	equal(t, "stat through a link", b.json("GET", b.files("/stat", "/a/link")+"&follow_link=true", "")["type"], any("FOLDER"))

	for _, c := range []struct {
		method, path, body string
		status             int
		words              string
	}{
		{"GET", b.files("", "/nope"), "", 404, "FILE_NOT_FOUND"},
		{"GET", b.files("", "/a"), "", 400, "is a folder"},
		{"GET", b.files("", "/a/pipe"), "", 400, "named pipe"},
		{"GET", b.files("", "/dev/zero"), "", 400, "device"},
		{"GET", b.files("", "/a\x00b"), "", 400, "NUL"},
		{"GET", b.path("/files"), "", 400, "path"},
		{"GET", b.files("/list", "/a/pipe"), "", 400, "not a directory"},
		{"PUT", b.path("/files"), "x", 400, "path"},
		{"PUT", b.files("", "/a"), "x", 400, "is a folder"},
		{"PUT", b.files("", "/new/"), "x", 400, "names a folder"},
		{"PUT", b.files("", "/dev/null"), "x", 400, "device"},
		{"PUT", b.files("", "/a/b/f/g"), "x", 400, "not a directory"},
		{"PUT", b.files("", "/"+strings.Repeat("n", 256)), "x", 400, "too long"},
		{"PUT", b.files("", "/f") + "&mode=999", "x", 400, "octal"},
		{"PUT", b.files("", "/lib/modules/f"), "x", 409, "read-only"},
		{"PUT", "/v1/sandboxes/nope/files?path=/f", "x", 404, "SANDBOX_NOT_FOUND"},
		{"PUT", b.files("/archive", "/t"), "not a tar archive", 400, "bad archive"},
		{"POST", b.path("/files/move"), `{"path": "/a/link", "destination": "/a/b/f"}`, 409, "set overwrite"},
		{"POST", b.path("/files/move"), `{"path": "/a", "destination": "/dev/shm/a"}`, 409, "named pipes"},
		{"POST", b.path("/files/move"), `{"path": "/dev/shm", "destination": "/dev/shm/old"}`, 400, "into itself"},
		{"POST", b.path("/files/move"), `{"path": "/nope", "destination": "/x/y"}`, 404, "nope"},
		{"DELETE", b.files("", "/a"), "", 409, "set recursive"},
		{"DELETE", b.files("", "/nope"), "", 404, "FILE_NOT_FOUND"},
		{"DELETE", b.files("", "/a/..") + "&recursive=true", "", 400, "cannot be moved or removed"},
		{"DELETE", b.files("", "/") + "&recursive=true", "", 400, "cannot be moved or removed"},
	} {
		if a := b.http(c.method, c.path, c.body); a.status != c.status || !strings.Contains(a.body, c.words) {
			t.Errorf("%s %.80s %s: got %d %.300s, want %d with %q", c.method, c.path, c.body, a.status, a.body, c.status, c.words)
		}
	}

	b.json("DELETE", b.files("", "/a/link/")+"&recursive=true", "")
	move := &airlockv1.MoveFileRequest{SandboxId: b.Id, Path: "/a/b", Destination: "/dev/shm/x/b"}
	for range 2 {
		must(b.Client.MoveFile(client.WithIdempotencyKey(b.ctx, "move"), move))(t)
	}
	b.want("ls -A /a /dev/shm | tr '\n' ' '; stat -c '%U %a %h %Y' /dev/shm/x/b/f", "/a: pipe  /dev/shm: x user 4755 2 1000")
	b.json("DELETE", b.files("", "/a")+"&recursive=true", "")
	b.json("DELETE", b.files("", "/a")+"&allow_missing=true", "")
}

func TestWatch(t *testing.T) {
	beside(t)
	b := newBox(t)
	b.sh("mkdir -p /w/old/deep; touch /w/single; cd /w; sleep 999 >/dev/null 2>&1 &")
	tree := b.events("GET", b.files("/watch", "/w")+"&recursive=true", "")
	single := must(b.Client.WatchFiles(b.ctx, &airlockv1.WatchFilesRequest{SandboxId: b.Id, Path: "/w/single"}))(t)
	equal(t, "first event", must(single.Recv())(t).Type, airlockv1.FileEvent_STARTED)
	// Events that are not waited for may come between, but none for a scratch file.
	expect := func(want string) {
		t.Helper()
		for {
			name, _, data := tree.next()
			got := fmt.Sprint(name, " ", data["path"])
			if strings.Contains(got, ".airlock") {
				t.Errorf("got %s", got)
			}
			if got == want {
				return
			}
		}
	}
	expect("started /w")
	for _, step := range [][2]string{
		{"echo >/w/old/deep/f", "modified /w/old/deep/f"},
		{"mkdir -p /w/a/b/c; touch /w/a/b/c/$'\\377'", "created /w/a/b/c/\x00ff"},
		{"mv /w/old /w/new", "moved /w/old"},
		{"chmod 600 /w/new/deep/f", "attributes /w/new/deep/f"},
		{"rm /w/new/deep/f", "removed /w/new/deep/f"},
	} {
		b.sh(step[0])
		expect(step[1])
	}
	for range 2 {
		b.put("/w/single", "replaced")
		expect("created /w/single")
		event := must(single.Recv())(t)
		equal(t, "the single file's event", fmt.Sprint(event.Type, " ", event.Path), "CREATED /w/single")
	}
	b.sh("rm -r /w")
	expect("removed /w")
	equal(t, "after the folder has gone", string(must(io.ReadAll(tree.lines))(t)), "")
}
