package simulation

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/services/worker"
)

// The fleet has one volume, so that writers contend for it.
const (
	volumeTenant = "default"
	volumeName   = "shared"
	// volumeKey is where a fake manifest keeps what the volume held.
	volumeKey = "volume"
)

// fakeVolume is a text that only grows. Each write makes a new one, so that captures may keep the old.
type fakeVolume struct {
	writes   string
	readOnly bool
}

func (v *fakeVolume) with(text string) *fakeVolume {
	if v == nil || v.readOnly {
		return v
	}
	return &fakeVolume{writes: v.writes + text}
}

func (v *fakeVolume) manifest() *snapshot.Manifest {
	m, err := snapshot.NewManifest(&snapshotv1.Manifest{TemplateEnv: map[string]string{volumeKey: v.writes}})
	if err != nil {
		panic(err)
	}
	return m
}

func volumeOf(m *snapshot.Manifest) *fakeVolume {
	if len(m.Volumes) == 0 {
		return nil
	}
	return &fakeVolume{writes: m.TemplateEnv[volumeKey], readOnly: m.Volumes[0].ReadOnly}
}

func (s snapshots) AttachVolume(ctx context.Context, _ worker.Placement, vm worker.VM, v *fleetv1.Volume) error {
	attached := &fakeVolume{readOnly: v.Mount.ReadOnly}
	if v.Digest != "" {
		m, err := s.fetch(ctx, v.Digest)
		if err != nil {
			return err
		}
		attached.writes = m.TemplateEnv[volumeKey]
	}
	h := vm.(*vmHandle)
	return h.slowly(ctx, func() { h.volume = attached })
}

func (h *vmHandle) MountVolume(ctx context.Context, _ *agentv1.Mount) error {
	return h.slowly(ctx, func() {
		if h.volume == nil {
			h.host.fleet.fail("%s mounts a volume that it was not given", h.vm)
		}
	})
}

func (h *vmHandle) SyncVolumes(ctx context.Context) error {
	if !daemon.Sleep(ctx, locked(h.host.fleet, func() time.Duration { return h.syncTakes })) {
		return ctx.Err()
	}
	return h.process.work(ctx, 10*time.Millisecond)
}

func (f *fleet) createVolume() {
	// The broker's row, by which the collector finds the tenant's part of the store.
	column[string](f, "INSERT INTO snapshot_keys VALUES ($1, $2, '') RETURNING id", f.space.KeyID(), volumeTenant)
	_, err := f.client.CreateVolume(as(volumeTenant), &airlockv1.CreateVolumeRequest{Name: volumeName})
	check(f.t, err)
}

// writer is nil if users know of none.
func (f *fleet) writer() *sandboxModel {
	f.mu.Lock()
	defer f.mu.Unlock()
	if i := slices.IndexFunc(f.model.created, func(s *sandboxModel) bool { return s.writer }); i >= 0 {
		return f.model.created[i]
	}
	return nil
}

// readVolume gives the last commit. It fails the test if the store lacks that, or if that lacks an earlier one's writes.
func (f *fleet) readVolume() (writes string) {
	before := locked(f, func() string { return f.model.committed })
	digests := column[string](f, "SELECT digest FROM volumes")
	if len(digests) == 0 {
		return "" // The run's end has deleted it.
	}
	if digests[0] != "" {
		m, err := f.space.GetManifest(context.Background(), digests[0])
		if err != nil {
			f.with(func() { f.fail("lost commit: %v", err) })
			return ""
		}
		writes = m.TemplateEnv[volumeKey]
	}
	f.with(func() {
		if !strings.HasPrefix(writes, before) {
			f.fail("lost commit: the volume has %q, and had %q", writes, before)
		}
		if len(writes) > len(f.model.committed) {
			f.model.committed = writes
		}
	})
	return writes
}

// volumeSoFar gives a function for the outcome of a call that begins now. If that was answered, the volume must
// have all that the sandbox has written to it, unless the sandbox has gone back in time meanwhile.
func (f *fleet) volumeSoFar(s *sandboxModel) func(call string, err error) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !s.writer || s.active == nil || s.active.volume == nil {
		return func(_ string, err error) error { return err }
	}
	want, epoch := s.active.volume.writes, s.active.epoch
	return func(call string, err error) error {
		if err != nil {
			return err
		}
		got, wentBack := f.readVolume(), f.row(s.id).Epoch != epoch
		f.with(func() {
			if !strings.HasPrefix(got, want) && !wentBack && !s.discarded {
				f.fail("lost commit: the %s of %s was answered, and the volume has %q of %q", call, s.id, got, want)
			}
		})
		return nil
	}
}

func (f *fleet) commit(s *sandboxModel, _ int) error {
	wantCommitted := f.volumeSoFar(s)
	_, err := retrying(f, s.tenant, f.client.CommitVolumes, &airlockv1.CommitVolumesRequest{SandboxId: s.id})
	return wantCommitted("commit", err)
}
