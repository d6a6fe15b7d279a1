package qemu

import (
	"sync"
	"time"
)

func readTSC() uint64

// TSCKilohertz is the rate of the host's time-stamp counter, which an emulated
// guest reads as its own.
var TSCKilohertz = sync.OnceValue(func() uint64 {
	startTicks, start := sampleTSC()
	time.Sleep(100 * time.Millisecond)
	endTicks, end := sampleTSC()
	return uint64(float64(endTicks-startTicks) / end.Sub(start).Seconds() / 1000)
})

// sampleTSC reads counter and clock together: the closest pair of several,
// since the thread may be preempted between the two.
func sampleTSC() (ticks uint64, at time.Time) {
	best := ^uint64(0)
	for range 20 {
		before, now, after := readTSC(), time.Now(), readTSC()
		if after-before < best {
			best, ticks, at = after-before, before+(after-before)/2, now
		}
	}
	return ticks, at
}
