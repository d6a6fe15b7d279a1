package process

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/services/agent/internal/output"
)

const (
	// When a command ends and leaves others holding its output, we go on reading
	// until they have been idle for lingerIdle, but no longer than lingerMost.
	// So `exec > >(tee log)` loses nothing, and `server &` delays nothing.
	lingerIdle  = 40 * time.Millisecond
	lingerMost  = 500 * time.Millisecond
	lingerBytes = 512 << 10
	// killPatience bounds the wait for a killed tree, which may be stuck in the kernel.
	killPatience = time.Minute
)

type process struct {
	id          string
	key         string
	fingerprint []byte
	log         *output.Log

	// These are set once launched is closed.
	launched chan struct{}
	refusal  error
	pid      int
	// shownPID is the number by which the guest's programs know it.
	shownPID  int
	command   string
	user      string
	startTime time.Time
	stdio     *stdio

	// exit is set once done is closed.
	done chan struct{}
	exit *airlockv1.Exit

	mu sync.Mutex
	// group is nil once nothing of the process is left in it.
	group  *group
	reaped bool
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (p *process) visible() bool { return isClosed(p.launched) && p.refusal == nil }

// signal reaches what the process has left behind too, after its own end.
func (p *process) signal(sig unix.Signal, mainOnly bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.group == nil {
		return
	}
	if !mainOnly {
		p.group.signal(sig, p.pid)
	}
	// By its number, since root may have moved it to another cgroup.
	if !p.reaped {
		_ = unix.Kill(p.pid, sig)
	}
}

// supervise collects a process's output and exit.
func (s *Service) supervise(p *process, exited <-chan unix.WaitStatus, timeout time.Duration) {
	defer daemon.Recover(context.Background(), "supervise a command", nil)
	group, pumps := p.group, startPumps(p.stdio.outputs, p.log)
	var expired <-chan time.Time
	if timeout > 0 {
		expired = time.After(timeout)
	}
	exit := new(airlockv1.Exit)
	var status unix.WaitStatus
	select {
	case status = <-exited:
	case <-expired:
		exit.TimedOut = true
		p.signal(unix.SIGKILL, false)
		status = <-exited
	}
	s.haltIfStopping(status.Signaled())
	p.mu.Lock()
	p.reaped = true
	p.mu.Unlock()

	p.stdio.slave.Close()
	if group.killed.Load() {
		group.awaitEmpty(killPatience)
	}
	empty := !group.populated()
	if !empty {
		// Or a child that waits for a slow reader would look idle.
		p.log.AllowLag(lingerBytes)
		linger(group, pumps)
	}
	pumps.finish()
	p.stdio.input.end()

	exit.ExitCode, exit.OomKilled, exit.Time = int32(status.ExitStatus()), group.oomKilled(), timestamppb.Now()
	if status.Signaled() {
		exit.Signal = int32(status.Signal())
		exit.ExitCode = statusSignal + exit.Signal
	}
	if exit.TimedOut {
		exit.ExitCode = statusTimedOut
	}
	if empty {
		s.retire(p)
	}
	s.end(p, exit)
	if !empty {
		group.awaitEmpty(0)
		s.retire(p)
	}
}

func (s *Service) retire(p *process) {
	p.mu.Lock()
	group := p.group
	p.group = nil
	p.mu.Unlock()
	s.groups.release(group)
}

func linger(g *group, pumps *pumps) {
	deadline := time.Now().Add(lingerMost)
	for used := g.cpuUsed(); time.Now().Before(deadline); {
		select {
		case <-pumps.done:
			return
		case <-time.After(lingerIdle):
		}
		before := used
		if used = g.cpuUsed(); used == before {
			return
		}
	}
}
