package worker

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/settings"
	"github.com/airlock/airlock/pkg/shape"
)

const (
	// Agents mostly wait, so vCPUs are overcommitted. Guests' memory is not, and
	// what is left of the host's serves the VMMs and services.
	vCPUsPerCore        = 32
	memoryPercent       = 85
	defaultMaxSandboxes = 1000
	defaultCacheMiB     = 10 << 10
)

type config struct {
	name, dir             string
	listen, address       string
	natsURL, egressSocket string
	broker, blobURL       string
	cacheMiB              int32
	capacity              *fleetv1.Report_Capacity
}

// Capacity reads what the worker may hand out.
func Capacity() (*fleetv1.Report_Capacity, error) {
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err != nil {
		return nil, err
	}
	c := new(fleetv1.Report_Capacity)
	var errs [3]error
	c.Cpus, errs[0] = settings.Count("AIRLOCK_WORKER_CPUS", int32(runtime.NumCPU()*vCPUsPerCore))
	c.MemoryMib, errs[1] = settings.MiB("AIRLOCK_WORKER_MEMORY", int32(info.Totalram>>20*memoryPercent/100))
	c.Sandboxes, errs[2] = settings.Count("AIRLOCK_WORKER_SANDBOXES", defaultMaxSandboxes)
	return c, errors.Join(errs[:]...)
}

// largestDisk is the free space, or the default size if that is more: most
// sandboxes write little. Once space is short, no sandbox is taken.
func largestDisk(dir string) int32 {
	const reserveMiB = 1024
	var st unix.Statfs_t
	if unix.Statfs(dir, &st) != nil || st.Bavail*uint64(st.Bsize)>>20 < reserveMiB {
		return 0
	}
	return max(shape.Default.DiskMiB, int32(min(st.Bavail*uint64(st.Bsize)>>20-reserveMiB, math.MaxInt32)))
}

// Dir is where the worker of a home keeps its VMs and origins.
func Dir(home string) string { return filepath.Join(home, "worker") }

func configFromEnv() (config, error) {
	hostname, _ := os.Hostname()
	hostname, _, _ = strings.Cut(hostname, ".")
	c := config{name: cmp.Or(os.Getenv("AIRLOCK_WORKER_NAME"), hostname), address: os.Getenv("AIRLOCK_WORKER_ADDRESS")}
	var home string
	var errs [9]error
	home, errs[0] = settings.Home()
	c.dir = Dir(home)
	c.listen, errs[1] = settings.Required("AIRLOCK_WORKER_LISTEN")
	c.natsURL, errs[2] = settings.Required("AIRLOCK_NATS_URL")
	c.egressSocket, errs[5] = settings.Required("AIRLOCK_EGRESS_SOCKET")
	c.broker, errs[6] = settings.Required("AIRLOCK_BROKER_ADDRESS")
	c.blobURL, errs[7] = settings.Required("AIRLOCK_BLOB_URL")
	c.cacheMiB, errs[8] = settings.MiB("AIRLOCK_WORKER_CACHE", defaultCacheMiB)
	c.capacity, errs[3] = Capacity()
	if !bus.WorkerName.MatchString(c.name) {
		errs[4] = fmt.Errorf("AIRLOCK_WORKER_NAME=%s: want up to 63 letters, digits, '-' and '_'", c.name)
	}
	return c, errors.Join(errs[:]...)
}
