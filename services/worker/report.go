package worker

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/shape"
)

// reportSpacing folds a burst of changes into one report.
const reportSpacing = 50 * time.Millisecond

// reportLoop reports on every change that matters, and regularly besides.
func (w *worker) reportLoop(ctx context.Context) {
	heard := true
	for {
		err := w.sendReport(ctx)
		if (err == nil) != heard && ctx.Err() == nil {
			heard = err == nil
			slog.Info("contact with the scheduler changed", "heard", heard, "error", err)
		}
		w.forgetOldTombstones()
		if !daemon.Sleep(ctx, reportSpacing) {
			return
		}
		select {
		case <-w.reportUp:
		case <-time.After(bus.ReportInterval):
		case <-ctx.Done():
			return
		}
	}
}

func (w *worker) sendReport(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, bus.ReportInterval)
	defer cancel()
	reply, err := w.bus.Report(ctx, w.report())
	if err != nil {
		return err
	}
	sizes := map[shape.Shape]int{}
	for _, p := range reply.Pools {
		if _, ok := w.origins.Templates()[p.Shape.GetTemplate()]; ok {
			sizes[shape.FromProto(p.Shape)] = int(p.Size)
		}
	}
	for _, digest := range reply.Unwanted {
		w.shelf.Drop(digest)
	}
	w.setRoots(reply.Roots)
	w.pools.setSizes(sizes)
	return nil
}

func (w *worker) report() *fleetv1.Report {
	info := w.host.Driver().Info()
	var host unix.Sysinfo_t
	_ = unix.Sysinfo(&host) // It worked at our start.
	capacity := proto.CloneOf(w.config.capacity)
	capacity.DiskMib = largestDisk(w.config.dir)
	r := &fleetv1.Report{
		Worker: w.config.name, Address: w.config.address, Vmm: info.Name, Emulated: info.Emulated,
		Capacity: capacity, HostUptimeSeconds: host.Uptime, Pools: w.pools.report(),
		Templates: slices.Sorted(maps.Keys(w.origins.Templates())), Platform: w.origins.Platform(), Snapshots: w.shelf.Cached(),
	}
	for _, sh := range w.origins.Ready() {
		r.Origins = append(r.Origins, sh.Proto())
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, s := range w.sandboxes {
		r.Sandboxes = append(r.Sandboxes, &fleetv1.SandboxStatus{
			SandboxId: s.ID, Generation: s.Generation, Phase: s.phase, PolicyVersion: s.policyVersion.Load(),
			IdleMillis: s.activity.idle(s.phase == fleetv1.SandboxStatus_PAUSED).Milliseconds(),
		})
	}
	return r
}
