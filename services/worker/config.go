package worker

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/settings"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/vmm"
)

const (
	// Agents mostly wait, so vCPUs are overcommitted. Guests' memory is not unasked, and
	// what is left of the host's serves the VMMs and services.
	vCPUsPerCore        = 32
	memoryPercent       = 85
	defaultMaxSandboxes = 1000
	maxOvercommit       = 20
	defaultCacheMiB     = 10 << 10

	defaultDiskMiBPerSecond = 512
	defaultDiskOpsPerSecond = 20_000
)

// Config says who a worker is, and what it may hand out.
type Config struct {
	Name string
	// Machine tells two machines under one name apart.
	Machine string
	// Address is where gateways reach it.
	Address  string
	Capacity *fleetv1.Report_Capacity
	// CacheBytes bounds the snapshots that it keeps, and apart from those its tenants' origins.
	CacheBytes int64
}

// realMemoryBytes is what the worker's VMs may really hold. It is zero unless Capacity hands out more.
func (c *Config) realMemoryBytes() int64 { return int64(c.Capacity.GetRealMemoryMib()) << 20 }

// environment is a Config, and where all else is that a worker uses.
type environment struct {
	Config
	dir, listen                string
	natsURL, egressSocket      string
	broker, blobURL            string
	schedulers, egressIdentity string
	diskRate                   vmm.Rate
	stallLimit                 time.Duration
	readOnlyKey, drainOnStop   bool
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

// overcommit multiplies the memory that is handed out, and notes how much there really is.
func (c *Config) overcommit() error {
	text := strings.TrimSpace(os.Getenv("AIRLOCK_WORKER_OVERCOMMIT"))
	factor, err := strconv.ParseFloat(cmp.Or(text, "1"), 64)
	if inRange := factor >= 1 && factor <= maxOvercommit; err != nil || !inRange {
		return fmt.Errorf("AIRLOCK_WORKER_OVERCOMMIT=%s: want a number from 1 to %d, such as 4 or 1.5", text, maxOvercommit)
	}
	if factor > 1 && c.Capacity != nil {
		c.Capacity.RealMemoryMib = c.Capacity.MemoryMib
		c.Capacity.MemoryMib = int32(min(factor*float64(c.Capacity.MemoryMib), math.MaxInt32))
	}
	return nil
}

// largestDisk is the free space, or the default size if that is more: most
// sandboxes write little. Once space is short, no sandbox is taken.
func largestDisk(freeBytes int64) int32 {
	if freeBytes <= 0 {
		return 0
	}
	return max(shape.Default.DiskMiB, int32(min(freeBytes>>20, math.MaxInt32)))
}

// Dir is where the worker of a home keeps its VMs and origins.
func Dir(home string) string { return filepath.Join(home, "worker") }

func readEnvironment() (environment, error) {
	c := environment{egressIdentity: os.Getenv("AIRLOCK_EGRESS_IDENTITY_FILE")}
	c.Address = os.Getenv("AIRLOCK_WORKER_ADDRESS")
	var home string
	var cacheMiB, diskMiB, diskOps int32
	var errs [15]error
	home, errs[0] = settings.Home()
	c.listen, errs[1] = settings.Required("AIRLOCK_WORKER_LISTEN")
	c.natsURL, errs[2] = settings.Required("AIRLOCK_NATS_URL")
	c.Capacity, errs[3] = Capacity()
	c.schedulers, errs[4] = settings.Required("AIRLOCK_SCHEDULER_ADDRESS")
	c.egressSocket, errs[5] = settings.Required("AIRLOCK_EGRESS_SOCKET")
	c.broker, errs[6] = settings.Required("AIRLOCK_BROKER_ADDRESS")
	c.blobURL, errs[7] = settings.Required("AIRLOCK_BLOB_URL")
	cacheMiB, errs[8] = settings.MiB("AIRLOCK_WORKER_CACHE", defaultCacheMiB)
	diskMiB, errs[9] = settings.MiB("AIRLOCK_SANDBOX_DISK_RATE", defaultDiskMiBPerSecond)
	diskOps, errs[10] = settings.Count("AIRLOCK_SANDBOX_DISK_IOPS", defaultDiskOpsPerSecond)
	c.stallLimit, errs[11] = settings.Duration("AIRLOCK_STALL_LIMIT", machine.DefaultStallLimit)
	c.readOnlyKey, errs[12] = settings.Flag("AIRLOCK_BLOB_READ_ONLY", false)
	c.drainOnStop, errs[13] = settings.Flag("AIRLOCK_WORKER_DRAIN_ON_STOP", false)
	errs[14] = c.overcommit()
	c.dir, c.diskRate = Dir(home), vmm.Rate{Bytes: int64(diskMiB) << 20, Operations: int64(diskOps)}
	c.CacheBytes = int64(cacheMiB) << 20
	return c, errors.Join(errs[:]...)
}

// introduce settles the worker's name, and the address that gateways are to call.
func (c *environment) introduce(identity *mtls.Identity, listening net.Addr) error {
	hostname, _ := os.Hostname()
	machineID, _ := os.ReadFile("/etc/machine-id") // Containers have none.
	c.Name, c.Machine = identity.Name(), fmt.Sprintf("%.8x", sha256.Sum256(fmt.Append(machineID, hostname, c.dir)))
	if wanted := os.Getenv("AIRLOCK_WORKER_NAME"); wanted != "" && wanted != c.Name {
		return fmt.Errorf("AIRLOCK_WORKER_NAME=%s: the identity is that of worker %s; remove AIRLOCK_IDENTITY_FILE's file to join anew", wanted, c.Name)
	}
	if c.Address == "" {
		c.Address = listening.String()
		if at, ok := listening.(*net.TCPAddr); ok && at.IP.IsUnspecified() {
			c.Address = net.JoinHostPort(hostname, strconv.Itoa(at.Port))
		}
	}
	if _, err := mtls.Addresses(c.Address); err != nil {
		return fmt.Errorf("AIRLOCK_WORKER_ADDRESS: %w", err)
	}
	return nil
}
