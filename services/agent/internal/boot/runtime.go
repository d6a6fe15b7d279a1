package boot

import (
	"fmt"
	"math"
	"os"
	"strconv"
	"time"
)

// monitorSlack is one tick of the guest's kernel.
const monitorSlack = 4 * time.Millisecond

// calmMonitor lets the timers of Go's monitor thread wait for the kernel's tick. It would
// otherwise wake every 20 µs at the start of each call, and a guest pays dearly for
// timers and switches. The runtime starts that thread first. It only saves time, so
// failing is no error.
func calmMonitor() {
	threads, _ := os.ReadDir("/proc/self/task")
	first := math.MaxInt
	for _, thread := range threads {
		if id, _ := strconv.Atoi(thread.Name()); id > os.Getpid() {
			first = min(first, id)
		}
	}
	_ = os.WriteFile(fmt.Sprint("/proc/", first, "/timerslack_ns"), fmt.Append(nil, monitorSlack.Nanoseconds()), 0)
}
