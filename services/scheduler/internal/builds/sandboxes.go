package builds

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/jobs"
	"github.com/airlock/airlock/services/scheduler/internal/sandboxes"
)

// maxDeleting bounds the abandoned sandboxes that are deleted at a time.
const maxDeleting = 16

// Sandboxes opens and closes the sandboxes in which builders run steps.
type Sandboxes struct {
	db          *database.DB
	creator     *sandboxes.Creator
	transitions *sandboxes.Transitions
	directory   *sandboxes.Directory
}

// OpenSandbox implements the builders' call.
func (s *Sandboxes) OpenSandbox(
	ctx context.Context, req *fleetv1.OpenSandboxRequest,
) (*fleetv1.OpenSandboxResponse, error) {
	b, err := claimed(ctx, s.db, req.Claim)
	if err != nil {
		return nil, err
	}
	if req.Template == nil {
		return nil, apierr.Invalid.New("template: value is required")
	}
	ctx = sandboxes.AsTenant(ctx, b.TenantID)
	var sb *airlockv1.Sandbox
	switch {
	case req.Template.Snapshot != "":
		sb, err = s.openSnapshot(ctx, b, req.Template.Snapshot)
	case req.Trial:
		err = s.tryTemplate(ctx, b, req.Template)
	default:
		sb, err = s.openTemplate(ctx, b, req.Template)
	}
	if err != nil {
		return nil, s.explainQuota(ctx, b, err)
	}
	if req.Trial {
		return &fleetv1.OpenSandboxResponse{}, nil
	}
	at, err := s.directory.Locate(ctx, &fleetv1.LocateRequest{Tenant: b.TenantID, SandboxId: sb.Id})
	if err != nil {
		return nil, err
	}
	return &fleetv1.OpenSandboxResponse{SandboxId: sb.Id, Generation: at.Generation, Worker: at.Worker,
		Address: at.Address}, nil
}

// explainQuota has a builder wait where the quota will be free again by itself.
func (s *Sandboxes) explainQuota(ctx context.Context, b db.Build, err error) error {
	if !apierr.OverQuota.Has(err) {
		return err
	}
	if another, _ := s.db.BuildSandboxOfAnother(ctx,
		db.BuildSandboxOfAnotherParams{TenantID: b.TenantID, Token: b.Token}); another {
		return apierr.NoCapacity.New("another of your builds is using your quota")
	}
	return err
}

func (s *Sandboxes) openTemplate(ctx context.Context, b db.Build, t *snapshotv1.Template) (*airlockv1.Sandbox, error) {
	request := new(airlockv1.CreateBuildRequest)
	if err := proto.Unmarshal(b.Request, request); err != nil {
		return nil, err
	}
	v, err := recordTemplate(ctx, s.db.Queries, b.TenantID, t)
	if err != nil {
		return nil, err
	}
	return s.creator.CreateForBuild(ctx, sandboxes.BuildSandbox{
		Build:   b,
		Need:    fleet.Need{Shape: v.Shape()},
		Egress:  request.Egress,
		Secrets: request.Secrets,
	})
}

// tryTemplate starts a template once, unless the tenant has that very version already.
func (s *Sandboxes) tryTemplate(ctx context.Context, b db.Build, t *snapshotv1.Template) error {
	v, err := recordTemplate(ctx, s.db.Queries, b.TenantID, t)
	if err != nil {
		return err
	}
	_, err = s.db.VersionFind(ctx, db.VersionFindParams{TenantID: b.TenantID, Digest: v.Digest})
	if !errors.Is(err, pgx.ErrNoRows) {
		return err
	}
	sb, err := s.creator.CreateForBuild(ctx,
		sandboxes.BuildSandbox{Build: b, Need: fleet.Need{Shape: v.Shape()}, Trial: true})
	if err != nil {
		return err
	}
	return s.release(ctx, b, sb.Id)
}

// openSnapshot lets the guest write out what it has cached, and then boots its disk,
// which gives it no process and the present agent.
func (s *Sandboxes) openSnapshot(ctx context.Context, b db.Build, digest string) (*airlockv1.Sandbox, error) {
	capture, err := s.db.VersionCapture(ctx, db.VersionCaptureParams{TenantID: b.TenantID, Digest: digest})
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, apierr.NoTemplate.New("the template has been removed during the build")
	}
	if err != nil {
		return nil, err
	}
	wanted := sandboxes.BuildSandbox{Build: b,
		Need: fleet.Need{Shape: sandboxes.ShapeOfCapture(capture), Capture: &capture}}
	sb, err := s.creator.CreateForBuild(ctx, wanted)
	if apierr.Incompatible.Has(err) {
		wanted.Need.FromDisk = true
		return s.creator.CreateForBuild(ctx, wanted)
	}
	if err != nil {
		return nil, err
	}
	if _, err := s.transitions.SuspendSandbox(ctx, &airlockv1.SuspendSandboxRequest{Id: sb.Id}); err != nil {
		return nil, err
	}
	return s.transitions.ResumeSandbox(ctx, &airlockv1.ResumeSandboxRequest{Id: sb.Id, BootFromDisk: true})
}

// CloseSandbox implements the builders' call.
func (s *Sandboxes) CloseSandbox(ctx context.Context, req *fleetv1.CloseSandboxRequest) (*emptypb.Empty, error) {
	b, err := claimed(ctx, s.db, req.Claim)
	if err != nil {
		return nil, err
	}
	return &emptypb.Empty{}, s.release(ctx, b, req.SandboxId)
}

// release deletes a sandbox, if it is this claim's.
func (s *Sandboxes) release(ctx context.Context, b db.Build, id string) error {
	released, err := s.db.BuildSandboxRelease(ctx, db.BuildSandboxReleaseParams{SandboxID: id, Token: b.Token})
	if err != nil || released == 0 {
		return err
	}
	return s.delete(ctx, b.TenantID, id)
}

func (s *Sandboxes) delete(ctx context.Context, tenant, id string) error {
	_, err := s.transitions.DeleteSandbox(sandboxes.AsTenant(ctx, tenant), &airlockv1.DeleteSandboxRequest{Id: id})
	if apierr.NoSandbox.Has(err) {
		return nil
	}
	return err
}

// DeleteAbandoned deletes the sandboxes whose builds have ended, or gone to another builder.
func (s *Sandboxes) DeleteAbandoned(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, database.QueryDeadline)
	defer cancel()
	rows, err := s.db.BuildSandboxListLeft(ctx)
	if err != nil {
		return err
	}
	var group errgroup.Group
	group.SetLimit(maxDeleting)
	for _, row := range rows {
		group.Go(jobs.Recovering(ctx, func() error { return s.delete(ctx, row.TenantID, row.ID) }))
	}
	return group.Wait()
}
