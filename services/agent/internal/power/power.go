// Package power reboots the guest and powers it off, after ending its processes and writing its disk.
package power

import (
	"log"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/services/agent/internal/process"
)

// These are systemd's signals for process 1: SIGRTMIN and 3 or 5.
const (
	haltSignal   = syscall.Signal(37)
	rebootSignal = syscall.Signal(39)
)

// hostPatience is how long a guest that has shut down for the host waits for that to end it.
const hostPatience = 10 * time.Second

// Switch ends the guest.
type Switch struct {
	shutDown func()
	// restarting is set once the host has asked for the shutdown.
	restarting atomic.Bool
}

// New also acts on the signals by which programs ask process 1 for a reboot or a power-off.
func New(processes *process.Service) *Switch {
	s := &Switch{shutDown: sync.OnceFunc(func() {
		processes.StopAll()
		unix.Sync()
	})}
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, haltSignal, process.PowerOffSignal, rebootSignal, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2)
	busybox := watchBusyBox()
	go func() {
		for sig := range signals {
			// BusyBox uses the ordinary signals, but a stray `kill 1` must not end the machine.
			if sig.(syscall.Signal) >= haltSignal || busybox.hasSignalled() {
				s.End(sig == rebootSignal || sig == unix.SIGTERM)
			}
		}
	}()
	return s
}

// End shuts down, and then reboots or powers off.
func (s *Switch) End(reboot bool) {
	s.shutDown()
	if s.restarting.Load() {
		return
	}
	command := unix.LINUX_REBOOT_CMD_POWER_OFF
	if reboot {
		command = unix.LINUX_REBOOT_CMD_RESTART
	}
	log.Fatal(unix.Reboot(command))
}

// ShutDown is for the host, which then ends the VM. If that never comes, the guest reboots.
func (s *Switch) ShutDown() {
	s.restarting.Store(true)
	s.shutDown()
	time.AfterFunc(hostPatience, func() { log.Fatal(unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)) })
}
