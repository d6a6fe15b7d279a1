// Package images reads container images from registries and archives. All in them is untrusted.
package images

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

const (
	maxLayers = 512
	// maxJSONBytes bounds a manifest, an index or a configuration.
	maxJSONBytes = 4 << 20
)

var platform = v1.Platform{OS: "linux", Architecture: "amd64"}

// Image is the one for our platform.
type Image struct {
	// Digest is its manifest's, if it is from a registry.
	Digest string
	Config *airlockv1.ImageConfig
	Layers []Layer
}

// Layer is an archive, perhaps compressed. Reading it fails at its end if it is damaged.
type Layer struct {
	Size int64
	Open func() (io.ReadCloser, error)
}

func newImage(rawConfig []byte, layers []Layer) (*Image, error) {
	file, err := v1.ParseConfigFile(bytes.NewReader(rawConfig))
	switch {
	case err != nil:
		return nil, fmt.Errorf("its configuration is malformed: %w", err)
	case len(layers) > maxLayers:
		return nil, fmt.Errorf("it has over %d layers", maxLayers)
	case cmp.Or(file.OS, platform.OS) != platform.OS || cmp.Or(file.Architecture, platform.Architecture) != platform.Architecture:
		return nil, fmt.Errorf("it is for %.40q, and sandboxes are %s; build or save it with --platform %[2]s", file.OS+"/"+file.Architecture, platform)
	}
	c := file.Config
	config := &airlockv1.ImageConfig{
		Env: map[string]string{}, User: c.User, Entrypoint: c.Entrypoint, Cmd: c.Cmd, Shell: c.Shell, Labels: c.Labels, StopSignal: c.StopSignal, OnBuild: c.OnBuild,
		ExposedPorts: slices.Sorted(maps.Keys(c.ExposedPorts)), Volumes: slices.Sorted(maps.Keys(c.Volumes)),
	}
	if c.WorkingDir != "" {
		config.Workdir = path.Clean("/" + c.WorkingDir)
	}
	if c.Healthcheck != nil {
		config.Healthcheck = c.Healthcheck.Test
	}
	for _, pair := range c.Env {
		if name, value, ok := strings.Cut(pair, "="); ok && name != "" {
			config.Env[name] = value
		}
	}
	return &Image{Config: config, Layers: layers}, nil
}
