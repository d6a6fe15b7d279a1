package mocknet

import (
	"errors"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"github.com/vishvananda/netlink"
)

const isolatedVariable = "AIRLOCK_TEST_ISOLATED"

// Isolate moves this program into a network namespace with no uplink, where the
// mock hosts have their addresses. It does so by running the program again, and
// returns only in that second run.
func Isolate() error {
	if os.Getenv(isolatedVariable) != "" {
		return addAddresses()
	}
	runtime.LockOSThread() // The child's death signal is tied to this thread.
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), isolatedVariable+"=1"), os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGTERM}
	if err := cmd.Run(); err != nil && !errors.As(err, new(*exec.ExitError)) {
		return err
	}
	os.Exit(cmd.ProcessState.ExitCode())
	return nil
}

func addAddresses() error {
	loopback, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	err = netlink.LinkSetUp(loopback)
	for _, address := range []string{Shared, Other, Closed} {
		addr, _ := netlink.ParseAddr(address + "/32")
		err = errors.Join(err, netlink.AddrReplace(loopback, addr))
	}
	return err
}
