package sandboxes

import (
	"context"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
)

// buildLabel shows a tenant which of its sandboxes a build has made.
const buildLabel = "airlock.build"

// BuildSandbox describes a sandbox in which a build works.
type BuildSandbox struct {
	Build   db.Build
	Need    fleet.Need
	Egress  *airlockv1.EgressPolicy
	Secrets map[string]string
	// Trial is set if it only shows whether a template starts, so that one worker's word is enough.
	Trial bool
}

// CreateForBuild makes a sandbox that builders may call, and that goes with its build.
func (c *Creator) CreateForBuild(ctx context.Context, b BuildSandbox) (*airlockv1.Sandbox, error) {
	ctx = AsTenant(ctx, b.Build.TenantID)
	req := withShape(&airlockv1.CreateSandboxRequest{
		Labels:      map[string]string{buildLabel: b.Build.ID},
		IdlePause:   durationpb.New(0),
		IdleSuspend: durationpb.New(0),
		Egress:      b.Egress,
		Secrets:     b.Secrets,
	}, b.Build.Name, b.Need.Shape)
	attempts := maxStartAttempts
	if b.Trial {
		attempts = 1
	}
	return c.onAnyWorker(ctx, attempts, func(failedOn []string) (db.Sandbox, error) {
		p, err := newRow(ctx, req)
		if err != nil {
			return db.Sandbox{}, err
		}
		if b.Need.Capture == nil && template.IsDigest(b.Need.Shape.Template) {
			p.TemplateDigest = b.Need.Shape.Template
		}
		err = c.db.BuildSandboxInsert(ctx, db.BuildSandboxInsertParams{
			SandboxID: p.ID,
			TenantID:  p.TenantID,
			BuildID:   b.Build.ID,
			Token:     b.Build.Token,
		})
		if err != nil {
			return db.Sandbox{}, err
		}
		b.Need.Avoid = failedOn
		return c.place(ctx, p, b.Need)
	})
}
