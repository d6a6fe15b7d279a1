// Package confine starts processes under another user, in a cgroup, in private
// namespaces and with a narrowed view of the filesystem.
//
// All of it is prepared on a thread that is thrown away afterwards, and which
// the child inherits from. So there is no helper program to run, and no mount
// that the host could see or that a crash could leave behind.
package confine

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/cgroup"
)

// Command is a process to start.
type Command struct {
	// Path is the program, as seen inside View.
	Path string
	// Args includes the program's name.
	Args []string
	Env  []string
	// Files become descriptors 0, 1, 2 and so on. Nil stands for /dev/null.
	Files []*os.File
	// UID is the user and group to run as. Zero stays root.
	UID int
	// Net is a network namespace to run in.
	Net *os.File
	// Cgroup is a group to run in.
	Cgroup *cgroup.Group
	// View is a private arrangement of mounts.
	View *View
	// Isolate gives the process PID, IPC and UTS namespaces of its own.
	Isolate bool
	// Filter is a seccomp program to install.
	Filter []unix.SockFilter
	// ParentDeath is sent to the process when ours ends. Zero lets it outlive us.
	ParentDeath syscall.Signal
}

// Start starts c in a session of its own.
func Start(c Command) (*Process, error) {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer null.Close()
	fds := make([]uintptr, max(3, len(c.Files)))
	for i := range fds {
		fds[i] = null.Fd()
		if i < len(c.Files) && c.Files[i] != nil {
			fds[i] = c.Files[i].Fd()
		}
	}

	var p *Process
	started := make(chan error)
	goOnSpareThread(func() {
		var err error
		p, err = c.fork(fds)
		started <- err
		if err == nil && c.ParentDeath != 0 {
			<-p.Done() // The signal is tied to the forking thread, not to our process.
		}
	})
	if err := <-started; err != nil {
		return nil, fmt.Errorf("start %s: %w", c.Args[0], err)
	}
	runtime.KeepAlive(c.Files)
	return p, nil
}

func (c Command) fork(fds []uintptr) (*Process, error) {
	pidfd := -1
	attr := &syscall.SysProcAttr{Setsid: true, Pdeathsig: c.ParentDeath, PidFD: &pidfd}
	if c.UID != 0 {
		attr.Credential = &syscall.Credential{Uid: uint32(c.UID), Gid: uint32(c.UID)}
		if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
			return nil, err
		}
	}
	if c.Isolate {
		attr.Cloneflags = unix.CLONE_NEWPID | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS
	}
	if c.Net != nil {
		if err := unix.Setns(int(c.Net.Fd()), unix.CLONE_NEWNET); err != nil {
			return nil, fmt.Errorf("enter the network namespace: %w", err)
		}
	}
	if c.Cgroup != nil {
		release, err := c.Cgroup.Admit(attr)
		if err != nil {
			return nil, err
		}
		defer release()
	}
	if c.View != nil {
		if err := c.View.enter(); err != nil {
			return nil, err
		}
	}
	if c.Filter != nil {
		if err := installFilter(c.Filter); err != nil {
			return nil, err
		}
	}
	pid, err := syscall.ForkExec(c.Path, c.Args, &syscall.ProcAttr{Dir: "/", Env: c.Env, Files: fds, Sys: attr})
	if err != nil {
		return nil, err
	}
	if pidfd < 0 {
		_ = unix.Kill(pid, unix.SIGKILL)
		return nil, errors.New("this kernel has no pidfd; Linux 5.10 or later is needed")
	}
	return watch(pid, pidfd), nil
}

// OnSpareThread runs fn on a thread that ends with it, so fn may change the
// thread's namespaces.
func OnSpareThread(fn func() error) error {
	done := make(chan error)
	goOnSpareThread(func() { done <- fn() })
	return <-done
}

func goOnSpareThread(fn func()) {
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != os.Getpid() {
			fn()
			return
		}
		// The main thread cannot end, and /proc/self describes it. Occupy it
		// until another thread has taken the job.
		taken := make(chan struct{})
		goOnSpareThread(func() {
			close(taken)
			fn()
		})
		<-taken
		runtime.UnlockOSThread()
	}()
}
