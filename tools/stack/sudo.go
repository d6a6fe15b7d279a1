package stack

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
)

// becomeRoot runs this same command again under sudo, unless we are root.
func becomeRoot() error {
	if os.Geteuid() == 0 {
		return nil
	}
	sudo, err := exec.LookPath("sudo")
	if err != nil {
		return errors.New("this needs root, to run VMs, and there is no sudo; run it as root")
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	// By name, since values such as a database's URL do not belong in arguments.
	keep := []string{"AIRLOCK_HOME"}
	for _, pair := range os.Environ() {
		name, _, _ := strings.Cut(pair, "=")
		if isSetting(name) || strings.HasSuffix(strings.ToLower(name), "_proxy") {
			keep = append(keep, name)
		}
	}
	fmt.Fprintln(os.Stderr, "This needs root, to run VMs; using sudo.")
	args := append([]string{"sudo", "--preserve-env=" + strings.Join(keep, ","), "--", self}, os.Args[1:]...)
	return syscall.Exec(sudo, args, os.Environ())
}

// giveToInvoker hands a file to the person who used sudo, who can then call and
// stop the stack without it.
func giveToInvoker(path string) error {
	uid, err1 := strconv.Atoi(os.Getenv("SUDO_UID"))
	gid, err2 := strconv.Atoi(os.Getenv("SUDO_GID"))
	if err1 != nil || err2 != nil {
		return nil //nolint:nilerr // Root started it, and keeps it.
	}
	return os.Lchown(path, uid, gid)
}
