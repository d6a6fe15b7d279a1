package machine

import (
	"errors"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/layer"
)

// Usage is what a machine takes of its host. The guest has no say in it.
type Usage struct {
	CPU time.Duration
	// MemoryBytes leaves out the clean pages that it shares with others.
	MemoryBytes int64
	// DiskBytes is what its writable disk and volumes take, with what they share. UnsavedBytes
	// is the part of that which has been written since it was last saved or restored.
	DiskBytes, UnsavedBytes int64
}

// Usage fails once the VM has ended.
func (m *Machine) Usage() (Usage, error) {
	run, disk := m.current.Load(), m.diskSize()
	usage := Usage{CPU: run.earlierCPU, DiskBytes: disk.Total(), UnsavedBytes: disk.Written}
	if run.vm != nil {
		if err := usage.addProcess(run.vm.Process().PID()); err != nil {
			return Usage{}, err
		}
	}
	if m.Ended() {
		return Usage{}, errors.New("the VM has ended") // Its number may be another's by now.
	}
	return usage, nil
}

func (u *Usage) addProcess(pid int) error {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return err
	}
	stat, err := process.Stat()
	if err != nil {
		return err
	}
	status, err := process.NewStatus()
	if err != nil {
		return err
	}
	u.CPU += time.Duration(stat.CPUTime() * float64(time.Second))
	u.MemoryBytes = int64(status.RssAnon)
	return nil
}

func (m *Machine) diskSize() layer.Size {
	var plain unix.Stat_t
	if unix.Stat(m.path(plainDisk), &plain) == nil {
		return layer.Size{Written: plain.Blocks * 512}
	}
	return m.host.layers.SizeOf(append(VolumePins(m.spec.Dir), m.path(DiskPin))...)
}
