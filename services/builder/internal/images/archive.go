package images

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/airlock/airlock/pkg/rootfs"
)

// maxIndexDepth bounds indexes within indexes.
const maxIndexDepth = 4

// saved is one image of an archive, as `docker save` lists it.
type saved struct {
	Config   string
	RepoTags []string
	Layers   []string

	// In an OCI layout, this leads to the rest.
	descriptor v1.Descriptor
}

// FromArchive finds an image in what `docker save` wrote, or in an OCI layout. Where there
// are several, reference names one.
func FromArchive(files *rootfs.Tree, reference string) (*Image, error) {
	var all []saved
	err := readJSON(files, "manifest.json", &all)
	if errors.Is(err, fs.ErrNotExist) {
		all, err = listLayout(files)
	}
	if err != nil {
		return nil, err
	}
	s, err := choose(all, reference)
	if err == nil && s.Config == "" {
		err = s.follow(files, 0)
	}
	if err != nil {
		return nil, err
	}
	var config json.RawMessage
	if err := readJSON(files, s.Config, &config); err != nil {
		return nil, err
	}
	var layers []Layer
	for _, file := range s.Layers[:min(len(s.Layers), maxLayers+1)] {
		content, err := files.Open(file)
		if err != nil {
			return nil, err
		}
		layers = append(layers, Layer{content.Size(), func() (io.ReadCloser, error) { return io.NopCloser(verified(file, content)), nil }})
	}
	return newImage(config, layers)
}

func listLayout(files *rootfs.Tree) (all []saved, err error) {
	var index v1.IndexManifest
	if err := readJSON(files, "index.json", &index); errors.Is(err, fs.ErrNotExist) {
		return nil, errors.New("it has neither manifest.json nor index.json; make it with `docker save`, not `docker export`")
	} else if err != nil {
		return nil, err
	}
	for _, d := range ours(index.Manifests) {
		tags := []string{d.Annotations["io.containerd.image.name"], d.Annotations["org.opencontainers.image.ref.name"]}
		tags = slices.DeleteFunc(tags, func(tag string) bool { return tag == "" })
		if i := slices.IndexFunc(all, func(s saved) bool { return s.descriptor.Digest == d.Digest }); i >= 0 {
			all[i].RepoTags = append(all[i].RepoTags, tags...)
		} else if len(all) < maxLayers {
			all = append(all, saved{RepoTags: tags, descriptor: d})
		}
	}
	return all, nil
}

func ours(manifests []v1.Descriptor) []v1.Descriptor {
	return slices.DeleteFunc(manifests, func(d v1.Descriptor) bool { return d.Platform != nil && !d.Platform.Satisfies(platform) })
}

var errNoPlatform = fmt.Errorf("it has no image for %s", platform)

func choose(all []saved, reference string) (saved, error) {
	var names []string
	for _, s := range all {
		named := slices.ContainsFunc(s.RepoTags, func(tag string) bool { return sameName(tag, reference) }) || reference == s.descriptor.Digest.String()
		if named || reference == "" && len(all) == 1 {
			return s, nil
		}
		names = append(names, cmp.Or(strings.Join(s.RepoTags, ", "), s.descriptor.Digest.String()))
	}
	if len(all) == 0 {
		return saved{}, errNoPlatform
	}
	return saved{}, fmt.Errorf("choose one of its images with --select: %.1000s", strings.Join(names, ", "))
}

func sameName(a, b string) bool {
	x, err1 := name.ParseReference(a)
	y, err2 := name.ParseReference(b)
	return a == b || err1 == nil && err2 == nil && x.Name() == y.Name()
}

func blobPath(h v1.Hash) string { return "blobs/" + h.Algorithm + "/" + h.Hex }

func (s *saved) follow(files *rootfs.Tree, depth int) error {
	var m struct {
		Manifests, Layers []v1.Descriptor
		Config            *v1.Descriptor
	}
	if err := readJSON(files, blobPath(s.descriptor.Digest), &m); err != nil {
		return err
	}
	if m.Config == nil {
		if m.Manifests = ours(m.Manifests); len(m.Manifests) == 0 || depth == maxIndexDepth {
			return errNoPlatform
		}
		s.descriptor = m.Manifests[0]
		return s.follow(files, depth+1)
	}
	s.Config = blobPath(m.Config.Digest)
	for _, layer := range m.Layers {
		s.Layers = append(s.Layers, blobPath(layer.Digest))
	}
	return nil
}

func readJSON(files *rootfs.Tree, file string, into any) error {
	content, err := files.Open(file)
	if err != nil {
		return err
	}
	if content.Size() > maxJSONBytes {
		return fmt.Errorf("%.200q is over %d MiB", file, maxJSONBytes>>20)
	}
	data, err := io.ReadAll(verified(file, content))
	if err = cmp.Or(err, json.Unmarshal(data, into)); err != nil {
		return fmt.Errorf("%.200q: %w", file, err)
	}
	return nil
}

// verified checks a file that is named by its digest.
func verified(file string, content io.Reader) io.Reader {
	sum, ok := strings.CutPrefix(file, "blobs/sha256/")
	if !ok {
		return content
	}
	return &checksummed{content, sha256.New(), sum}
}

type checksummed struct {
	r    io.Reader
	hash hash.Hash
	sum  string
}

func (c *checksummed) Read(p []byte) (int, error) {
	n, err := c.r.Read(p)
	if c.hash.Write(p[:n]); errors.Is(err, io.EOF) && fmt.Sprintf("%x", c.hash.Sum(nil)) != c.sum {
		err = errors.New("its checksum is wrong, so the archive is damaged")
	}
	return n, err
}
