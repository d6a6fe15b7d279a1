package vmmtest

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/vmm"
)

func (s *suite) confinement(t *testing.T) {
	m := s.restore(t, s.origin)
	proc := fmt.Sprint("/proc/", m.VM().Process().PID())

	uid := m.Spec().UID
	for _, task := range must(os.ReadDir(proc + "/task"))(t) {
		status, err := os.ReadFile(filepath.Join(proc, "task", task.Name(), "status"))
		// Threads come and go, and KVM's helpers run no code of the VMM's.
		if err != nil || strings.HasPrefix(string(status), "Name:\tkvm-") {
			continue
		}
		for _, line := range []string{fmt.Sprintf("Uid:\t%d\t%[1]d\t%[1]d\t%[1]d", uid), "CapEff:\t0000000000000000", "Seccomp:\t2", "NoNewPrivs:\t1"} {
			if !strings.Contains(string(status), line+"\n") {
				t.Errorf("thread %s lacks %q:\n%s", task.Name(), line, status)
			}
		}
	}
	for _, ns := range []string{"net", "mnt", "pid", "ipc"} {
		if must(os.Readlink(proc+"/ns/"+ns))(t) == must(os.Readlink("/proc/self/ns/"+ns))(t) {
			t.Errorf("the VMM shares our %s namespace", ns)
		}
	}
	if !strings.Contains(string(must(os.ReadFile(proc+"/cgroup"))(t)), filepath.Base(m.Spec().Dir)) {
		t.Error("the VMM is not in its cgroup")
	}
	for _, path := range []string{"/etc/passwd", s.origin} {
		if _, err := os.Stat(proc + "/root" + path); err == nil {
			t.Errorf("the VMM sees the host's %s", path)
		}
	}

	// Not even root can write to what clones share, by the VMM's paths or descriptors.
	for _, name := range []string{vmm.JailMemory, vmm.JailDisk(0)} {
		if _, err := os.OpenFile(proc+"/root"+name, os.O_RDWR, 0); !errors.Is(err, unix.EROFS) {
			t.Errorf("opening the VMM's %s to write: got %v, want EROFS", name, err)
		}
	}
	memory := must(os.Stat(proc + "/root" + vmm.JailMemory))(t)
	for _, fd := range must(os.ReadDir(proc + "/fd"))(t) {
		if info, err := os.Stat(proc + "/fd/" + fd.Name()); err == nil && os.SameFile(info, memory) {
			if link := must(fd.Info())(t); link.Mode()&0o200 != 0 {
				t.Errorf("descriptor %s can write to the origin's memory", fd.Name())
			}
		}
	}

	var cards []net.Interface
	check(t, m.Spec().Net.Do(func() (err error) { cards, err = net.Interfaces(); return err }))
	for _, card := range cards {
		if card.Flags&net.FlagUp != 0 && card.Name != "lo" && card.Name != guest.Workload.Tap && card.Name != guest.Control.Tap {
			t.Errorf("the namespace has the link %s", card.Name)
		}
	}
}

// controlLink has guest root take over the control card's namespace, and dial a
// port that the host listens on.
func (s *suite) controlLink(t *testing.T) {
	m := s.restore(t, s.origin)
	var listener *net.TCPListener
	check(t, m.Spec().Net.Do(func() (err error) { listener, err = net.ListenTCP("tcp4", nil); return err }))
	defer listener.Close()
	port := strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)

	// The agent's sockets are the only handle on that namespace.
	script := `
import ctypes, fcntl, os, socket
libc, agent = ctypes.CDLL(None), os.pidfd_open(1)
socket.create_connection(("` + guest.Workload.Host.String() + `", ` + port + `), 60)
for fd in os.listdir("/proc/1/fd"):
    if os.readlink("/proc/1/fd/" + fd).startswith("socket:"):
        os.setns(fcntl.ioctl(libc.syscall(438, agent, int(fd), 0), 0x894C))  # pidfd_getfd, SIOCGSKNS
        break
try:
    socket.create_connection(("` + guest.Control.Host.String() + `", ` + port + `), 2)
except TimeoutError:
    print("dropped")
`
	want(t, m, "python3 -S - <<'END'"+script+"END", "dropped")
	// The agent still answers once the workload has wrecked its own network.
	sh(t, m, "ip link set eth0 down; ip link set lo down")
	want(t, m, "echo here", "here")
}
