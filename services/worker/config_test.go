package worker

import (
	"testing"

	"github.com/airlock/airlock/pkg/api/fleetv1"
)

func TestOvercommit(t *testing.T) {
	for text, want := range map[string]int32{
		"": 1000, "1": 1000, " 4\r": 4000, "1.5": 1500, "0.5": 0, "21": 0, "NaN": 0, "4x": 0, "1,5": 0,
	} {
		t.Setenv("AIRLOCK_WORKER_OVERCOMMIT", text)
		c := Config{Capacity: &fleetv1.Report_Capacity{MemoryMib: 1000}}
		err := c.overcommit()
		if (err != nil) != (want == 0) || err == nil && (c.Capacity.MemoryMib != want || (c.realMemoryBytes() > 0) != (want > 1000)) {
			t.Errorf("%q gave %d MiB of %d bytes, and %v", text, c.Capacity.MemoryMib, c.realMemoryBytes(), err)
		}
	}
}
