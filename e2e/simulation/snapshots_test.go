package simulation

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"iter"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/services/worker"
)

// writesKey is where a fake snapshot's manifest keeps all that its guest held. So the
// real collector can read and collect it.
const writesKey = "writes"

func writesOf(m *snapshot.Manifest) string { return m.TemplateEnv[writesKey] }

// snapshots is a worker's cache, over the fleet's store.
type snapshots struct{ *workerProcess }

func (s snapshots) Capture(
	ctx context.Context, p worker.Placement, v worker.VM, req worker.CaptureRequest,
) (*fleetv1.SandboxStatus_Captured, error) {
	var saved contents
	err := req.Still(func() error {
		if err := s.work(ctx, 50*time.Millisecond); err != nil {
			return err
		}
		return v.(*vmHandle).save(&saved)
	})
	if err != nil {
		return nil, err
	}
	return s.store(ctx, p, saved, req)
}

func (s snapshots) CaptureDisk(
	ctx context.Context, p worker.Placement, d worker.KeptDisk, req worker.CaptureRequest,
) (*fleetv1.SandboxStatus_Captured, error) {
	saved, err := s.readDisk(d)
	if err != nil {
		return nil, err
	}
	return s.store(ctx, p, saved, worker.CaptureRequest{VolumesOnly: req.VolumesOnly, Saved: func() {}})
}

func (s snapshots) readDisk(d worker.KeptDisk) (saved contents, _ error) {
	v := d.(*vmHandle).vm
	err := s.do(func() error {
		if !s.host.vms[v] {
			return errors.New("the disk has been removed")
		}
		saved = contents{v.writes, v.volume}
		return nil
	})
	return saved, err
}

func (s snapshots) BootDisk(
	ctx context.Context, p worker.Placement, d worker.KeptDisk, sh shape.Shape,
) (worker.Restored, error) {
	saved, err := s.readDisk(d)
	if err != nil {
		return worker.Restored{}, err
	}
	v, err := s.startVM(ctx, sh, saved)
	if err != nil {
		return worker.Restored{}, err
	}
	return worker.Restored{VM: v, SandboxID: p.ID, Origin: new(snapshotv1.Manifest)}, nil
}

func (s snapshots) store(
	ctx context.Context, p worker.Placement, saved contents, req worker.CaptureRequest,
) (*fleetv1.SandboxStatus_Captured, error) {
	captured := &fleetv1.SandboxStatus_Captured{Platform: origins{}.Platform()}
	described := &snapshotv1.Manifest{SandboxId: p.ID, TemplateEnv: map[string]string{writesKey: saved.writes}}
	var all []*snapshot.Manifest
	if saved.volume != nil {
		version := saved.volume.manifest()
		all = append(all, version)
		described.Volumes = []*snapshotv1.Volume{{Digest: version.Digest, ReadOnly: saved.volume.readOnly}}
		described.TemplateEnv[volumeKey] = saved.volume.writes
		captured.Volumes = []*fleetv1.SandboxStatus_CapturedVolume{{Digest: version.Digest}}
	}
	m, err := snapshot.NewManifest(described)
	if err != nil {
		return nil, err
	}
	if req.Share != "" {
		s.shared.Store(req.Share, m)
	}
	if !req.VolumesOnly {
		req.Saved()
	}
	if err := s.reachStore(ctx); err != nil {
		return nil, err
	}
	for _, m := range append(all, m) {
		if err := s.fleet.space.PutManifest(ctx, m); err != nil {
			return nil, err
		}
		s.fleet.with(func() { s.host.cache[m.Digest] = m })
	}
	captured.Ref = &snapshotv1.Ref{KeyId: s.fleet.space.KeyID(), Digest: m.Digest}
	captured.SizeBytes = int64(len(m.Bytes))
	return captured, nil
}

func (s snapshots) reachStore(ctx context.Context) error {
	if err := s.work(ctx, 150*time.Millisecond); err != nil {
		return err
	}
	return s.do(func() error {
		if s.host.storeOutages > 0 {
			return apierr.StoreFailed.New("the object store does not answer")
		}
		return nil
	})
}

func (s snapshots) fetch(ctx context.Context, digest string) (*snapshot.Manifest, error) {
	if m := locked(s.fleet, func() *snapshot.Manifest { return s.host.cache[digest] }); m != nil {
		return m, nil
	}
	if err := s.reachStore(ctx); err != nil {
		return nil, err
	}
	m, err := s.fleet.space.GetManifest(ctx, digest)
	if err != nil {
		return nil, err
	}
	s.fleet.with(func() { s.host.cache[digest] = m })
	return m, nil
}

func (s snapshots) Fetch(ctx context.Context, _ worker.Placement, _ worker.VM, digest string) error {
	_, err := s.fetch(ctx, digest)
	return err
}

func (s snapshots) open(ctx context.Context, req worker.RestoreRequest) (*snapshot.Manifest, error) {
	if req.Digest != "" {
		return s.fetch(ctx, req.Digest)
	}
	if m, ok := s.shared.Load(req.Shared); ok {
		return m.(*snapshot.Manifest), nil
	}
	return nil, apierr.StartFailed.New("the worker has restarted since it shared the snapshot")
}

func (s snapshots) Restore(ctx context.Context, _ worker.Placement, req worker.RestoreRequest) (worker.Restored, error) {
	m, err := s.open(ctx, req)
	if err != nil {
		return worker.Restored{}, err
	}
	v, err := s.startVM(ctx, req.Shape, contents{writesOf(m), volumeOf(m)})
	if err != nil {
		return worker.Restored{}, err
	}
	return worker.Restored{VM: v, SandboxID: m.SandboxId, Origin: new(snapshotv1.Manifest)}, nil
}

func (snapshots) Serve(worker.Placement, worker.VM) {}
func (snapshots) Trim()                             {}

func (s snapshots) Cached() []string {
	return locked(s.fleet, func() []string { return slices.Collect(maps.Keys(s.host.cache)) })
}

func (s snapshots) Drop(digest string) { s.fleet.with(func() { delete(s.host.cache, digest) }) }

// memoryStore is an objects.Store.
type memoryStore struct{ objects sync.Map }

func (s *memoryStore) Put(_ context.Context, key string, data []byte) error {
	s.objects.Store(key, data)
	return nil
}

func (s *memoryStore) PutFile(context.Context, string, string) error { return errors.ErrUnsupported }

func (s *memoryStore) Open(_ context.Context, key string) (io.ReadCloser, error) {
	data, ok := s.objects.Load(key)
	if !ok {
		return nil, fs.ErrNotExist
	}
	return io.NopCloser(bytes.NewReader(data.([]byte))), nil
}

func (s *memoryStore) Has(_ context.Context, key string) (bool, error) {
	_, ok := s.objects.Load(key)
	return ok, nil
}

func (s *memoryStore) Move(_ context.Context, from, to string) error {
	data, ok := s.objects.Load(from)
	if !ok {
		return fs.ErrNotExist
	}
	s.objects.Store(to, data)
	s.objects.Delete(from)
	return nil
}

func (s *memoryStore) Delete(_ context.Context, key string) error {
	s.objects.Delete(key)
	return nil
}

func (s *memoryStore) List(_ context.Context, prefix string) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		for key := range s.objects.Range {
			if strings.HasPrefix(key.(string), prefix) && !yield(key.(string), nil) {
				return
			}
		}
	}
}
