package worker

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/shape"
)

// heed acts on the scheduler's answer to a report.
func (w *Worker) heed(reply *fleetv1.ReportReply, made time.Time) {
	defer w.markHeard()
	if w.displaced.Swap(reply.Displaced) != reply.Displaced && reply.Displaced {
		slog.Error("another machine has this worker's name, so this one waits until that has long been silent",
			"worker", w.config.Name)
	}
	// The wall clock knows if the host has slept meanwhile.
	age := max(time.Since(made), time.Since(made.Round(0)))
	w.lease.Extend(w.host.Uptime() - age + time.Duration(reply.LeaseMillis)*time.Millisecond)
	sizes := map[shape.Shape]bounds{}
	for _, p := range reply.Pools {
		stored, _ := w.origins.Decode(p.Template) // A create says what is wrong with it.
		if _, own := w.origins.Templates()[p.Shape.GetTemplate()]; own || stored != nil {
			sizes[shape.FromProto(p.Shape)] = bounds{int(p.Size), int(max(p.Size, p.MaxSize)), stored}
		}
	}
	for _, digest := range reply.Unwanted {
		w.snapshots.Drop(digest)
	}
	w.shortestIdle.Store(reply.ShortestIdleMillis)
	w.setRoots(reply.Roots)
	w.pools.setSizes(sizes)
	w.forgetOldTombstones()
	w.tidy(reply.UnwantedTemplates)
	w.mu.Lock()
	defer w.mu.Unlock()
	if reply.Removed && len(w.sandboxes) == 0 {
		w.quit(fmt.Errorf("%w; to use this machine again, give it another name than %s", errRemoved, w.config.Name))
	}
}

// tidy holds up no report, since removing a large file takes time.
func (w *Worker) tidy(gone []string) {
	if w.tidying.TryLock() {
		go func() {
			defer w.tidying.Unlock()
			w.origins.Tidy(gone, w.config.CacheBytes)
			w.snapshots.Trim()
		}()
	}
}

// awaitHeard gives a worker that has just started a moment for its first answer.
func (w *Worker) awaitHeard() bool {
	select {
	case <-w.heard:
		return true
	case <-time.After(bus.BeatInterval):
		return false
	}
}

var errRemoved = errors.New("the operator has removed this worker for good")

// describe gives a report, or unless whole is set a heartbeat.
func (w *Worker) describe(whole bool) *fleetv1.Report {
	info := w.host.VMM()
	capacity := proto.CloneOf(w.config.Capacity)
	disk := w.host.Disk()
	capacity.DiskMib = largestDisk(disk.Free)
	capacity.DiskHeldMib = disk.Held >> 20
	capacity.DiskFreeMib = max(0, disk.Free>>20)
	r := &fleetv1.Report{
		Worker:            w.config.Name,
		Machine:           w.config.Machine,
		Address:           w.config.Address,
		Vmm:               info.Name,
		Emulated:          info.Emulated,
		Capacity:          capacity,
		HostUptimeSeconds: int64(math.Ceil(w.host.Uptime().Seconds())),
		Pools:             w.pools.report(),
		Templates:         slices.Sorted(maps.Keys(w.origins.Templates())),
		Platform:          w.origins.Platform(),
		OtherVmmVersions:  w.origins.OtherVersions(),
		BaseSum:           w.origins.BaseSum(),
		Incarnation:       w.incarnation,
		HasVolumes:        true,
		Unfit:             w.Unfit(),
	}
	for _, sh := range w.origins.Ready() {
		r.Origins = append(r.Origins, sh.Proto())
	}
	if whole {
		r.Snapshots = w.snapshots.Cached()
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, s := range w.liveAndEnded() {
		quarantined := s.inQuarantine()
		if !whole && !quarantined {
			continue
		}
		status := &fleetv1.SandboxStatus{
			SandboxId: s.ID, Generation: s.Generation, Phase: s.phase, PolicyVersion: s.inForce.Load().GetVersion(),
			IdleMillis: s.activity.idle(s.phase == fleetv1.SandboxStatus_PAUSED).Milliseconds(),
			Held:       s.held.Load(), Leased: s.inForce.Load().GetLeased(), HasDisk: s.phase == fleetv1.SandboxStatus_FAILED,
		}
		status.Evict = s.evictAsked.Load() != nil
		// The record does not count it, so its room is not on offer.
		if r.Sandboxes = append(r.Sandboxes, status); quarantined {
			status.Phase = fleetv1.SandboxStatus_QUARANTINED
			status.Tenant, status.Shape = s.Tenant, s.Shape.Proto()
			for _, v := range s.Volumes {
				status.Volumes = append(status.Volumes, v.describe())
			}
			capacity.Cpus, capacity.MemoryMib, capacity.Sandboxes = capacity.Cpus-s.Shape.CPUs, capacity.MemoryMib-s.Shape.MemoryMiB, capacity.Sandboxes-1
		}
	}
	return r
}

// liveAndEnded lists every sandbox that is held here. The caller holds w.mu.
func (w *Worker) liveAndEnded() []*sandbox {
	return slices.AppendSeq(slices.Collect(maps.Values(w.sandboxes)), maps.Values(w.ended))
}
