package e2e

import (
	"errors"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

func TestVolumeFilesNeedNoSandbox(t *testing.T) {
	beside(t)
	_, s := shared(t).tenant()
	s.ok("volume", "create", "data")
	const route = "/v1/sandboxes/volume:data/files"
	dir := files(t, "in/a", "first", "in/deep/b", "second")
	check(t, os.Symlink("/etc/passwd", dir+"/in/out"))
	s.ok("cp", dir+"/in", "volume:data:/")
	s.ok("cp", "volume:data:/in", dir+"/back")
	equal(t, "cp, in and out", string(must(os.ReadFile(dir+"/back/deep/b"))(t)), "second")
	equal(t, "a link that leads out", s.http("GET", route+"?path=/in/out", "").status, http.StatusNotFound)
	changed := s.json("PATCH", route+"/stat", `{"path": "/in/a", "mode": "600", "uid": 7}`)
	equal(t, "its owner", changed["uid"], any(7.0))

	cut := io.MultiReader(strings.NewReader(strings.Repeat("x", 3<<20)), iotest.ErrReader(errors.New("cut")))
	_, err := s.Client.Upload(s.ctx, &airlockv1.WriteFileRequest{SandboxId: "volume:data", Path: "/in/a"}, cut)
	equal(t, "a cut upload fails", err != nil, true)
	equal(t, "and changes nothing", s.committed("data", "/in/a"), "first")
	equal(t, "helpers are not listed", s.ok("ls", "--json"), "[]")

	b := s.withVolumes("data:/data")
	b.want("stat -c '%a %u' /data/in/a; ls -A /data/in; printf new >/data/in/a", "600 7\na\ndeep\nout")
	s.fails([]string{"cp", dir + "/in/a", "volume:data:/"}, "one writer", b.Id)
	equal(t, "beside a writer", s.committed("data", "/in/a"), "first")
	equal(t, "with a commit first", s.http("GET", route+"?path=/in/a", "", "Commit-First", "yes").body, "new")
}

func TestVolumeBelongsToItsTenant(t *testing.T) {
	beside(t)
	operator := shared(t)
	name, s := operator.tenant()
	_, stranger := operator.tenant()
	s.ok("volume", "create", "data")
	s.ok("volume", "create", "other")
	id := s.volume("data").Id
	s.http("PUT", "/v1/sandboxes/volume:data/files?path=/f", strings.Repeat("x", 2<<20))

	equal(t, "a stranger's list", stranger.ok("volume", "ls", "--json"), "[]")
	for _, command := range []string{
		"volume rm ID", "volume resize ID --size 20G", "create --volume ID:/x:ro", "token volume:ID",
		"cp volume:ID:/f " + t.TempDir(),
	} {
		stranger.fails(strings.Fields(strings.ReplaceAll(command, "ID", id)), "no volume")
	}
	stranger.ok("volume", "create", "data")

	holder := s.as(s.ok("token", "volume:data"))
	equal(t, "a token's volume", len(holder.committed(id, "/f")), 2<<20)
	for _, path := range []string{"/v1/sandboxes/volume:other/files?path=/f", "/v1/volumes", "/v1/volumes/" + id} {
		equal(t, "a token at "+path, holder.http("GET", path, "").status, http.StatusForbidden)
	}

	used := must(s.Client.GetTenant(s.ctx, &airlockv1.GetTenantRequest{Id: "me"}))(t).Usage
	equal(t, "stored bytes", used.StoredBytes, s.volume("data").StoredBytes)
	equal(t, "they have the file", used.StoredBytes > 2<<20, true)
	operator.ok("tenant", "set", name, "--stored", "1M")
	s.fails([]string{"volume", "create", "more"}, "stored bytes")
	s.fails([]string{"volume", "resize", "data", "--size", "20G"}, "stored bytes")
	equal(t, "a read past the quota", len(s.committed("data", "/f")), 2<<20)
	s.ok("volume", "rm", "data")
	s.ok("volume", "create", "more")
}

func TestVolumeInE2B(t *testing.T) {
	beside(t)
	_, s := shared(t).tenant()
	s.python("testdata/e2b_volumes.py")
	s.node("e2b_volumes.mjs")
	equal(t, "volumes left", s.ok("volume", "ls", "--json"), "[]")
}
