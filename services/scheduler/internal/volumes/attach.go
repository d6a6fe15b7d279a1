package volumes

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

// maxHelpers bounds the calls that read one volume's files at a time, since each takes a VM.
const maxHelpers = 4

// ErrHelpers means that calls to a volume's files are in the way, which will not last.
var ErrHelpers = apierr.VolumeInUse.New("the volume's files are in use through the API or `airlock cp`; try again")

// Plan adds what a request asks for to the copies that a new sandbox's capture brings.
func Plan(ctx context.Context, q *db.Queries, copies Mounts, req *airlockv1.CreateSandboxRequest) (Mounts, error) {
	mounts := copies
	for _, asked := range req.Volumes {
		path, err := CleanPath(asked.Path)
		if err != nil {
			return nil, err
		}
		if asked.Copy {
			return nil, apierr.Invalid.New("volumes: copy cannot be asked for; a fork or a snapshot makes copies")
		}
		v, err := Find(ctx, q, asked.Volume)
		if err != nil {
			return nil, err
		}
		added := Mount{VolumeID: v.ID, Name: v.Name, Path: path, ReadOnly: asked.ReadOnly}
		if mounts, err = mounts.With(added, req.BootFromDisk); err != nil {
			return nil, err
		}
	}
	return mounts, nil
}

// InsertAttached inserts a sandbox with its attachments. It needs a transaction, and reads
// each volume's last commit under a lock, so that no writer starts from an earlier one.
func InsertAttached(ctx context.Context, q *db.Queries, p db.SandboxInsertParams) (db.Sandbox, error) {
	mounts := Decode(p.Mounts)
	var attachments []db.AttachmentInsertParams
	for _, m := range mounts.InLockOrder() {
		if m.Copy {
			continue
		}
		v, err := Lock(ctx, q, p.TenantID, m.VolumeID)
		if err != nil {
			return db.Sandbox{}, err
		}
		if err := admit(ctx, q, m, p.Helper); err != nil {
			return db.Sandbox{}, err
		}
		mounts.At(m.Slot).Digest = v.Digest
		mounts.At(m.Slot).StoredBytes = v.StoredBytes
		attachments = append(attachments, db.AttachmentInsertParams{VolumeID: v.ID, SandboxID: p.ID, Writes: m.Writes()})
	}
	p.Mounts = mounts.Encode()
	row, err := q.SandboxInsert(ctx, p)
	if err != nil {
		return row, err
	}
	for _, a := range attachments {
		if err := q.AttachmentInsert(ctx, a); err != nil {
			return row, err
		}
	}
	return row, nil
}

func admit(ctx context.Context, q *db.Queries, m Mount, helper bool) error {
	if m.Writes() {
		return checkNoWriter(ctx, q, m)
	}
	if !helper {
		return nil
	}
	helpers, err := q.VolumeCountHelpers(ctx, m.VolumeID)
	if err == nil && helpers >= maxHelpers {
		return ErrHelpers
	}
	return err
}

func checkNoWriter(ctx context.Context, q *db.Queries, m Mount) error {
	writer, err := q.VolumeGetWriter(ctx, m.VolumeID)
	switch {
	case errors.Is(err, pgx.ErrNoRows):
		return nil
	case err != nil:
		return err
	case writer.Helper:
		return ErrHelpers
	}
	who := writer.ID
	if writer.Name != "" {
		who += " (" + writer.Name + ")"
	}
	return apierr.VolumeInUse.New("a volume has one writer at a time, and sandbox %s, which is %s, writes %q; "+
		"write through that sandbox, delete it first, or attach the volume read-only", who, writer.State, m.Name)
}
