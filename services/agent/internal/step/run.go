package step

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/services/agent/internal/account"
	"github.com/airlock/airlock/services/agent/internal/trust"
)

const scriptPath = "/.airlock-script"

var systemMounts = []string{"/dev", "/proc", "/sys"}

// run lends the command a network's files and the CA's roots, without their becoming
// part of the step.
func run(r *agentv1.Step_Run) (status int, err error) {
	roots, lent := trust.Installed(), map[string][]byte{}
	for _, name := range []string{"/etc/resolv.conf", "/etc/hosts", "/etc/hostname"} {
		lent[name], _ = os.ReadFile(name)
	}
	if r.Script != "" {
		lent[scriptPath], r.Argv = []byte(r.Script), []string{scriptPath}
	}
	mounts, err := prepareMounts(r.Mounts)
	if err != nil {
		return 0, err
	}
	if err := look(func() (err error) {
		for name, data := range lent {
			err = errors.Join(err, os.MkdirAll(filepath.Dir(name), 0o755), os.RemoveAll(name), os.WriteFile(name, data, 0o644))
		}
		_ = os.Chmod(scriptPath, 0o755) // If there is one.
		for i := range mounts {
			err = errors.Join(err, mounts[i].makeTarget())
		}
		return errors.Join(err, trust.Install(roots))
	}); err != nil {
		return 0, err
	}
	err = changeOnScaffold(func() error {
		for _, m := range mounts {
			if err := m.attach(); err != nil {
				return err
			}
		}
		return inside(func() (err error) {
			status, err = execute(r)
			for _, m := range slices.Backward(mounts) {
				_ = unix.Unmount(m.target, unix.MNT_DETACH) // The command may have done so.
			}
			return err
		})
	})
	trust.Scrub(upperDir(countSteps()), roots)
	return status, err
}

func execute(r *agentv1.Step_Run) (int, error) {
	a, err := account.Lookup(r.User)
	if err != nil {
		return 0, err
	}
	dir := cmp.Or(r.Workdir, "/")
	if err := errors.Join(os.MkdirAll(dir, 0o755), os.Chdir(dir)); err != nil {
		return 0, err
	}
	env := map[string]string{"HOME": a.Home}
	maps.Copy(env, trust.Env)
	maps.Copy(env, r.Env)
	_ = os.Setenv("PATH", env["PATH"]) // For the search.
	cmd := exec.Command(r.Argv[0], r.Argv[1:]...)
	if errors.Is(cmd.Err, exec.ErrDot) {
		cmd.Err = nil
	}
	for _, name := range slices.Sorted(maps.Keys(env)) {
		cmd.Env = append(cmd.Env, name+"="+env[name])
	}
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Credential: &syscall.Credential{Uid: a.UID, Gid: a.GID, Groups: a.Groups}}
	// Or another user could not open /dev/stdout.
	_, _ = os.Stdout.Chown(int(a.UID), int(a.GID)), os.Stderr.Chown(int(a.UID), int(a.GID))
	if r.Offline {
		if err := leaveNetwork(); err != nil {
			return 0, err
		}
	}
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return 0, err
	}
	if err = cmd.Run(); cmd.ProcessState == nil {
		if errors.Is(err, os.ErrNotExist) && strings.HasSuffix(r.Argv[0], "/sh") {
			return 0, fmt.Errorf(`the image has no shell %s; write RUN ["program", "argument"]`, r.Argv[0])
		}
		return 0, err
	}
	endOthers()
	if status := cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
		return 128 + int(status.Signal()), nil
	}
	return cmd.ProcessState.ExitCode(), nil
}

// endOthers leaves nothing running that could write to the step while it is read.
func endOthers() {
	for {
		_ = unix.Kill(-1, unix.SIGKILL)
		if _, err := unix.Wait4(-1, nil, 0, nil); errors.Is(err, unix.ECHILD) {
			return
		}
	}
}

// leaveNetwork gives this thread, and so what it starts, only a loopback.
func leaveNetwork() error {
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return err
	}
	loopback, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	return netlink.LinkSetUp(loopback)
}
