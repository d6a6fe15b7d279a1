package scheduler

import (
	"context"
	"strings"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/telemetry"
	"github.com/airlock/airlock/services/scheduler/internal/placement"
)

var (
	countCreates       = telemetry.Counter("airlock.creates", "pool", "Sandboxes started from a template, by whether a warm VM was there")
	countSnapshotBytes = telemetry.Counter("airlock.snapshot.bytes", "part", "Bytes of the snapshots taken: whole, and added to the store")
)

// offerMetrics adds the figures of the whole fleet, which every scheduler gives alike.
func (s *scheduler) offerMetrics() {
	telemetry.Gauge("airlock.sandboxes", "state", "Sandboxes on record", func(ctx context.Context) map[string]int64 {
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		rows, err := s.db.SandboxCountByState(ctx)
		if err != nil {
			return nil
		}
		counts := map[string]int64{}
		for number, name := range airlockv1.Sandbox_State_name {
			if number != 0 {
				counts[strings.ToLower(name)] = 0
			}
		}
		for _, row := range rows {
			counts[string(row.State)] = row.Count
		}
		return counts
	})
	sum := func(name, description string, of func(*member) placement.Resources) {
		telemetry.Gauge(name, "resource", description, func(context.Context) map[string]int64 {
			total := map[string]int64{"workers": 0, "cpus": 0, "memory_mib": 0, "sandboxes": 0}
			s.fleet.eachLive(func(m *member) {
				if r := of(m); !m.closed {
					total["workers"] += int64(min(r.Sandboxes, 1))
					total["cpus"] += int64(r.CPUs)
					total["memory_mib"] += int64(r.MemoryMiB)
					total["sandboxes"] += int64(r.Sandboxes)
				}
			})
			return total
		})
	}
	sum("airlock.fleet.capacity", "What the open workers hand out", (*member).capacity)
	sum("airlock.fleet.used", "How much of that is taken", func(m *member) placement.Resources { return m.used })
}
