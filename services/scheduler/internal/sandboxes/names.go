package sandboxes

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/names"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

// checkName takes the empty name for none.
func checkName(name string) error {
	if name != "" && !names.Valid(name) {
		return apierr.Invalid.New("name: %.100q is not a sandbox's name: %s", name, names.Rule)
	}
	return nil
}

// explainTakenName gives the caller's error where the record has refused a name.
func explainTakenName(err error, name string) error {
	if database.Violates(err, "sandbox_names") {
		return apierr.NameTaken.New("there is a sandbox %q already; choose another name, or delete it", name)
	}
	return err
}

// ResolveName implements the gateways' call.
func (d *Directory) ResolveName(
	ctx context.Context, req *fleetv1.ResolveNameRequest,
) (*fleetv1.ResolveNameResponse, error) {
	row, err := d.db.SandboxGetByName(ctx, db.SandboxGetByNameParams{TenantID: req.Tenant, Name: req.Name})
	if errors.Is(err, pgx.ErrNoRows) || row.State == lifecycle.Deleted && !req.EvenDeleted {
		return &fleetv1.ResolveNameResponse{}, nil
	}
	return &fleetv1.ResolveNameResponse{SandboxId: row.ID}, err
}

// maxNameTries bounds the tries at a name whose sandboxes keep going away.
const maxNameTries = 8

// createIfMissing answers with the sandbox that has the request's name, whoever has made it.
func (c *Creator) createIfMissing(
	ctx context.Context, req *airlockv1.CreateSandboxRequest,
) (*airlockv1.Sandbox, error) {
	var failure error
	for range maxNameTries {
		row, err := c.db.SandboxGetByName(ctx, db.SandboxGetByNameParams{TenantID: tenantOf(ctx), Name: req.Name})
		if err != nil && !errors.Is(err, pgx.ErrNoRows) {
			return nil, err
		}
		if err == nil && !lifecycle.Gone(row.State) {
			row, err = c.driver.awaitCreated(ctx, row)
			if lifecycle.Gone(row.State) {
				continue
			}
			return answer(row, err)
		}
		if failure != nil && !apierr.NameTaken.Has(failure) {
			break
		}
		sb, err := c.create(ctx, req)
		// Another caller's sandbox may be what has used up the room or the quota, or what has the volume.
		kind, _ := apierr.KindOf(err)
		if !slices.Contains([]apierr.Kind{apierr.NameTaken, apierr.OverQuota, apierr.NoCapacity, apierr.VolumeInUse}, kind) {
			return sb, err
		}
		failure = err
	}
	return nil, cmp.Or(failure, apierr.Unavailable.New("each sandbox named %q went away at once; try again", req.Name))
}
