package process

import (
	"errors"
	"fmt"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/services/agent/internal/output"
)

// The statuses that shells and timeout(1) use.
const (
	statusTimedOut  = 124
	statusCannotRun = 126
	statusNotFound  = 127
	statusSignal    = 128
)

// launch starts p. A program that cannot be run is not an error but a process
// that has ended, as in a shell.
func (s *Service) launch(p *process, req request, opts options, env map[string]string) error {
	c, err := resolve(req, opts, env)
	if err != nil {
		return err
	}
	p.command, p.user, p.startTime = describe(req), rawtext.Encode(c.account.Name), time.Now()
	group, err := s.groups.take()
	if err != nil {
		return apierr.LimitReached.New("the sandbox cannot start another command: %v", err)
	}
	if p.stdio, err = newStdio(opts, c.account); err != nil {
		s.groups.release(group)
		return apierr.LimitReached.New("the sandbox cannot start another command: %v", err)
	}
	pid, exited, err := s.reaper.start(func() (int, error) { return s.fork(c, p.stdio, group) })
	p.stdio.closeChildEnds()
	if err != nil {
		p.stdio.closeOwnEnds()
		s.groups.release(group)
		s.haltIfStopping(true)
		return s.cannotRun(p, c, err)
	}
	p.pid, p.group = pid, group
	p.shownPID = s.systemd.Load().innerPID(pid)
	if opts.input != nil {
		go p.stdio.input.writeAll(opts.input)
	}
	go s.supervise(p, exited, req.GetTimeout().AsDuration())
	return nil
}

func (s *Service) fork(c command, stdio *stdio, g *group) (int, error) {
	program, err := c.program()
	if err != nil {
		return 0, err
	}
	attr := &syscall.SysProcAttr{Setsid: true, Setctty: stdio.terminal != nil, UseCgroupFD: true, CgroupFD: g.fd}
	if a := c.account; a.UID != 0 || a.GID != 0 {
		attr.Credential = &syscall.Credential{Uid: a.UID, Gid: a.GID, Groups: a.Groups}
	}
	files := stdio.childFDs()
	if c.script != "" {
		script, err := openScript(c.script)
		if err != nil {
			return 0, err
		}
		defer script.Close()
		files = append(files, script.Fd())
	}
	return s.forkExec(program, c.argv, &syscall.ProcAttr{Dir: c.dir, Env: c.environ(), Files: files, Sys: attr})
}

// forkExec starts a program among the workload's processes.
func (s *Service) forkExec(program string, argv []string, attr *syscall.ProcAttr) (int, error) {
	// This thread may have inherited the long slack of Go's monitor, which a command must not.
	const kernelsSlack = 50 * time.Microsecond
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(kernelsSlack), 0, 0, 0); err != nil {
		return 0, err
	}
	if running := s.systemd.Load(); running != nil {
		leave, err := running.enter()
		if err != nil {
			return 0, err
		}
		defer leave()
	}
	return syscall.ForkExec(program, argv, attr)
}

func (s *Service) cannotRun(p *process, c command, cause error) error {
	status, message := int32(statusCannotRun), cause.Error()
	switch {
	case errors.Is(cause, unix.EAGAIN), errors.Is(cause, unix.ENOMEM):
		return apierr.LimitReached.New("the sandbox is out of processes or memory (%v); kill a command", cause)
	case errors.Is(cause, unix.ENOENT):
		status, message = statusNotFound, "command not found"
	}
	p.log.Unblock()
	p.log.Write(output.Stderr, fmt.Appendf(nil, "%s: %s\n", c.argv[0], message))
	s.end(p, &airlockv1.Exit{ExitCode: status, Time: timestamppb.Now()})
	return nil
}
