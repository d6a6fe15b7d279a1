package machine

import (
	"errors"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Usage is what a machine takes of its host. The guest has no say in it.
type Usage struct {
	CPU time.Duration
	// MemoryBytes leaves out the clean pages that it shares with others.
	MemoryBytes, DiskBytes int64
}

// Usage fails once the VM has ended.
func (m *Machine) Usage() (Usage, error) {
	process, err := procfs.NewProc(m.vm.Process().PID())
	if err != nil {
		return Usage{}, err
	}
	var disk unix.Stat_t
	stat, err1 := process.Stat()
	status, err2 := process.NewStatus()
	if err = errors.Join(err1, err2, unix.Stat(m.diskPath(), &disk)); m.Ended() {
		err = errors.New("the VM has ended") // Its number may be another's by now.
	}
	return Usage{CPU: time.Duration(stat.CPUTime() * float64(time.Second)), MemoryBytes: int64(status.RssAnon), DiskBytes: disk.Blocks * 512}, err
}
