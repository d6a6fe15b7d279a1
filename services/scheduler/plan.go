package scheduler

import (
	"cmp"
	"context"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

// source is what a new sandbox starts from.
type source struct {
	// name is the template's, as the sandbox will show it, and digest is set unless a worker is to say it.
	name, digest string
	// shape has the default size.
	shape shape.Shape
	// These are set where it carries on from a snapshot.
	image    *db.Image
	env      []byte
	snapshot string
}

func (s *scheduler) sourceOf(ctx context.Context, req *airlockv1.CreateSandboxRequest) (source, error) {
	if req.FromSnapshot != "" {
		return s.fromSnapshot(ctx, req)
	}
	if req.Template == "" || template.IsBase(req.Template) {
		return source{name: template.Base, shape: shape.Default}, nil
	}
	v, ref, err := findVersion(ctx, s.db, rpcmeta.Get(ctx, rpcmeta.Tenant), req.Template)
	from := source{name: template.Ref{Name: v.Name, Tag: ref.Tag}.String(), digest: v.Digest, shape: shapeOfVersion(v)}
	if err != nil || v.ImageID == nil {
		return from, err
	}
	_, version, err := loadTemplate(ctx, s.db, v.Digest)
	if err != nil {
		return from, err
	}
	image, err := s.image(ctx, *v.ImageID)
	from.image, from.env = &image, encodeMap(version.Config.GetEnv())
	return from, err
}

func (s *scheduler) fromSnapshot(ctx context.Context, req *airlockv1.CreateSandboxRequest) (source, error) {
	found, err := findSnapshot(ctx, s.db, req.FromSnapshot)
	from := source{name: found.Image.Template, shape: shapeOfImage(found.Image), image: &found.Image, env: found.Snapshot.Env, snapshot: found.Snapshot.ID}
	switch {
	case err != nil:
	case cmp.Or(req.Template, from.name) != from.name, resize(from.shape, req) != from.shape:
		err = apierr.Invalid.New("the snapshot is of %s, and neither template nor size can be changed; leave them out", from.shape)
	case found.Image.Digest == "":
		err = errNotStored(req.FromSnapshot)
	}
	return from, err
}

func (s *scheduler) planCreate(ctx context.Context, req *airlockv1.CreateSandboxRequest) (p db.SandboxInsertParams, n need, err error) {
	from, err := s.sourceOf(ctx, req)
	n = need{shape: resize(from.shape, req), image: from.image, fromDisk: req.BootFromDisk}
	full := proto.CloneOf(req)
	full.Template, full.Cpus, full.MemoryMib, full.DiskMib = from.name, &n.shape.CPUs, &n.shape.MemoryMiB, &n.shape.DiskMiB
	switch {
	case err != nil:
	case from.image == nil && req.BootFromDisk:
		err = apierr.Invalid.New("boot_from_disk needs a snapshot to take the disk from")
	case from.image != nil && n.shape != from.shape:
		err = apierr.Invalid.New("the template keeps a snapshot's processes, so its size cannot be changed; leave that out, or build it with --files-only")
	case from.image != nil:
		full.Env, err = mergeEnv(from.env, req.Env, req.Secrets)
	}
	if err == nil {
		p, err = newSandbox(ctx, full)
	}
	if err != nil {
		return p, n, err
	}
	if p.TemplateDigest, p.Fingerprint = from.digest, rpcmeta.Fingerprint(req); n.image != nil {
		p.LoadID, p.FromDisk, p.FromSnapshot = &n.image.ID, req.BootFromDisk, from.snapshot
	}
	return p, n, checkSecrets(ctx, s.db, p.TenantID, req.Secrets)
}
