package e2e

import (
	"archive/tar"
	"bytes"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/compression"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

// entry is one of a layer's.
type entry struct {
	tar.Header
	data string
}

func file(name, data string) entry { return entry{tar.Header{Name: name, Mode: 0o644}, data} }

func folder(name string, mode int64) entry {
	return entry{Header: tar.Header{Name: name + "/", Typeflag: tar.TypeDir, Mode: mode}}
}

func symlink(name, target string) entry {
	return entry{Header: tar.Header{Name: name, Typeflag: tar.TypeSymlink, Linkname: target}}
}

// program is one of those that tools/setup/test-programs has put beside ours.
func program(t *testing.T, name, at string) entry {
	return entry{tar.Header{Name: at, Mode: 0o755}, string(must(os.ReadFile(filepath.Join(os.Getenv("AIRLOCK_TEST_BIN"), name)))(t))}
}

func tarOf(t *testing.T, entries ...entry) []byte {
	var archive bytes.Buffer
	out := tar.NewWriter(&archive)
	for _, e := range entries {
		e.Size = int64(len(e.data))
		check(t, out.WriteHeader(&e.Header))
		must(io.WriteString(out, e.data))(t)
	}
	check(t, out.Close())
	return archive.Bytes()
}

// busybox is a small system, with the user app.
func busybox(t *testing.T) []entry {
	entries := []entry{
		program(t, "busybox", "bin/busybox"), folder("tmp", 0o1777),
		file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1234:99::/home/app:/bin/sh\n"), file("etc/group", "root:x:0:\nstaff:x:99:\nextra:x:98:app\n"),
	}
	return append(entries, symlink("bin/sh", "busybox"), symlink("bin/cat", "busybox"))
}

// imageOf compresses its layers with gzip and zstd in turn.
func imageOf(t *testing.T, config v1.Config, layers ...[]entry) v1.Image {
	image := must(mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: "amd64", Config: config, RootFS: v1.RootFS{Type: "layers"}}))(t)
	for i, entries := range layers {
		data := tarOf(t, entries...)
		layer := must(tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil },
			tarball.WithCompression([]compression.Compression{compression.GZip, compression.ZStd}[i%2])))(t)
		image = must(mutate.AppendLayers(image, layer))(t)
	}
	return image
}

// save writes an image as `docker save` does.
func save(t *testing.T, image v1.Image) string {
	path := filepath.Join(t.TempDir(), "image.tar")
	check(t, tarball.WriteToFile(path, must(name.NewTag("example.com/app:1"))(t), image))
	return path
}

// files writes a folder, from pairs of a name and its content.
func files(t *testing.T, pairs ...string) string {
	dir := t.TempDir()
	for pair := range slices.Chunk(pairs, 2) {
		path := filepath.Join(dir, pair[0])
		check(t, os.MkdirAll(filepath.Dir(path), 0o755))
		check(t, os.WriteFile(path, []byte(pair[1]), 0o644))
	}
	return dir
}

// build must succeed. It returns the digest and the log.
func (s *stack) build(args ...string) (digest, log string) {
	s.t.Helper()
	r := s.cli(append([]string{"template", "build"}, args...)...)
	if r.status != 0 || !strings.HasPrefix(r.stdout, "sha256:") {
		s.t.Fatalf("build %q: status %d\n%s%s", args, r.status, r.stdout, r.stderr)
	}
	return strings.TrimSpace(r.stdout), r.stderr
}

// fails runs a CLI command that must fail as Airlock, and say each of the words.
func (s *stack) fails(args []string, words ...string) {
	s.t.Helper()
	r := s.cli(args...)
	equal(s.t, strings.Join(args, " ")+": status", r.status, 125)
	for _, want := range words {
		contains(s.t, strings.Join(args, " "), r.stderr[max(0, strings.LastIndex(r.stderr, "airlock: ")):], want)
	}
}

func building(args ...string) []string { return append([]string{"template", "build"}, args...) }

func (s *stack) of(template string) *box {
	s.t.Helper()
	return s.create(&airlockv1.CreateSandboxRequest{Template: template})
}

func (s *stack) template(ref string) *airlockv1.Template {
	s.t.Helper()
	return must(s.Client.GetTemplate(s.ctx, &airlockv1.GetTemplateRequest{Name: ref}))(s.t)
}

// origins counts the boots that the first worker has kept.
func (s *stack) origins() int {
	return len(must(filepath.Glob(s.Home + "/worker/origins/*/origin.json"))(s.t))
}

func (s *stack) awaitPool(template string, ready func(*airlockv1.Pool) bool) {
	s.t.Helper()
	eventually(s.t, "the pool of "+template+" is as wanted", func() bool {
		pools := must(s.Client.ListPools(s.ctx, &airlockv1.ListPoolsRequest{}))(s.t).Pools
		return slices.ContainsFunc(pools, func(p *airlockv1.Pool) bool { return p.Template == template && ready(p) })
	})
}

func jsonOf(t *testing.T, v any) string { return string(must(json.Marshal(v))(t)) }
