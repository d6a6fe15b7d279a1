package builder

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/docker/go-units"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rootfs"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/services/builder/internal/images"
)

// source finds what FROM or --from names, when that is no stage: one of the tenant's
// templates if there is such, and else an image. It must not be changed.
func (j *job) source(ctx context.Context, name string) (s *stage, err error) {
	if s = j.sources[name]; s != nil {
		return s, nil
	}
	var t *snapshotv1.Template
	if ref, ok := template.ParseRef(name); ok && name != "scratch" && !j.builds(ref.Tagged()) {
		if t, err = j.findSource(ctx, name); err != nil && !apierr.NoTemplate.Has(err) {
			return nil, err
		}
	}
	switch {
	case name == "scratch":
		s, err = j.convert(ctx, keyOf("scratch"), &images.Image{Config: new(airlockv1.ImageConfig)})
	case t != nil:
		j.log.note("%s is one of your templates", name)
		s, err = j.fromTemplate(ctx, t)
	default:
		s, err = j.fromImage(ctx, &airlockv1.CreateBuildRequest_Image{Reference: name})
	}
	j.sources[name] = s
	return s, err
}

// builds keeps the template "node", with FROM node, from being built on its own last version.
func (j *job) builds(ref template.Ref) bool {
	name, tags, _ := template.ParseTarget(j.req.Name, j.req.Tags...) // The scheduler has checked them.
	return ref.Name == name && slices.Contains(tags, ref.Tag)
}

func (j *job) findSource(ctx context.Context, ref string) (*snapshotv1.Template, error) {
	resp, err := j.scheduler.FindSource(ctx, &fleetv1.FindSourceRequest{Claim: j.claim, Template: ref})
	return resp.GetTemplate(), err
}

// fromTemplate makes what a snapshot's sandbox had written the stage's first step.
func (j *job) fromTemplate(ctx context.Context, t *snapshotv1.Template) (*stage, error) {
	s := j.newStage(t)
	if t.Snapshot == "" {
		return s, nil
	}
	writes, err := j.once(ctx, keyOf("snapshot", t.Snapshot), func(f *os.File) error {
		g, err := j.openGuest(ctx, t)
		if err != nil {
			return err
		}
		return g.read(ctx, exporting(agentv1.Step_WRITES), f)
	})
	s.steps = []string{writes}
	return s, err
}

func (j *job) fromImage(ctx context.Context, source *airlockv1.CreateBuildRequest_Image) (*stage, error) {
	if source.Upload != "" {
		return j.fromArchive(ctx, source)
	}
	transport := images.NewTransport(j.dialer)
	defer transport.CloseIdleConnections()
	// Even if it is cached, since a tag moves and credentials lapse.
	image, err := images.Pull(ctx, transport, source.Reference, j.req.Credentials)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", source.Reference, err)
	}
	j.log.note("%s is %s", source.Reference, image.Digest)
	return j.convert(ctx, keyOf("image", image.Digest), image)
}

func (j *job) fromArchive(ctx context.Context, source *airlockv1.CreateBuildRequest_Image) (*stage, error) {
	rootKey, configKey := keyOf("archive", source.Upload, source.Reference), keyOf("config", source.Upload, source.Reference)
	root, err1 := j.cached(ctx, rootKey)
	config, err2 := j.cached(ctx, configKey)
	if err := cmp.Or(err1, err2); err != nil {
		return nil, err
	}
	if root != "" && config != "" {
		j.log.note("cached")
		s := j.newStage(&snapshotv1.Template{Root: root})
		return s, j.readBlob(ctx, config, func(r io.Reader) error {
			data, err := io.ReadAll(r)
			return cmp.Or(err, proto.UnmarshalOptions{Merge: true}.Unmarshal(data, s.config))
		})
	}
	files, err := j.readTree(ctx, rootfs.Plain, source.Upload)
	if err != nil {
		return nil, err
	}
	defer files.Close()
	image, err := images.FromArchive(files, source.Reference)
	if err == nil {
		_, err = j.produce(ctx, configKey, func(f *os.File) error {
			data, err := proto.Marshal(image.Config)
			_, written := f.Write(data)
			return cmp.Or(err, written)
		})
	}
	if err != nil {
		return nil, err
	}
	return j.convert(ctx, rootKey, image)
}

// convert makes an image's layers one disk.
func (j *job) convert(ctx context.Context, key string, image *images.Image) (*stage, error) {
	root, err := j.cached(ctx, key)
	if root != "" {
		j.log.note("cached")
	} else if err == nil {
		root, err = j.diskOnce(ctx, key, func(disk *os.File) error {
			tree, err := rootfs.New(j.dir, j.maxBytes)
			if err != nil {
				return err
			}
			defer tree.Close()
			for i, layer := range image.Layers {
				j.log.note("layer %d of %d, %s", i+1, len(image.Layers), units.BytesSize(float64(layer.Size)))
				if err := j.applyLayer(ctx, tree, layer); err != nil {
					return fmt.Errorf("layer %d: %w", i+1, err)
				}
			}
			return tree.WriteDisk(ctx, disk, "")
		})
	}
	return j.newStage(&snapshotv1.Template{Root: root, Config: image.Config}), err
}

func (j *job) applyLayer(ctx context.Context, tree *rootfs.Tree, layer images.Layer) error {
	if layer.Size < 0 || layer.Size > j.maxBytes {
		return fmt.Errorf("it is over %s, which is the operator's AIRLOCK_TEMPLATE_MAX_SIZE", units.BytesSize(float64(j.maxBytes)))
	}
	r, err := layer.Open()
	if err != nil {
		return err
	}
	defer r.Close()
	return tree.Apply(ctx, r, rootfs.Image)
}
