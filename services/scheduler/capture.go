package scheduler

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

const snapshotPrefix = "snap-"

func (s *scheduler) image(ctx context.Context, id int64) (db.Image, error) {
	ctx, cancel := context.WithTimeout(ctx, queryDeadline)
	defer cancel()
	return s.db.ImageGet(ctx, id)
}

func refOf(image db.Image) *snapshotv1.Ref {
	return &snapshotv1.Ref{KeyId: image.KeyID, Digest: image.Digest}
}

func platformOf(image db.Image) *snapshotv1.Platform {
	platform := new(snapshotv1.Platform)
	_ = proto.Unmarshal(image.Platform, platform) // An empty one fits no worker.
	return platform
}

// beginCapture records a capture before any order, which holds the collector back.
func (c *change) beginCapture(ctx context.Context) error {
	id, err := c.q.ImageInsert(ctx, db.ImageInsertParams{
		TenantID: c.TenantID, Template: c.Template, Cpus: c.Cpus, MemoryMib: c.MemoryMib, DiskMib: c.DiskMib,
		TemplateDigest: c.TemplateDigest,
	})
	c.CaptureID, c.dirty = &id, true
	return err
}

// beginSnapshot needs no capture of a sandbox that is suspended.
func (c *change) beginSnapshot(ctx context.Context, kind db.SnapshotKind, name *string) (*fleetv1.Ticket, error) {
	if err := unusable(c.Sandbox); err != nil {
		return nil, err
	}
	image := c.ImageID
	if c.State != lifecycle.Suspended {
		if err := c.beginCapture(ctx); err != nil {
			return nil, err
		}
		image = c.CaptureID
	}
	ticket := &fleetv1.Ticket{SnapshotId: snapshotPrefix + strings.ToLower(rand.Text()[:idLength]), ImageId: *image}
	return ticket, c.q.SnapshotInsert(ctx, db.SnapshotInsertParams{
		ID: ticket.SnapshotId, TenantID: c.TenantID, Name: name, Kind: kind, SandboxID: c.ID, ImageID: *image, Env: c.Env,
	})
}

func (c *change) storeCapture(ctx context.Context, captured *fleetv1.SandboxStatus_Captured) error {
	platform, err := proto.Marshal(captured.GetPlatform())
	if err != nil || !snapshot.IsDigest(captured.GetRef().GetDigest()) {
		return errors.Join(errors.New("the worker did not say where the snapshot is"), err)
	}
	countSnapshotBytes("whole", captured.SizeBytes)
	countSnapshotBytes("added", captured.AddedBytes)
	id := *c.CaptureID
	c.CaptureID, c.dirty = nil, true
	c.clearProblem()
	return c.q.ImageStore(ctx, db.ImageStoreParams{
		ID: id, KeyID: captured.Ref.KeyId, Digest: captured.Ref.Digest, Platform: platform, SizeBytes: captured.SizeBytes, AddedBytes: captured.AddedBytes,
	})
}

// fencedBy reports whether a worker is known to keep the sandbox under its lease.
// Only then may it be recovered unasked.
func (c *change) fencedBy(status *fleetv1.SandboxStatus) bool {
	return c.CheckpointMillis > 0 && status.GetLeased() && status.PolicyVersion >= c.PolicyVersion
}

// failCapture also removes the snapshot that it was for.
func (c *change) failCapture(ctx context.Context, why error) error {
	if c.CaptureID == nil {
		return nil
	}
	id := *c.CaptureID
	c.CaptureID, c.CheckpointStep, c.dirty = nil, -1, true
	return c.q.ImageFail(ctx, db.ImageFailParams{ID: id, Problem: encodeProblem(why)})
}

func (s *scheduler) captureOrder(ctx context.Context, row db.Sandbox) (*fleetv1.Order, error) {
	image, err := s.image(ctx, *row.CaptureID)
	return &fleetv1.Order{Action: &fleetv1.Order_Capture_{Capture: &fleetv1.Order_Capture{Ticket: image.CreateTime.UnixMicro()}}}, err
}

// driveCapture sees through the capture of a sandbox that carries on.
func (s *scheduler) driveCapture(ctx context.Context, row db.Sandbox) job {
	id := *row.CaptureID
	return s.once(ctx, "capture", stayOf(row), id, func(ctx context.Context) (db.Sandbox, error) {
		order, err := s.captureOrder(ctx, row)
		if err != nil {
			return row, err
		}
		status, why := s.insist(ctx, stayOf(row), order)
		if status.GetCaptured() == nil && ended(status) {
			why = apierr.NotRunning.New("sandbox %s ended before its snapshot was stored", row.ID)
		}
		why = cmp.Or(why, apierr.FromProblem(status.GetProblem()))
		return s.updateAny(ctx, row, func(ctx context.Context, c *change) error {
			if c.CaptureID == nil || *c.CaptureID != id {
				return nil
			}
			if why != nil {
				c.noteProblem(why, 0)
				return c.failCapture(ctx, why)
			}
			if c.fencedBy(status) {
				c.ImageID = &id
			}
			s.fleet.cached(c.Worker, status.Captured.GetRef().GetDigest())
			return cmp.Or(c.storeCapture(ctx, status.Captured), c.q.SnapshotTrimCheckpoints(ctx, db.SnapshotTrimCheckpointsParams{SandboxID: c.ID, Kept: c.CheckpointsKept}))
		})
	})
}

// awaitImage returns an image once it is in the store, or why it never will be.
func (s *scheduler) awaitImage(ctx context.Context, sandbox string, id int64) (db.Image, error) {
	for {
		image, err := s.image(ctx, id)
		if err = cmp.Or(err, apierr.FromProblem(decodeProblem(image.Problem))); err != nil || image.Digest != "" {
			return image, err
		}
		row, err := s.db.SandboxGet(ctx, db.SandboxGetParams{ID: sandbox, TenantID: image.TenantID})
		if err == nil && row.CaptureID != nil && *row.CaptureID == id {
			_, err = s.driveCapture(ctx, row).await(ctx)
		}
		if err != nil {
			return image, err
		}
	}
}
