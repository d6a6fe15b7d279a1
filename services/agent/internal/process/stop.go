package process

import (
	"time"

	"golang.org/x/sys/unix"
)

const (
	// unitsPatience is above the time that systemd gives a unit to stop.
	unitsPatience = 2 * time.Minute
	// termPatience is how long other processes get to end by themselves, as in Docker.
	termPatience = 10 * time.Second
)

// StopAll ends the workload in good order. No command starts or is seen to end after it.
func (s *Service) StopAll() {
	s.stopping.Store(true)
	if d := s.systemd.Load(); d != nil && !isClosed(d.ended) {
		_ = unix.Kill(d.pid, PowerOffSignal)
		select {
		case <-d.ended:
		case <-time.After(unitsPatience):
		}
	}
	workload := &group{dir: workloadDir}
	_ = unix.Kill(-1, unix.SIGTERM)
	_ = unix.Kill(-1, unix.SIGCONT)
	// An interactive shell ignores SIGTERM. Servers would take SIGHUP for an order to reload.
	for _, p := range s.all() {
		if p.stdio.terminal != nil {
			p.signal(unix.SIGHUP, true)
		}
	}
	workload.awaitEmpty(termPatience)
	_ = unix.Kill(-1, unix.SIGKILL)
	workload.awaitEmpty(termPatience)
}

// haltIfStopping never returns in a guest that is shutting down. So a call in progress ends with
// the VM, and is told why, rather than seeing its command killed. suspect says that this may
// be the doing of systemd, which does not announce its shutdown.
func (s *Service) haltIfStopping(suspect bool) {
	if s.stopping.Load() || suspect && s.systemd.Load().ending() {
		select {}
	}
}
