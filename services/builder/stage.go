package builder

import (
	"cmp"
	"context"
	"maps"
	"os"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/dockerfile"
	contract "github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/rootfs"
	"github.com/airlock/airlock/pkg/shape"
)

// stage is a template in the making: two disks, and the steps since, each a blob.
type stage struct {
	root, layer string
	steps       []string
	size        shape.Shape
	config      *airlockv1.ImageConfig
	warmStart   *airlockv1.WarmStart
	args        dockerfile.Vars
	// hasCmd is whether this stage, and not its image, has set the CMD.
	hasCmd bool
}

func (j *job) newStage(t *snapshotv1.Template) *stage {
	d := shape.Default
	return (&stage{root: t.Root, layer: t.Layer, config: t.Config, warmStart: t.WarmStart, size: shape.Shape{
		CPUs: cmp.Or(j.req.GetCpus(), t.Cpus, d.CPUs), MemoryMiB: cmp.Or(j.req.GetMemoryMib(), t.MemoryMib, d.MemoryMiB), DiskMiB: cmp.Or(j.req.GetDiskMib(), t.DiskMib, d.DiskMiB),
	}}).clone()
}

func (s *stage) clone() *stage {
	c := *s
	c.steps, c.args, c.hasCmd = slices.Clone(s.steps), dockerfile.Vars{}, false
	c.config = &airlockv1.ImageConfig{Env: map[string]string{}, Labels: map[string]string{}}
	maps.Copy(c.args, s.args)
	proto.Merge(c.config, s.config)
	return &c
}

// id names its files.
func (s *stage) id() string { return keyOf(s.root, s.layer, s.steps) }

// vars are what its next instruction sees.
func (s *stage) vars() dockerfile.Vars {
	// Docker gives every stage a PATH, which `ENV PATH=/more:$PATH` relies on.
	vars := dockerfile.Vars{"PATH": contract.DefaultPath}
	maps.Copy(vars, s.args)
	maps.Copy(vars, s.config.Env)
	return vars
}

func (s *stage) onDisks(layer string) *snapshotv1.Template {
	return &snapshotv1.Template{Root: s.root, Layer: layer, Cpus: s.size.CPUs, MemoryMib: s.size.MemoryMiB, DiskMib: s.size.DiskMiB}
}

// settle joins a stage's layer and its steps into one disk. The root is left as it is,
// so what a rebuild costs does not grow with the image.
func (j *job) settle(ctx context.Context, s *stage) (*snapshotv1.Template, error) {
	if len(s.steps) == 0 {
		return s.onDisks(s.layer), nil
	}
	layer, err := j.diskOnce(ctx, keyOf("disk", s.layer, s.steps), func(disk *os.File) error {
		blobs := s.steps
		if s.layer != "" {
			earlier, err := j.readLayer(ctx, s)
			if blobs = append([]string{earlier}, s.steps...); err != nil {
				return err
			}
		}
		tree, err := j.readTree(ctx, rootfs.Overlay, blobs...)
		if err != nil {
			return err
		}
		defer tree.Close()
		return tree.WriteDisk(ctx, disk, contract.LayerLabel)
	})
	return s.onDisks(layer), err
}

// readLayer has a guest read the disk, since the host reads no filesystem of a user's.
func (j *job) readLayer(ctx context.Context, s *stage) (string, error) {
	return j.once(ctx, keyOf("layer", s.layer), func(f *os.File) (err error) {
		g := j.findGuest(func(g *guest) bool { return g.layer == s.layer })
		if g == nil {
			if g, err = j.openGuest(ctx, s.onDisks(s.layer)); err != nil {
				return err
			}
		}
		return g.read(ctx, exporting(agentv1.Step_LAYER), f)
	})
}

// advance adds a step to a stage. Unless the cache has one that says and reads the same, do makes it.
func (j *job) advance(ctx context.Context, s *stage, says string, reads []*parcel, do func(*guest) error) error {
	key := keyOf("step", s.id(), says)
	for _, p := range reads {
		key = keyOf(key, p.digest)
	}
	sum, err := j.cached(ctx, key)
	if sum != "" {
		j.log.note("cached")
		s.steps = append(s.steps, sum)
	}
	if sum != "" || err != nil {
		return err
	}
	for _, p := range reads {
		if p.fetch == nil {
			continue
		}
		if err := p.fetch(); err != nil {
			return err
		}
	}
	g, err := j.guestAt(ctx, s)
	if err == nil {
		g.stageID = ""
		err = do(g)
	}
	if err == nil {
		sum, err = j.produce(ctx, key, func(f *os.File) error { return g.read(ctx, exporting(agentv1.Step_LAST_STEP), f) })
	}
	if err != nil {
		return err
	}
	s.steps = append(s.steps, sum)
	g.stageID = s.id()
	return nil
}

// wire is what a step says.
func wire(m proto.Message) string {
	data, _ := proto.MarshalOptions{Deterministic: true}.Marshal(m) // Sending it says if it cannot be.
	return string(proto.MessageName(m)) + string(data)
}
