package sandboxes

import (
	"context"
	"strings"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/telemetry"
	"github.com/airlock/airlock/services/scheduler/internal/database"
)

var (
	countCreates = telemetry.Counter("airlock.creates", "pool",
		"Sandboxes started from a template, by whether a warm VM was there")
	countSnapshotBytes = telemetry.Counter("airlock.snapshot.bytes", "part",
		"Bytes of the snapshots taken: whole, and added to the store")
)

func countCreate(poolHit bool) {
	if poolHit {
		countCreates("hit", 1)
	} else {
		countCreates("miss", 1)
	}
}

// OfferMetrics adds the count of all sandboxes, which every scheduler gives alike.
func OfferMetrics(d *database.DB) {
	telemetry.Gauge("airlock.sandboxes", "state", "Sandboxes on record", func(ctx context.Context) map[string]int64 {
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		rows, err := d.SandboxCountByState(ctx)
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
}
