package confine

import (
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// Process is a process held by a pidfd: signals cannot reach a later owner of
// its number, and waiting for it occupies no thread.
type Process struct {
	pid    int
	pidfd  syscall.RawConn
	done   chan struct{}
	status *unix.WaitStatus
}

// Find takes hold of a process that need not be our child.
func Find(pid int) (*Process, error) {
	fd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return nil, fmt.Errorf("open process %d: %w", pid, err)
	}
	return watch(pid, fd), nil
}

func watch(pid, fd int) *Process {
	_ = unix.SetNonblock(fd, true) // Lets the runtime's poller do the waiting.
	file := os.NewFile(uintptr(fd), "pidfd")
	raw, _ := file.SyscallConn() // Fails only for a nil file.
	p := &Process{pid: pid, pidfd: raw, done: make(chan struct{})}
	go func() {
		defer close(p.done)
		defer file.Close()
		_ = raw.Read(func(fd uintptr) bool {
			for {
				n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
				if err == nil {
					return n > 0
				}
			}
		})
		var status unix.WaitStatus
		if reaped, _ := unix.Wait4(pid, &status, unix.WNOHANG, nil); reaped == pid {
			p.status = &status
		}
	}()
	return p
}

// PID is the process's number.
func (p *Process) PID() int { return p.pid }

// Done is closed once the process has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Signal sends sig, unless the process has ended.
func (p *Process) Signal(sig syscall.Signal) {
	_ = p.pidfd.Control(func(fd uintptr) { _ = unix.PidfdSendSignal(int(fd), sig, nil, 0) })
}

// Kill ends the process and waits until it is gone.
func (p *Process) Kill() {
	p.Signal(unix.SIGKILL)
	<-p.done
}

// Wait waits for the process to end, and says how unless it succeeded. The
// status of a process that is not our child is unknown, and counts as success.
func (p *Process) Wait() error {
	<-p.done
	switch s := p.status; {
	case s == nil || s.Exited() && s.ExitStatus() == 0:
		return nil
	case s.Signaled():
		return fmt.Errorf("killed by %s", unix.SignalName(s.Signal()))
	default:
		return fmt.Errorf("exit status %d", s.ExitStatus())
	}
}
