package fleet

import (
	"context"

	"github.com/airlock/airlock/pkg/telemetry"
	"github.com/airlock/airlock/services/scheduler/internal/placement"
)

// OfferMetrics adds the figures of the whole fleet, which every scheduler gives alike.
func (v *View) OfferMetrics() {
	v.offerSum("airlock.fleet.capacity", "What the open workers hand out", (*member).capacity)
	v.offerSum("airlock.fleet.used", "How much of that is taken", func(m *member) placement.Resources { return m.used })
}

func (v *View) offerSum(name, description string, of func(*member) placement.Resources) {
	telemetry.Gauge(name, "resource", description, func(context.Context) map[string]int64 {
		total := map[string]int64{"workers": 0, "cpus": 0, "memory_mib": 0, "sandboxes": 0}
		v.eachLive(func(m *member) {
			if !m.open() {
				return
			}
			r := of(m)
			total["workers"] += int64(min(r.Sandboxes, 1))
			total["cpus"] += int64(r.CPUs)
			total["memory_mib"] += int64(r.MemoryMiB)
			total["sandboxes"] += int64(r.Sandboxes)
		})
		return total
	})
}
