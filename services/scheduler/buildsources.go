package scheduler

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

func (s *scheduler) FindSource(ctx context.Context, req *fleetv1.FindSourceRequest) (*fleetv1.FindSourceResponse, error) {
	b, _, err := s.claimed(ctx, req.Claim)
	var t *snapshotv1.Template
	switch {
	case err != nil:
	case template.IsBase(req.Template):
		t, err = s.baseSource(ctx, b.TenantID)
	case req.Template != "":
		t, err = s.templateSource(ctx, b.TenantID, req.Template)
	case b.ImageID == nil:
		err = apierr.Invalid.New("the build is not of a snapshot")
	default:
		var env map[string]string
		if err = json.Unmarshal(b.Env, &env); err == nil {
			t, err = s.snapshotSource(ctx, *b.ImageID, env)
		}
	}
	return &fleetv1.FindSourceResponse{Template: t}, err
}

func (s *scheduler) templateSource(ctx context.Context, tenant, ref string) (*snapshotv1.Template, error) {
	found, _, err := findVersion(ctx, s.db, tenant, ref)
	if err != nil {
		return nil, err
	}
	_, v, err := loadTemplate(ctx, s.db, found.Digest)
	if err != nil {
		return nil, err
	}
	if found.ImageID != nil {
		return s.snapshotSource(ctx, *found.ImageID, v.Config.GetEnv())
	}
	return v.Template, s.shareDisks(ctx, tenant, v.Disks()...)
}

// snapshotSource reads what a snapshot ran on from its origin, which outlasts that template.
func (s *scheduler) snapshotSource(ctx context.Context, id int64, env map[string]string) (*snapshotv1.Template, error) {
	image, err := s.image(ctx, id)
	if err != nil {
		return nil, err
	}
	public, storeID, err := s.publicSpace(ctx)
	if err != nil {
		return nil, err
	}
	m, err := snapshot.Private(s.store, storeID, image.KeyID, nil).GetManifest(ctx, image.Digest)
	if err == nil {
		m, err = public.GetManifest(ctx, m.Origin)
	}
	if err != nil {
		return nil, err
	}
	t := &snapshotv1.Template{
		Root: m.Disks[snapshot.RootDisk], Layer: m.Disks[snapshot.LayerDisk], Snapshot: image.Digest, Cpus: image.Cpus, MemoryMib: image.MemoryMib, DiskMib: image.DiskMib,
		Config: &airlockv1.ImageConfig{Env: map[string]string{}, User: m.TemplateUser, Workdir: m.TemplateWorkdir},
	}
	maps.Copy(t.Config.Env, m.TemplateEnv)
	maps.Copy(t.Config.Env, env)
	return t, s.shareDisks(ctx, image.TenantID, (&template.Version{Template: t}).Disks()...)
}

// baseSource takes the "base" of one worker, and always the same while the fleet is.
func (s *scheduler) baseSource(ctx context.Context, tenant string) (*snapshotv1.Template, error) {
	if err := s.fleet.awaitWorker(ctx); err != nil {
		return nil, err
	}
	var sum, worker string
	s.fleet.eachLive(func(m *member) {
		if own := m.beat.BaseSum; snapshot.IsDigest(own) && (sum == "" || own < sum) {
			sum, worker = own, m.name
		}
	})
	if sum == "" {
		return nil, errOldWorkers
	}
	_, storeID, err := s.publicSpace(ctx)
	if err = cmp.Or(err, s.shareDisks(ctx, tenant, sum)); err != nil {
		return nil, err
	}
	status, err := s.insist(ctx, stay{worker: worker}, &fleetv1.Order{Action: &fleetv1.Order_PublishBase_{PublishBase: &fleetv1.Order_PublishBase{StoreId: storeID}}})
	d := shape.Default
	return &snapshotv1.Template{Root: sum, Config: &airlockv1.ImageConfig{Env: template.BaseEnv()}, Cpus: d.CPUs, MemoryMib: d.MemoryMiB, DiskMib: d.DiskMiB},
		cmp.Or(err, apierr.FromProblem(status.GetProblem()))
}

// shareDisks lets a tenant build on disks that it has come by honestly, and keeps them meanwhile.
func (s *scheduler) shareDisks(ctx context.Context, tenant string, sums ...string) (err error) {
	for _, sum := range sums {
		err = cmp.Or(err, s.db.BlobPut(ctx, db.BlobPutParams{TenantID: tenant, Sha256: sum, Stored: true}))
	}
	return err
}
