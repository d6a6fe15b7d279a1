package sandboxes

import (
	"context"
	"errors"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
	"github.com/airlock/airlock/services/scheduler/internal/volumes"
)

// Each capture of a writer is a commit, in the transaction that records it. So a sandbox that the record
// has given up can commit nothing. And a writer only ever starts from its volumes' last commits, or from
// its kept disk: where a capture has an earlier version, it boots instead, with the last commit in its place.

func writesVolumes(row db.Sandbox) bool { return volumes.Decode(row.Mounts).Writes() }

func volumeOf(ctx context.Context, q *db.Queries, row db.Sandbox, m volumes.Mount) (db.Volume, error) {
	return q.VolumeGet(ctx, db.VolumeGetParams{TenantID: row.TenantID, ID: m.VolumeID})
}

// volumesToStart describes a sandbox's volumes for the order to start it.
func volumesToStart(ctx context.Context, q *db.Queries, row db.Sandbox) ([]*fleetv1.Volume, error) {
	var described []*fleetv1.Volume
	for _, m := range volumes.Decode(row.Mounts) {
		one := &fleetv1.Volume{Name: m.Name, Mount: &agentv1.Mount{Slot: m.Slot, Path: m.Path, ReadOnly: m.ReadOnly}}
		described = append(described, one)
		if m.Copy {
			continue
		}
		v, err := volumeOf(ctx, q, row, m)
		if err != nil {
			return nil, err
		}
		one.Mount.SizeMib = v.SizeMib
		switch {
		case row.State == lifecycle.Creating:
			one.Attach = true
			one.Digest = m.Digest
		case row.FromDisk && m.Writes():
			one.Attach = true
			one.Digest = v.Digest
		}
	}
	return described, nil
}

// commitAfter names a volume that the sandbox writes, and whose last commit is not what a capture has.
// It is empty if there is none.
func (c *change) commitAfter(ctx context.Context, capture db.Capture) (string, error) {
	saved := volumes.Decode(capture.Mounts)
	for _, m := range volumes.Decode(c.Mounts) {
		if !m.Writes() {
			continue
		}
		v, err := volumeOf(ctx, c.q, c.Sandbox, m)
		if err != nil {
			return "", err
		}
		if then := saved.At(m.Slot); then == nil || then.Digest != v.Digest {
			return m.Name, nil
		}
	}
	return "", nil
}

// checkVolumesRollBack refuses a rollback that would discard a commit unasked.
func (c *change) checkVolumesRollBack(ctx context.Context, req *airlockv1.RollbackSandboxRequest, to db.Capture) error {
	switch {
	case !volumes.Decode(c.Mounts).Like(volumes.Decode(to.Mounts)):
		return apierr.Invalid.New("the snapshot has other volumes than the sandbox; create a new sandbox from it instead")
	case req.BootFromDisk && req.RewindVolumes:
		return apierr.Invalid.New("--boot-from-disk keeps the volumes' commits, and --rewind-volumes discards them; give one")
	case req.BootFromDisk || req.RewindVolumes:
		return nil
	}
	name, err := c.commitAfter(ctx, to)
	if err != nil || name == "" {
		return err
	}
	return apierr.WrongState.New("the volume %q has been committed since that snapshot; add --boot-from-disk "+
		"to keep it at its last commit, or --rewind-volumes to take it back too", name)
}

// noteVolumesLoaded records the versions that a sandbox's later VM has started with.
// Only now, when it is sure to run, does a rollback take its volumes back.
func (c *change) noteVolumesLoaded(ctx context.Context, capture db.Capture) error {
	mounts, saved := volumes.Decode(c.Mounts), volumes.Decode(capture.Mounts)
	for _, m := range mounts.InLockOrder() {
		own := mounts.At(m.Slot)
		if then := saved.At(m.Slot); then != nil {
			own.Digest = then.Digest
			own.StoredBytes = then.StoredBytes
		}
		if !m.Writes() {
			continue
		}
		v, err := volumeOf(ctx, c.q, c.Sandbox, m)
		if err != nil {
			return err
		}
		if c.State != lifecycle.RollingBack || c.FromDisk || own.Digest == v.Digest {
			own.Digest = v.Digest
			own.StoredBytes = v.StoredBytes
		} else if err := c.commit(ctx, *own, 0); err != nil {
			return err
		}
	}
	c.Mounts = mounts.Encode()
	return nil
}

// storeVolumes notes the versions that a capture has stored, and may commit those that the sandbox writes.
// A reader keeps the version that it was given, of which a capture differs by what was written as it was mounted.
func (c *change) storeVolumes(ctx context.Context, stored []*fleetv1.SandboxStatus_CapturedVolume, commits bool) error {
	versions := map[int32]*fleetv1.SandboxStatus_CapturedVolume{}
	for _, version := range stored {
		if !snapshot.IsDigest(version.Digest) {
			return errors.New("the worker did not say where a volume is")
		}
		versions[version.Slot] = version
	}
	mounts := volumes.Decode(c.Mounts)
	for _, m := range mounts.InLockOrder() {
		version := versions[m.Slot]
		if version == nil {
			continue
		}
		own := mounts.At(m.Slot)
		own.StoredBytes = version.SizeBytes
		if !m.ReadOnly {
			own.Digest = version.Digest
		}
		if !m.Writes() || !commits {
			continue
		}
		if err := c.commit(ctx, *own, version.AddedBytes); err != nil {
			return err
		}
	}
	c.Mounts = mounts.Encode()
	return nil
}

// commit makes a mount's version its volume's last commit.
func (c *change) commit(ctx context.Context, m volumes.Mount, addedBytes int64) error {
	changed, err := c.q.VolumeCommit(ctx, db.VolumeCommitParams{
		ID:          m.VolumeID,
		SandboxID:   c.ID,
		Digest:      m.Digest,
		StoredBytes: m.StoredBytes,
		AddedBytes:  addedBytes,
	})
	if err == nil && changed == 0 {
		return errors.New("the sandbox is not the volume's writer")
	}
	return err
}

// adoptedMounts makes copies of the volumes of a VM that the record does not know, since others may have written them.
func adoptedMounts(status *fleetv1.SandboxStatus) (mounts volumes.Mounts) {
	for _, v := range status.Volumes {
		m := v.GetMount()
		mounts = append(mounts, volumes.Mount{Slot: m.GetSlot(), Name: v.Name, Path: m.GetPath(), ReadOnly: m.GetReadOnly()})
	}
	return mounts.Copies()
}
