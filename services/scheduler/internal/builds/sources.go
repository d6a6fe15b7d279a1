package builds

import (
	"context"
	"encoding/json"
	"maps"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/objects"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/templates"
)

// sources tells builders of the templates and snapshots that builds start from.
type sources struct {
	db     *database.DB
	store  objects.Store
	blobs  *blobs
	view   *fleet.View
	orders *fleet.Orders
}

func (s *sources) FindSource(ctx context.Context, req *fleetv1.FindSourceRequest) (*fleetv1.FindSourceResponse, error) {
	b, err := claimed(ctx, s.db, req.Claim)
	if err != nil {
		return nil, err
	}
	var t *snapshotv1.Template
	switch {
	case template.IsBase(req.Template):
		t, err = s.fromBase(ctx, b.TenantID)
	case req.Template != "":
		t, err = s.fromTemplate(ctx, b.TenantID, req.Template)
	default:
		t, err = s.fromOwnSnapshot(ctx, b)
	}
	return &fleetv1.FindSourceResponse{Template: t}, err
}

func (s *sources) fromOwnSnapshot(ctx context.Context, b db.Build) (*snapshotv1.Template, error) {
	if b.StoredCaptureID == nil {
		return nil, apierr.Invalid.New("the build is not of a snapshot")
	}
	var env map[string]string
	if err := json.Unmarshal(b.Env, &env); err != nil {
		return nil, err
	}
	return s.fromCapture(ctx, *b.StoredCaptureID, env)
}

func (s *sources) fromTemplate(ctx context.Context, tenant, ref string) (*snapshotv1.Template, error) {
	found, _, err := templates.FindVersion(ctx, s.db.Queries, tenant, ref)
	if err != nil {
		return nil, err
	}
	_, v, err := templates.Load(ctx, s.db.Queries, found.Digest)
	if err != nil {
		return nil, err
	}
	if found.StoredCaptureID != nil {
		return s.fromCapture(ctx, *found.StoredCaptureID, v.Config.GetEnv())
	}
	return v.Template, s.shareDisks(ctx, tenant, v.Disks()...)
}

// fromCapture reads what a sandbox ran on from its origin, which outlasts that template.
func (s *sources) fromCapture(ctx context.Context, id int64, env map[string]string) (*snapshotv1.Template, error) {
	capture, err := s.db.CaptureGet(ctx, id)
	if err != nil {
		return nil, err
	}
	storeID, err := s.db.StoreID(ctx)
	if err != nil {
		return nil, err
	}
	manifest, err := snapshot.Private(s.store, storeID, capture.KeyID, nil).GetManifest(ctx, capture.Digest)
	if err != nil {
		return nil, err
	}
	base, err := snapshot.Public(s.store, storeID).GetManifest(ctx, manifest.Origin)
	if err != nil {
		return nil, err
	}
	space, err := s.blobs.space(ctx, capture.TenantID, base.KeyId != "")
	if err != nil {
		return nil, err
	}
	if err := space.OpenTemplate(base); err != nil {
		return nil, err
	}
	t := &snapshotv1.Template{
		Root:      base.Disks[snapshot.RootDisk],
		Layer:     base.Disks[snapshot.LayerDisk],
		Snapshot:  capture.Digest,
		Cpus:      capture.Cpus,
		MemoryMib: capture.MemoryMib,
		DiskMib:   capture.DiskMib,
		Config:    &airlockv1.ImageConfig{Env: map[string]string{}, User: base.TemplateUser, Workdir: base.TemplateWorkdir},
	}
	maps.Copy(t.Config.Env, base.TemplateEnv)
	maps.Copy(t.Config.Env, env)
	return t, s.shareDisks(ctx, capture.TenantID, (&template.Version{Template: t}).Disks()...)
}

// fromBase has one worker put its "base" into the object store.
func (s *sources) fromBase(ctx context.Context, tenant string) (*snapshotv1.Template, error) {
	if err := s.view.AwaitWorker(ctx); err != nil {
		return nil, err
	}
	sum, worker := s.view.Base()
	if sum == "" {
		return nil, fleet.ErrOldWorkers
	}
	storeID, err := s.db.StoreID(ctx)
	if err != nil {
		return nil, err
	}
	if err := s.shareDisks(ctx, tenant, sum); err != nil {
		return nil, err
	}
	order := &fleetv1.Order{Action: &fleetv1.Order_PublishBase_{PublishBase: &fleetv1.Order_PublishBase{StoreId: storeID}}}
	status, err := s.orders.SendUntilAnswered(ctx, fleet.Placement{Worker: worker}, order)
	if err != nil {
		return nil, err
	}
	return &snapshotv1.Template{
		Root:      sum,
		Config:    &airlockv1.ImageConfig{Env: template.BaseEnv()},
		Cpus:      shape.Default.CPUs,
		MemoryMib: shape.Default.MemoryMiB,
		DiskMib:   shape.Default.DiskMiB,
	}, apierr.FromProblem(status.Problem)
}

// shareDisks lets a tenant build on disks that it has come by honestly, and keeps them meanwhile.
func (s *sources) shareDisks(ctx context.Context, tenant string, sums ...string) error {
	for _, sum := range sums {
		if err := s.db.BlobPut(ctx, db.BlobPutParams{TenantID: tenant, Sha256: sum, Stored: true}); err != nil {
			return err
		}
	}
	return nil
}
