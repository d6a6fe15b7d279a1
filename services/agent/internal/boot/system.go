package boot

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// furnish does what an init system and udev would.
func furnish(modulesDisk string) error {
	const plain = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	err := mountAll(
		mount{"proc", "/proc", "proc", plain, ""},
		mount{"sysfs", "/sys", "sysfs", plain, ""},
		mount{"cgroup2", "/sys/fs/cgroup", "cgroup2", plain, ""},
		mount{"devpts", "/dev/pts", "devpts", unix.MS_NOSUID | unix.MS_NOEXEC, "gid=5,mode=620,ptmxmode=666"},
		mount{"shm", "/dev/shm", "tmpfs", unix.MS_NOSUID | unix.MS_NODEV, "mode=1777"},
		mount{"mqueue", "/dev/mqueue", "mqueue", plain, ""},
		mount{modulesDisk, "/lib/modules", "ext4", unix.MS_RDONLY, ""},
	)
	if err != nil {
		return err
	}
	if err := os.Mkdir("/tmp", 0o755); err == nil {
		err = os.Chmod("/tmp", fs.ModeSticky|0o777)
		if err != nil {
			return err
		}
	}
	for name, target := range map[string]string{"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"} {
		if err := os.Symlink("/proc/self/fd"+target, "/dev/"+name); err != nil {
			return err
		}
	}
	makeModuleDevices()
	loadBalloon()
	calmMonitor()
	for _, device := range []string{"/dev/fuse", "/dev/net/tun"} {
		_ = os.Chmod(device, 0o666) // Another kernel may lack them.
	}
	return errors.Join(
		syscall.Setrlimit(unix.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 1 << 16, Max: 1 << 20}),
		// Runtimes reserve far more than they touch, which a small guest would refuse.
		os.WriteFile("/proc/sys/vm/overcommit_memory", []byte("1"), 0),
		os.WriteFile("/proc/sys/fs/inotify/max_user_watches", []byte("65536"), 0),
		os.WriteFile("/proc/sys/fs/inotify/max_user_instances", []byte("512"), 0),
		// As in a Docker container, any user may listen on any port, and ping.
		os.WriteFile("/proc/sys/net/ipv4/ip_unprivileged_port_start", []byte("0"), 0),
		os.WriteFile("/proc/sys/net/ipv4/ping_group_range", []byte("0 2147483647"), 0),
	)
}

// loadBalloon lets the host take back freed memory, where the VMM offers that. A guest works without.
func loadBalloon() {
	const balloon = "0x0005\n"
	devices, _ := filepath.Glob("/sys/bus/virtio/devices/*/device")
	if !slices.ContainsFunc(devices, func(path string) bool { kind, _ := os.ReadFile(path); return string(kind) == balloon }) {
		return
	}
	modules, _ := filepath.Glob("/lib/modules/*/kernel/drivers/virtio/virtio_balloon.ko*")
	for _, path := range modules {
		flags := unix.MODULE_INIT_COMPRESSED_FILE
		if strings.HasSuffix(path, ".ko") {
			flags = 0
		}
		if f, err := os.Open(path); err == nil {
			_ = unix.FinitModule(int(f.Fd()), "", flags)
			f.Close()
		}
	}
}

// makeModuleDevices makes the nodes whose opening loads a module, such as
// /dev/net/tun and /dev/loop-control.
func makeModuleDevices() {
	lists, _ := filepath.Glob("/lib/modules/*/modules.devname")
	for _, list := range lists {
		text, _ := os.ReadFile(list)
		for line := range strings.Lines(string(text)) {
			var module, name string
			var major, minor uint32
			if _, err := fmt.Sscanf(line, "%s %s c%d:%d", &module, &name, &major, &minor); err == nil {
				path := filepath.Join("/dev", name)
				_ = os.MkdirAll(filepath.Dir(path), 0o755)
				_ = unix.Mknod(path, unix.S_IFCHR|0o600, int(unix.Mkdev(major, minor))) // It may be there already.
			}
		}
	}
}
