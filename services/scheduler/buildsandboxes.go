package scheduler

import (
	"bytes"
	"cmp"
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

// buildLabel shows a tenant which of its sandboxes a build has made.
const buildLabel = "airlock.build"

func (s *scheduler) OpenSandbox(ctx context.Context, req *fleetv1.OpenSandboxRequest) (*fleetv1.OpenSandboxResponse, error) {
	b, request, err := s.claimed(ctx, req.Claim)
	if err != nil || req.Template == nil {
		return nil, cmp.Or(err, apierr.Invalid.New("template: value is required"))
	}
	ctx = asTenant(ctx, b.TenantID)
	var sb *airlockv1.Sandbox
	if req.Template.Snapshot != "" {
		sb, err = s.openSnapshot(ctx, b, req.Template.Snapshot)
	} else {
		sb, err = s.openTemplate(ctx, b, request, req)
	}
	if apierr.OverQuota.Has(err) {
		if passing, _ := s.db.BuildSandboxOfAnother(ctx, db.BuildSandboxOfAnotherParams{TenantID: b.TenantID, Token: b.Token}); passing {
			err = apierr.NoCapacity.New("another of your builds is using your quota")
		}
	}
	if err != nil || req.Trial {
		return &fleetv1.OpenSandboxResponse{}, err
	}
	at, err := s.Locate(ctx, &fleetv1.LocateRequest{Tenant: b.TenantID, SandboxId: sb.Id})
	return &fleetv1.OpenSandboxResponse{SandboxId: sb.Id, Generation: at.GetGeneration(), Worker: at.GetWorker(), Address: at.GetAddress()}, err
}

func (s *scheduler) openTemplate(ctx context.Context, b db.Build, request *airlockv1.CreateBuildRequest, req *fleetv1.OpenSandboxRequest) (*airlockv1.Sandbox, error) {
	v, err := recordTemplate(ctx, s.db, b.TenantID, req.Template)
	if err != nil {
		return nil, err
	}
	n := need{shape: v.Shape()}
	if !req.Trial {
		return s.createFor(ctx, b, n, &airlockv1.CreateSandboxRequest{Egress: request.Egress, Secrets: request.Secrets})
	}
	if _, err := s.db.VersionFind(ctx, db.VersionFindParams{TenantID: b.TenantID, Digest: v.Digest}); !errors.Is(err, pgx.ErrNoRows) {
		return nil, err
	}
	sb, err := s.createFor(ctx, b, n, &airlockv1.CreateSandboxRequest{})
	if err != nil {
		return nil, err
	}
	return nil, s.closeSandbox(ctx, b, sb.Id)
}

// openSnapshot lets the guest write out what it has cached, and then boots its disk,
// which gives it no process and the present agent.
func (s *scheduler) openSnapshot(ctx context.Context, b db.Build, digest string) (*airlockv1.Sandbox, error) {
	image, err := s.db.VersionImage(ctx, db.VersionImageParams{TenantID: b.TenantID, Digest: digest})
	if errors.Is(err, pgx.ErrNoRows) {
		err = apierr.NoTemplate.New("the template has been removed during the build")
	}
	if err != nil {
		return nil, err
	}
	n := need{shape: shapeOfImage(image), image: &image}
	sb, err := s.createFor(ctx, b, n, &airlockv1.CreateSandboxRequest{})
	if n.fromDisk = true; apierr.Incompatible.Has(err) {
		return s.createFor(ctx, b, n, &airlockv1.CreateSandboxRequest{})
	}
	if err == nil {
		_, err = s.SuspendSandbox(ctx, &airlockv1.SuspendSandboxRequest{Id: sb.Id})
	}
	if err != nil {
		return nil, err
	}
	return s.ResumeSandbox(ctx, &airlockv1.ResumeSandboxRequest{Id: sb.Id, BootFromDisk: true})
}

func (s *scheduler) createFor(ctx context.Context, b db.Build, n need, req *airlockv1.CreateSandboxRequest) (*airlockv1.Sandbox, error) {
	req.Template, req.Cpus, req.MemoryMib, req.DiskMib = b.Name, &n.shape.CPUs, &n.shape.MemoryMiB, &n.shape.DiskMiB
	req.Labels, req.IdlePause, req.IdleSuspend = map[string]string{buildLabel: b.ID}, &durationpb.Duration{}, &durationpb.Duration{}
	p, err := newSandbox(ctx, req)
	if p.FromDisk = n.fromDisk; n.image != nil {
		p.LoadID = &n.image.ID
	} else if template.IsDigest(n.shape.Template) {
		p.TemplateDigest = n.shape.Template
	}
	if err == nil {
		err = s.db.BuildSandboxInsert(ctx, db.BuildSandboxInsertParams{SandboxID: p.ID, TenantID: b.TenantID, BuildID: b.ID, Token: b.Token})
	}
	if err != nil {
		return nil, err
	}
	row, err := s.place(ctx, p, n)
	return s.created(ctx, row, err)
}

// isForBuild asks the record only about those that look it.
func (s *scheduler) isForBuild(ctx context.Context, row db.Sandbox) (bool, error) {
	if !bytes.Contains(row.Labels, []byte(buildLabel)) {
		return false, nil
	}
	ctx, cancel := context.WithTimeout(ctx, queryDeadline)
	defer cancel()
	return s.db.BuildSandboxExists(ctx, row.ID)
}

func (s *scheduler) CloseSandbox(ctx context.Context, req *fleetv1.CloseSandboxRequest) (*emptypb.Empty, error) {
	b, _, err := s.claimed(ctx, req.Claim)
	if err == nil {
		err = s.closeSandbox(ctx, b, req.SandboxId)
	}
	return &emptypb.Empty{}, err
}

func (s *scheduler) closeSandbox(ctx context.Context, b db.Build, id string) error {
	if own, err := s.db.BuildSandboxRelease(ctx, db.BuildSandboxReleaseParams{SandboxID: id, Token: b.Token}); err != nil || own == 0 {
		return err
	}
	return s.deleteFor(ctx, b.TenantID, id)
}

func (s *scheduler) deleteFor(ctx context.Context, tenant, id string) error {
	if _, err := s.DeleteSandbox(asTenant(ctx, tenant), &airlockv1.DeleteSandboxRequest{Id: id}); !apierr.NoSandbox.Has(err) {
		return err
	}
	return nil
}

// clearBuildSandboxes deletes those whose builds have ended, or gone to another builder.
func (s *scheduler) clearBuildSandboxes(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, queryDeadline)
	defer cancel()
	rows, err := s.db.BuildSandboxListLeft(ctx)
	var group errgroup.Group
	group.SetLimit(16)
	for _, row := range rows {
		group.Go(func() error { return s.deleteFor(ctx, row.TenantID, row.ID) })
	}
	return cmp.Or(group.Wait(), err)
}
