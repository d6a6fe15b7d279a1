package process

import (
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/services/agent/internal/environment"
)

const (
	// SystemdLauncher as its first argument makes this program RunSystemd.
	SystemdLauncher = "airlock-systemd"
	// PowerOffSignal is SIGRTMIN+4, on which systemd stops its units and powers off.
	PowerOffSignal = syscall.Signal(38)
	// systemctlPatience bounds the wait for a systemd that is still booting, or is stuck.
	systemctlPatience = 15 * time.Second
)

// systemd is process 1 of a namespace of its own, in which all commands run too. So it manages
// the workload as on any machine, and can neither see nor end the agent.
type systemd struct {
	pid int
	// inner is its namespace of processes, and outer ours.
	inner, outer *os.File
	// outerProc is our own /proc, which that of its namespace has covered.
	outerProc *os.Root
	ended     chan struct{}
}

// StartSystemd gives units the variables. ended is called if systemd reboots, powers off or dies.
func (s *Service) StartSystemd(env map[string]string, ended func(reboot bool)) (err error) {
	if s.systemd.Load() != nil {
		return nil
	}
	program, err := findSystemd()
	if err != nil {
		return err
	}
	d := &systemd{ended: make(chan struct{})}
	if d.outerProc, err = os.OpenRoot("/proc"); err != nil {
		return err
	}
	if d.outer, err = os.Open("/proc/self/ns/pid"); err != nil {
		return err
	}
	// On a full disk systemd still starts, with the variables of its last boot.
	if err := environment.WriteForUnits(env); err != nil {
		log.Print("write the variables of units: ", err)
	}
	exited, err := s.launchSystemd(d, []string{SystemdLauncher, program, "--show-status=no"})
	if err != nil {
		return err
	}
	s.systemd.Store(d)
	go func() {
		status := <-exited
		close(d.ended)
		// This is how the kernel reports a reboot inside a namespace.
		ended(status.Signaled() && status.Signal() == unix.SIGHUP)
	}()
	return nil
}

func findSystemd() (string, error) {
	for _, path := range []string{"/usr/lib/systemd/systemd", "/lib/systemd/systemd"} {
		if unix.Access(path, unix.X_OK) == nil {
			return path, nil
		}
	}
	return "", errors.New("the image has no /usr/lib/systemd/systemd; install it")
}

// launchSystemd returns once the launcher has become systemd.
func (s *Service) launchSystemd(d *systemd, argv []string) (exited <-chan unix.WaitStatus, err error) {
	// Its units' mounts reach one another through the root.
	if err := unix.Mount("", "/", "", unix.MS_SHARED|unix.MS_REC, ""); err != nil {
		return nil, err
	}
	g, err := s.groups.make("systemd")
	if err != nil {
		return nil, err
	}
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer null.Close()
	complaints, launcherEnd, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer complaints.Close()
	d.pid, exited, err = s.reaper.start(func() (int, error) {
		return s.forkExec(guest.AgentProgram, argv, &syscall.ProcAttr{
			Dir:   "/",
			Env:   []string{"container=airlock"},
			Files: []uintptr{null.Fd(), null.Fd(), null.Fd(), launcherEnd.Fd()},
			Sys:   &syscall.SysProcAttr{Setsid: true, Cloneflags: unix.CLONE_NEWPID, UseCgroupFD: true, CgroupFD: g.fd},
		})
	})
	launcherEnd.Close()
	if err != nil {
		return nil, err
	}
	if complaint, _ := io.ReadAll(complaints); len(complaint) > 0 {
		return nil, errors.New(string(complaint))
	}
	// By descriptor, since os.Root takes the link for one that leads outside.
	dir, err := d.outerProc.Open(fmt.Sprint(d.pid, "/ns"))
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	fd, err := unix.Openat(int(dir.Fd()), "pid", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	d.inner = os.NewFile(uintptr(fd), "systemd's namespace")
	return exited, nil
}

// RunSystemd runs as process 1 of the new namespace, and returns only if it fails.
func RunSystemd(argv []string) {
	const complaintsFD = 3
	unix.CloseOnExec(complaintsFD)
	err := unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "")
	if err == nil {
		err = syscall.Exec(argv[0], argv, os.Environ())
		_ = unix.Unmount("/proc", unix.MNT_DETACH) // The guest carries on with the agent's.
	}
	fmt.Fprint(os.NewFile(complaintsFD, "complaints"), err)
}

// enter puts the children of this thread, which must be locked, into systemd's namespace.
func (d *systemd) enter() (leave func(), err error) {
	if err := unix.Setns(int(d.inner.Fd()), unix.CLONE_NEWPID); err != nil {
		return nil, err
	}
	// A thread may always return to its own.
	return func() { _ = unix.Setns(int(d.outer.Fd()), unix.CLONE_NEWPID) }, nil
}

// innerPID leaves the number as it is without systemd, and for a process that has already gone.
func (d *systemd) innerPID(pid int) int {
	if d == nil {
		return pid
	}
	status, _ := d.outerProc.ReadFile(fmt.Sprint(pid, "/status"))
	_, numbers, _ := strings.Cut(string(status), "\nNSpid:")
	var outer, inner int
	if _, err := fmt.Sscan(numbers, &outer, &inner); err != nil {
		return pid
	}
	return inner
}

// ending reports whether systemd is killing what is left of the workload, or has gone.
func (d *systemd) ending() bool {
	if d == nil {
		return false
	}
	program, err := d.outerProc.Readlink(fmt.Sprint(d.pid, "/exe"))
	return err != nil || strings.HasSuffix(program, "/systemd-shutdown")
}

// Systemctl runs that program until it succeeds, if there is a systemd.
func (s *Service) Systemctl(args ...string) error {
	if s.systemd.Load() == nil {
		return nil
	}
	argv := append([]string{"systemctl"}, args...)
	program, err := command{argv: argv, env: map[string]string{"PATH": guest.DefaultPath}}.program()
	if err != nil {
		return err
	}
	for deadline := time.After(systemctlPatience); ; time.Sleep(100 * time.Millisecond) {
		_, exited, err := s.reaper.start(func() (int, error) { return s.forkExec(program, argv, nil) })
		if err != nil {
			return err
		}
		select {
		case status := <-exited:
			if status.ExitStatus() == 0 {
				return nil
			}
		case <-deadline:
			return fmt.Errorf("systemctl %s did not succeed within %s", args[0], systemctlPatience)
		}
	}
}
