package worker

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/telemetry"
)

// volumeSyncDeadline bounds the wait for a guest to write what it caches of its volumes.
const volumeSyncDeadline = 5 * time.Minute

// volumeRecord is one of a sandbox's volumes.
type volumeRecord struct {
	Slot     int32  `json:"slot"`
	Name     string `json:"name"`
	Path     string `json:"path"`
	ReadOnly bool   `json:"read_only"`
	// WantedMiB is a size that it is still to grow to, or zero.
	WantedMiB int32 `json:"wanted_mib"`
}

func recordVolumes(volumes []*fleetv1.Volume) (records []volumeRecord) {
	for _, v := range volumes {
		m := v.GetMount()
		records = append(records, volumeRecord{Slot: m.GetSlot(), Name: v.Name, Path: m.GetPath(), ReadOnly: m.GetReadOnly()})
	}
	return records
}

func (v volumeRecord) describe() *fleetv1.Volume {
	mount := &agentv1.Mount{Slot: v.Slot, Path: v.Path, ReadOnly: v.ReadOnly, SizeMib: v.WantedMiB}
	return &fleetv1.Volume{Name: v.Name, Mount: mount}
}

// setUpVolumes gives a new VM its volumes. Unless its guest has just booted, that has
// mounted all but those that are attached now, and a failure to grow one does not fail the start.
func (w *Worker) setUpVolumes(ctx context.Context, s *sandbox, vm VM, volumes []*fleetv1.Volume, booted bool) error {
	for _, v := range volumes {
		err := telemetry.Timed(ctx, "volume.mount", func(ctx context.Context) error {
			if v.Attach {
				if err := w.snapshots.AttachVolume(ctx, s.Placement, vm, v); err != nil {
					return err
				}
			}
			return vm.MountVolume(ctx, v.Mount)
		})
		if err != nil && (v.Attach || booted) {
			return aboutVolume(v.Name, err)
		}
		if err != nil {
			s.logFailure(ctx, slog.LevelWarn, "a volume did not grow", err)
		}
	}
	return nil
}

// aboutVolume keeps an error's kind.
func aboutVolume(name string, err error) error {
	if kind, known := apierr.KindOf(err); known {
		return kind.New("volume %q: %s", name, apierr.Message(err))
	}
	return fmt.Errorf("volume %q: %w", name, err)
}

// growVolumes notes the sizes, so that a sandbox that is paused grows them when it runs.
func (w *Worker) growVolumes(s *sandbox, volumes []*fleetv1.Volume) error {
	phase, alive := w.control(s)
	defer s.control.Unlock()
	if !alive {
		return nil
	}
	wanted := slices.Clone(s.Volumes)
	for i, have := range wanted {
		for _, v := range volumes {
			if v.Mount.GetSlot() == have.Slot && !have.ReadOnly {
				wanted[i].WantedMiB = max(have.WantedMiB, v.Mount.GetSizeMib())
			}
		}
	}
	w.setVolumes(s, wanted)
	if phase != fleetv1.SandboxStatus_RUNNING {
		return s.vm.Keep(s.sandboxRecord)
	}
	return w.finishGrowth(s)
}

// finishGrowth needs s.control, and a guest that runs.
func (w *Worker) finishGrowth(s *sandbox) error {
	ctx, cancel := s.withPatience(s.life, growDeadline)
	defer cancel()
	for i, v := range s.Volumes {
		if v.WantedMiB == 0 {
			continue
		}
		if err := s.vm.MountVolume(ctx, v.describe().Mount); err != nil {
			return aboutVolume(v.Name, err)
		}
		grown := slices.Clone(s.Volumes)
		grown[i].WantedMiB = 0
		w.setVolumes(s, grown)
	}
	return nil
}

// setVolumes needs s.control. Reports read them under w.mu.
func (w *Worker) setVolumes(s *sandbox, volumes []volumeRecord) {
	w.mu.Lock()
	defer w.mu.Unlock()
	s.Volumes = volumes
}

// syncVolumes needs s.control, and a guest that runs. Only one that still answers gets much time.
func (w *Worker) syncVolumes(s *sandbox) error {
	if !slices.ContainsFunc(s.Volumes, func(v volumeRecord) bool { return !v.ReadOnly }) {
		return nil
	}
	asking, cancel := s.withPatience(s.life, answerPatience)
	defer cancel()
	err := s.vm.AwaitAgent(asking)
	if err == nil {
		ctx, cancel := s.withPatience(s.life, volumeSyncDeadline)
		defer cancel()
		err = w.servingPolicies(s, func() error { return s.vm.SyncVolumes(ctx) })
	}
	if err != nil {
		return apierr.WrongState.New("the guest of sandbox %s did not write out its volumes (%.300s); "+
			"try again, or restart it and commit what has reached them", s.ID, apierr.Message(err))
	}
	return nil
}
