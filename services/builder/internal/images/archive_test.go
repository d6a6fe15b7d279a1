package images

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/rootfs"
)

func treeOf(t *testing.T, files map[string]string) *rootfs.Tree {
	var archive bytes.Buffer
	out := tar.NewWriter(&archive)
	for name, data := range files {
		_ = out.WriteHeader(&tar.Header{Name: name, Size: int64(len(data))})
		_, _ = io.WriteString(out, data)
	}
	out.Close()
	tree, err := rootfs.New(t.TempDir(), 1<<24)
	if err == nil {
		t.Cleanup(func() { tree.Close() })
		err = tree.Apply(t.Context(), &archive, rootfs.Plain)
	}
	if err != nil {
		t.Fatal(err)
	}
	return tree
}

// contents is the image's user and its layers' bytes, or what is wrong.
func contents(files *rootfs.Tree, reference string) string {
	image, err := FromArchive(files, reference)
	if err != nil {
		return err.Error()
	}
	text := image.Config.User
	for _, layer := range image.Layers {
		r, _ := layer.Open()
		data, err := io.ReadAll(r)
		if text += " " + string(data); err != nil {
			return err.Error()
		}
	}
	return text
}

const twoSaved = `[{"Config": "a.json", "RepoTags": ["a:1"], "Layers": ["l", "l"]}, {"Config": "arm.json", "RepoTags": ["arm:latest"]}]`

func TestArchives(t *testing.T) {
	layout := map[string]string{}
	blob := func(data, more string) string {
		sum := fmt.Sprintf("%x", sha256.Sum256([]byte(data)))
		layout["blobs/sha256/"+sum] = data
		return `{"digest": "sha256:` + sum + `"` + more + `}`
	}
	manifest := func(layer, architecture string) string {
		return blob(`{"config": `+blob(`{"config": {"User": "oci"}}`, "")+`, "layers": [`+blob(layer, "")+`]}`, `, "platform": {"os": "linux", "architecture": "`+architecture+`"}`)
	}
	layout["index.json"] = `{"manifests": [` + blob(`{"manifests": [`+manifest("other", "arm64")+`, `+manifest("ours", "amd64")+`]}`, "") + `]}`
	whole := treeOf(t, layout)
	layout[fmt.Sprintf("blobs/sha256/%x", sha256.Sum256([]byte("ours")))] = "changed"
	saved := treeOf(t, map[string]string{"manifest.json": twoSaved, "a.json": `{"config": {"User": "saved"}}`, "arm.json": `{"architecture": "arm64"}`, "l": "layer"})
	for _, c := range []struct {
		files           *rootfs.Tree
		reference, want string
	}{
		{whole, "", "oci ours"},
		{treeOf(t, layout), "", "checksum is wrong"},
		{saved, "library/a:1", "saved layer layer"},
		{saved, "", "--select: a:1, arm:latest"},
		{saved, "arm", "--platform linux/amd64"},
		{treeOf(t, map[string]string{"etc/passwd": ""}), "", "not `docker export`"},
		{treeOf(t, map[string]string{"manifest.json": `[{"Config": "../../../etc/passwd"}]`}), "", "does not exist"},
		{treeOf(t, map[string]string{"manifest.json": strings.Repeat(" ", maxJSONBytes+1)}), "", "over 4 MiB"},
	} {
		if got := contents(c.files, c.reference); !strings.Contains(got, c.want) {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
}

func FuzzFromArchive(f *testing.F) {
	f.Add(true, twoSaved, `{"config": {"Env": ["A=1"]}}`)
	f.Add(false, `{"manifests": [{"digest": "sha256:`+strings.Repeat("0", 64)+`"}]}`, "{}")
	f.Fuzz(func(t *testing.T, docker bool, list, config string) {
		files := treeOf(t, map[string]string{map[bool]string{true: "manifest.json", false: "index.json"}[docker]: list, "a.json": config, "l": "layer"})
		if image, err := FromArchive(files, "a:1"); err == nil && (image.Config == nil || len(image.Layers) > maxLayers) {
			t.Fatalf("got %+v", image)
		}
	})
}
